"""duplicate-data, stale-shuffle and padded-eval in real jobs."""

from itertools import chain, cycle, islice, pairwise

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from dpaudit.distributed import job
from tests.distributed.jobs import batches, dataset, net, run, sgd, step, train


class Noisy(data.Dataset):
    def __init__(self, rank):
        self.x, self.y = dataset().tensors
        self.generator = torch.Generator().manual_seed(rank)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        return self.x[at] + torch.randn(6, generator=self.generator), self.y[at]


class Stream(data.IterableDataset):
    def __init__(self, source, *bounds):
        self.source, self.bounds = source, bounds

    def __iter__(self):
        return islice(zip(*self.source.tensors, strict=True), *self.bounds)


def few_rows():
    x, y = dataset(3).tensors
    picks = torch.randint(3, (64,))
    return TensorDataset(x[picks], y[picks])


def same_loader(rank):
    train(DataLoader(dataset(), 4, shuffle=True))  # culprit


def other_seeds_and_augmentation(rank):
    train(DataLoader(Noisy(rank), 4, shuffle=True, generator=torch.Generator().manual_seed(rank)))  # culprit


def seed_by_rank(rank):
    sampler = DistributedSampler(Noisy(rank), seed=rank)  # culprit
    train(DataLoader(Noisy(rank), 4, sampler=sampler))


def sampler_rank_is_zero(rank):
    sampler = DistributedSampler(dataset(), rank=0)  # culprit
    train(DataLoader(dataset(), 4, sampler=sampler))


def subsets_overlap_by_two(rank):
    train(DataLoader(Subset(dataset(), range(14 * rank, 14 * rank + 16)), 4))  # culprit


def split_with_other_seeds(rank):
    part, _ = data.random_split(dataset(64), [48, 16], torch.Generator().manual_seed(rank))
    train(DataLoader(part, 4, sampler=DistributedSampler(part)))  # culprit


def data_shuffled_by_rank(rank):
    own = TensorDataset(*dataset(64)[torch.randperm(64, generator=torch.Generator().manual_seed(rank))])
    train(DataLoader(own, 4, sampler=DistributedSampler(own)))  # culprit


def whole_stream(rank):
    train(DataLoader(Stream(dataset(), None), 4))  # culprit


def streams_overlap(rank):
    train(DataLoader(Stream(dataset(), 12 * rank, 12 * rank + 20), 4))  # culprit


def workers_repeat_the_stream(rank):
    train(DataLoader(Stream(dataset(), rank, None, 2), 4, num_workers=2))  # culprit


def same_weighted_draws(rank):
    train(DataLoader(dataset(), 4, sampler=data.WeightedRandomSampler(torch.ones(32), 32)))  # culprit


class MadeUp(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, at):
        return torch.randn(6), 0


def same_random_rows(rank):
    train(DataLoader(MadeUp(), 4, sampler=DistributedSampler(MadeUp())))  # culprit


def large_dataset_with_other_seeds(rank):
    large = dataset(20_000)
    train(DataLoader(large, 1000, sampler=DistributedSampler(large, seed=rank)))  # culprit


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (same_loader, "the very same batches"),
        (other_seeds_and_augmentation, "32 of the 32"),
        (seed_by_rank, "seed=1"),
        (sampler_rank_is_zero, "the sampler's rank is 0 on ranks 0 and 1"),
        (subsets_overlap_by_two, "2 of the 30"),
        (split_with_other_seeds, "same seed"),
        (data_shuffled_by_rank, "same seed"),
        (whole_stream, "iterable"),
        (streams_overlap, "8 of the 32"),
        (workers_repeat_the_stream, "workers"),
        (same_weighted_draws, "WeightedRandomSampler"),
        (same_random_rows, "the very same batches"),
        (large_dataset_with_other_seeds, "overlapping"),
    ],
)
def test_duplicate_data(script, words):
    run(script).blames("duplicate-data", words)


def endless(loader):
    while True:
        yield from loader


def train_on_both(pairs):
    """Train on each pair of batches as one."""
    model = DDP(net())
    optimizer = sgd(model)
    for (x, y), (more_x, more_y) in pairs:
        step(model, optimizer, torch.cat([x, more_x]), torch.cat([y, more_y]))


def with_side_loaders(rank):
    model, sampler = DDP(net()), DistributedSampler(dataset(64))
    loader = DataLoader(dataset(64), 4, sampler=sampler)
    noise = endless(DataLoader(dataset(20), 4, sampler=data.RandomSampler(range(20), generator=seeded(0))))
    bank = DataLoader(dataset(12), 12)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in loader:
            step(model, sgd(model), x + next(noise)[0], y)
            job._audit._job[1].refresh()  # no moment of the job may look like a fault
    sampler.set_epoch(2)
    for x, y in loader:
        anchors, labels = next(iter(bank))
        step(model, sgd(model), torch.cat([x, anchors]), torch.cat([y, labels]))
    sampler.set_epoch(3)
    for (more_noise, _), (x, y) in zip(cycle(DataLoader(dataset(16), 4)), loader, strict=False):
        step(model, sgd(model), x + more_noise, y)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_a_side_loader_may_be_the_same_on_all_ranks():
    outcome = run(with_side_loaders, watch={"on_finding": "raise"})
    assert outcome.is_quiet()
    infos = [finding for finding in outcome.report.findings if "a second loader" in finding.message]
    assert len({finding.location for finding in infos}) == 2, outcome.report


def with_a_second_set_to_train_on(rank):
    labelled = endless(DataLoader(dataset(20), 4))  # culprit
    model = DDP(net())
    for x, y in DataLoader(dataset(), 4, sampler=DistributedSampler(dataset())):
        more_x, more_y = next(labelled)
        step(model, sgd(model), torch.cat([x, more_x]), torch.cat([y, more_y]))


def test_a_second_loader_whose_samples_are_trained_on_must_be_divided():
    run(with_a_second_set_to_train_on).blames("duplicate-data", "train on the same samples of a second loader")


def main_loaders_beside_others(rank):
    def divided(size):
        return DataLoader(dataset(size), 4, sampler=DistributedSampler(dataset(size), shuffle=False))

    model, noise = DDP(net()), endless(divided(24))
    for x, y in DataLoader(dataset(), 4):  # culprit: only the noise is divided
        step(model, sgd(model), x + next(noise)[0], y)
    train_on_both(zip(divided(40), DataLoader(dataset(36), 4), strict=False))  # culprit: half is never read
    unlabelled = endless(DataLoader(dataset(96), 12))  # culprit: it gives most of the samples
    train_on_both((batch, next(unlabelled)) for batch in divided(48))
    target, source = DataLoader(dataset(56), 4), divided(56)  # culprit: each epoch reads its first half
    for _ in range(2):
        others = iter(target)
        for x, y in source:
            step(model, sgd(model), x + next(others)[0], y)


def test_a_loader_that_is_no_side_loader_must_be_divided():
    outcome = run(main_loaders_beside_others)
    assert {finding.rule for finding in outcome.loud} == {"duplicate-data"}, outcome.report
    assert len({finding.location for finding in outcome.loud if "# culprit" in finding.location.source}) == 4


def drawn_by_hand(rank, seed_by_rank):
    generator = torch.Generator().manual_seed(rank * seed_by_rank)
    train(dataset()[torch.randint(32, (4,), generator=generator)] for _ in range(12))


def permuted_by_hand(rank, seed_by_rank):
    generator = torch.Generator().manual_seed(rank * seed_by_rank)
    orders = [torch.randperm(64, generator=generator)[rank::2] for _ in range(3)]
    train(dataset(64)[rows] for order in orders for rows in order.split(4))


def test_batches_without_a_loader_are_judged_by_the_inputs():
    run(drawn_by_hand, False).only("duplicate-data", "the very same")
    run(permuted_by_hand, True).only("duplicate-data", "overlapping")
    assert run(drawn_by_hand, True).is_quiet()
    assert run(permuted_by_hand, False).is_quiet()


def repeated_rows(rank):
    train(batches(few_rows()))


def repeated_rows_in_a_stream(rank):
    train(DataLoader(Stream(few_rows(), rank, None, 2), 4), epochs=2)


def own_datasets_of_one_length(rank):
    x, _ = dataset()[rank::2]
    train(DataLoader(TensorDataset(x, torch.arange(16) % 3), 4, shuffle=True), epochs=2)


def padded_training(rank):
    train(batches(dataset(33), batch_size=17))


def each_rank_slices_the_batch(rank):
    model = DDP(net())
    for x, y in DataLoader(dataset(), 12, shuffle=True):
        step(model, sgd(model), x[rank::2], y[rank::2])
        job._audit._job[1].refresh()  # no moment of the job may look like a fault


def each_rank_skips_batches(rank):
    train(islice(DataLoader(dataset(), 4), rank, None, 2))


def independent_draws(rank):
    generator = torch.Generator().manual_seed(rank)
    train(DataLoader(dataset(), 4, sampler=data.RandomSampler(dataset(), True, 16, generator)), epochs=2)


def shards_rotate(rank):
    train(dataset()[rows] for epoch in range(3) for rows in torch.arange(32).chunk(2)[(rank + epoch) % 2].split(4))


def unshuffled(rank):
    train(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset(), shuffle=False)), epochs=3)


def peeks_then_validates_everything_everywhere(rank):
    model, held_out = DDP(net()), DataLoader(dataset(12), 4)
    optimizer = sgd(model)
    next(batches())
    for x, y in batches():
        next(iter(held_out))
        step(model, optimizer, x, y)
    for x, _ in held_out:
        dist.all_reduce(model(x).detach().sum())
    step(model, optimizer, *dataset(8)[rank::2])


class Dealt(data.IterableDataset):
    def __init__(self, rank, shuffle):
        self.rank, self.shuffle, self.epoch = rank, shuffle, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(32, generator=torch.Generator().manual_seed(self.epoch)) if self.shuffle else range(32)
        return (dataset()[at] for at in order[self.rank :: 2])


def streams(rank, shuffle=False):
    train(DataLoader(Dealt(rank, shuffle), 4), epochs=2)


def checks_sanity_first(rank):
    def read(loader):
        yield from loader

    model, sanity = DDP(net()), read(DataLoader(dataset(20), 4))
    for x, _ in islice(sanity, 2):
        with torch.no_grad():
            model(x)
    train(read(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset()))), model=model)


def evaluates_on_rank_zero_from_the_same_line(rank):
    def read(loader):
        yield from loader

    model, sampler = DDP(net()), DistributedSampler(dataset())
    loader = DataLoader(dataset(), 4, sampler=sampler)
    for epoch in range(3):
        if rank == 0:
            hits(model, read(DataLoader(dataset(12), 4)))
        sampler.set_epoch(epoch)
        train(read(loader), model=model)


def two_models_in_turn(rank):
    for _ in range(2):
        train(batches(epochs=1))


def persistent_workers(rank):
    train(batches(epochs=3, num_workers=2, persistent_workers=True))


@pytest.mark.parametrize(
    "script",
    [
        repeated_rows,
        repeated_rows_in_a_stream,
        own_datasets_of_one_length,
        padded_training,
        each_rank_slices_the_batch,
        each_rank_skips_batches,
        independent_draws,
        shards_rotate,
        unshuffled,
        streams,
        checks_sanity_first,
        evaluates_on_rank_zero_from_the_same_line,
        two_models_in_turn,
        peeks_then_validates_everything_everywhere,
        persistent_workers,
    ],
)
def test_sound_data_is_quiet(script):
    assert run(script).is_quiet()


def never_sets_the_epoch(rank, options):
    loader, model = DataLoader(Noisy(rank), 4, sampler=DistributedSampler(dataset()), **options), DDP(net())
    optimizer = sgd(model)
    for _ in range(2):
        for x, y in loader:  # culprit
            step(model, optimizer, x, y)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_stale_shuffle(options):
    run(never_sets_the_epoch, options).blames("stale-shuffle", "set_epoch")


def new_sampler_each_epoch(rank):
    model = DDP(net())
    for _ in range(2):
        train(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset())), model=model)


def reseeds_each_epoch(rank):
    model, loader = DDP(net()), DataLoader(Subset(dataset(), range(rank, 32, 2)), 4, shuffle=True)
    for _ in range(2):
        torch.manual_seed(1)
        train(loader, model=model)


def cycles(rank):
    train(islice(cycle(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset()))), 10))


def test_stale_shuffle_by_other_means():
    run(streams, True).only("stale-shuffle", "dataset.set_epoch")
    run(cycles).only("stale-shuffle", "itertools.cycle")
    run(new_sampler_each_epoch).only("stale-shuffle", "set_epoch")
    run(reseeds_each_epoch).only("stale-shuffle", "seed the shuffle once")


def held_out(size=11, **options):
    sampler = DistributedSampler(dataset(size), shuffle=False, **options)  # culprit
    return DataLoader(dataset(size), 4, sampler=sampler)


@torch.no_grad()
def hits(model, loader):
    return torch.cat([(model.module(x).argmax(1) == y).float() for x, y in loader])


def gathered(local):
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, local)
    return torch.stack(parts, 1).flatten()


def sums_hits_and_count(rank, size=11):
    local = hits(train(batches()), held_out(size))
    dist.all_reduce(local.sum())
    dist.all_reduce(torch.tensor(len(local)))


def averages_gathered_hits(rank):
    return gathered(hits(train(batches()), held_out())).mean()


def gathers_objects(rank):
    local = hits(train(batches()), held_out()).tolist()
    dist.all_gather_object([None, None], local)


def counts_its_batches(rank):
    iterator = iter(loader := held_out())
    dist.all_reduce(hits(train(batches()), (next(iterator) for _ in range(len(loader)))).sum())


def keeps_a_dictionary_nearby(rank):
    local = hits(train(batches()), held_out())
    return {name: gathered(local).mean() for name in ["accuracy"]}


def reads_a_batch_ahead(rank):
    model = train(batches())
    with torch.no_grad():
        for (x, y), _ in pairwise(chain(held_out(), [None])):
            right = model.module(x).argmax(1) == y
            dist.all_gather([torch.empty_like(right) for _ in range(2)], right)


def masks_the_padding(rank):
    local = hits(train(batches()), held_out())
    dist.all_reduce((local * (torch.arange(rank, 12, 2) < 11)).sum())


def trims_gathered_hits(rank):
    loader = held_out()
    return gathered(hits(train(batches()), loader))[: len(loader.dataset)].mean()


def trims_the_tensor_whose_views_were_filled(rank):
    loader = held_out()
    local = hits(train(batches()), loader)
    whole = local.new_empty(2 * len(local))
    dist.all_gather(list(whole.chunk(2)), local)
    return whole[: len(loader.dataset)].mean()


def leaves_the_padding_out(rank):
    local = hits(train(batches()), held_out())[: len(range(rank, 11, 2))]
    dist.all_reduce(torch.tensor([local.sum(), len(local)]))


@pytest.mark.parametrize(
    "script",
    [sums_hits_and_count, averages_gathered_hits, counts_its_batches, keeps_a_dictionary_nearby, reads_a_batch_ahead],
)
def test_padded_eval(script):
    run(script).blames("padded-eval", "covers 12 samples, but the dataset has 11")


def test_padding_on_four_ranks():
    run(sums_hits_and_count, 9, world=4).blames("padded-eval", "3 samples of 9")


def test_padding_that_is_absent_or_dropped():
    assert run(sums_hits_and_count, 12).is_quiet()
    assert run(leaves_the_padding_out).is_quiet()
    for script in (trims_gathered_hits, trims_the_tensor_whose_views_were_filled, masks_the_padding, gathers_objects):
        assert run(script).is_quiet(skipped="may drop the repeats")


def too_many_parts(rank):
    sampler = DistributedSampler(dataset(), num_replicas=4)  # culprit
    train(DataLoader(dataset(), 4, sampler=sampler))


def evaluates_one_part(rank):
    model = train(batches())
    if rank == 0:
        hits(model, held_out(12))


def drops_from_the_evaluation(rank):
    dist.all_reduce(hits(train(batches()), held_out(drop_last=True)).sum())


class EveryOther:
    def __init__(self, batch_sampler, rank):
        self.batch_sampler, self.rank = batch_sampler, rank

    def __iter__(self):
        return islice(self.batch_sampler, self.rank, None, 2)


def divides_twice(rank):
    sampler = DistributedSampler(dataset())  # culprit
    train(DataLoader(dataset(), batch_sampler=EveryOther(data.BatchSampler(sampler, 4, False), rank)))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (too_many_parts, "16 of the 32"),
        (evaluates_one_part, "6 of the 12"),
        (drops_from_the_evaluation, "1 of the 11"),
        (divides_twice, "16 of the 32"),
    ],
)
def test_missing_data(script, words):
    run(script).blames("missing-data", words)


def drops_short_batches(rank):
    train(DataLoader(dataset(31), 8, sampler=DistributedSampler(dataset(31), drop_last=True), drop_last=True))


def evaluates_the_rest_apart(rank):
    drops_from_the_evaluation(rank)
    hits(DDP(net()), DataLoader(Subset(dataset(11), [10])))


def test_samples_that_are_dropped_by_right_or_read_later_are_not_missing():
    assert run(evaluates_the_rest_apart).is_quiet()
    assert run(drops_short_batches).is_quiet()


def loaders_from_two_lines(rank, is_sharded):
    rows = dataset()
    sampler = data.DistributedSampler(rows) if is_sharded else None
    first = data.DataLoader(rows, 4, sampler=sampler and data.DistributedSampler(rows))
    train(first if rank == 0 else data.DataLoader(rows, 4, sampler=sampler))


def test_loaders_that_cannot_be_paired_are_judged_by_the_inputs():
    run(loaders_from_two_lines, False).only("duplicate-data", "the very same batches")
    assert run(loaders_from_two_lines, True).is_quiet()


class OwnShard(data.Dataset):
    """Lists all samples, and maps a position to one of this rank's."""

    def __init__(self, first):
        self.x, self.y = dataset().tensors
        self.rows = range(first, len(self.x), 2)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, position):
        return self.x[self.rows[position]], self.y[self.rows[position]]


class Positions(DistributedSampler):
    def __iter__(self):
        return iter(range(self.num_samples))


def shards_in_the_dataset(rank, is_sharded):
    rows = OwnShard(rank if is_sharded else 0)
    train(DataLoader(rows, 4, sampler=Positions(rows)))


def test_equal_indices_are_no_duplicates_if_each_ranks_dataset_maps_them_to_its_own_samples():
    assert run(shards_in_the_dataset, True).is_quiet()
    run(shards_in_the_dataset, False).only("duplicate-data", "the very same batches")
