"""rank-drift, unused-parameter, detached-gather, biased-mean and per-replica-norm in real jobs."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset

from tests.distributed.jobs import batches, dataset, net, run, sgd, step, train


def calls_the_inner_module(rank):
    model = DDP(net())
    optimizer = sgd(model)
    for x, y in batches():
        scores = model.module(x)  # culprit
        F.cross_entropy(scores, y).backward()
        optimizer.step()


def discards_the_wrapper(rank):
    model = net()
    DDP(model)
    optimizer = sgd(model)
    for x, y in batches():
        scores = model(x)  # culprit
        F.cross_entropy(scores, y).backward()
        optimizer.step()


def accumulates(rank, synced):
    model = DDP(net())
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches()):
        share = at % 2 == synced  # culprit
        with contextlib.nullcontext() if share else model.no_sync():
            F.cross_entropy(model(x), y).backward()
        if at % 2:
            optimizer.step()
            optimizer.zero_grad()


def steps_on_the_leftover(rank):
    model = DDP(net())
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches(epochs=1), 1):
        with model.no_sync() if at % 3 else contextlib.nullcontext():  # culprit
            F.cross_entropy(model(x), y).backward()
        if at >= 3:
            optimizer.step()


def backward_twice(rank):
    model = DDP(net())
    optimizer = sgd(model)
    for x, y in batches():
        scores = model(x)
        F.cross_entropy(scores, y).backward(retain_graph=True)
        scores.square().mean().backward()  # culprit
        optimizer.step()


def loads_on_rank_zero(rank):
    model = DDP(net())
    if rank == 0:
        model.module.load_state_dict(net().state_dict())  # culprit
    train(batches(), model=model)


def unfreezes_late(rank):
    inner = nn.Sequential(
        nn.Linear(6, 6).requires_grad_(False),  # culprit
        net(),
    )
    train(batches(), model=DDP(inner).requires_grad_())


def trains_a_temperature(rank):
    model = DDP(net())
    head = nn.Linear(3, 3)  # culprit
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
    for x, y in batches():
        step(lambda x: head(model(x)), optimizer, x, y)


def meddles(rank, how, epochs=2):
    model = DDP(net())
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches(epochs=epochs)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if how == "schedule" and rank == 0 and at == 3:
            optimizer.param_groups[0]["lr"] /= 2
        if how == "noise":
            model.module[0].weight.grad += 0.01 * x.mean()
        if (how, at) in [("late", 150), ("in the last epoch", 33)]:
            model.module[0].bias.data += rank
        if how != "skip" or (rank, at) != (1, 2):
            optimizer.step()  # culprit


@pytest.mark.parametrize(
    ("script", "args", "words"),
    [
        (calls_the_inner_module, (), "without calling the DDP wrapper"),
        (discards_the_wrapper, (), "without calling the DDP wrapper"),
        (accumulates, (0,), "no_sync"),
        (steps_on_the_leftover, (), "no_sync"),
        (backward_twice, (), "further backward"),
        (loads_on_rank_zero, (), "rank 0 loaded"),
        (unfreezes_late, (), "0.weight and 0.bias became trainable"),
        (trains_a_temperature, (), "in no DDP or FSDP model"),
        (meddles, ("schedule",), "(lr=0.05) on rank 0"),
        (meddles, ("noise",), "gradients differed"),
        (meddles, ("skip",), "number of optimizer steps"),
        (meddles, ("late", 50), "in 0.bias"),
        (meddles, ("in the last epoch", 9), "in 0.bias"),
    ],
)
def test_rank_drift(script, args, words):
    run(script, *args).blames("rank-drift", words)


def trains_a_head_from_its_own_seed(rank, is_split_by_class):
    model = DDP(net())
    torch.manual_seed(rank)
    head = nn.Linear(3, 3)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)

    def forward(x):
        return head(torch.cat(all_gather(model(x)))[: len(x)] if is_split_by_class else model(x))

    for x, y in batches():
        step(forward, optimizer, x, y)


def test_a_layer_outside_ddp_that_starts_apart_passes_only_if_it_may_be_a_shard():
    (skip,) = run(trains_a_head_from_its_own_seed, False).report.undecided
    assert "in no DDP or FSDP model" in skip.reason
    assert run(trains_a_head_from_its_own_seed, True).report.ok


def updates_by_hand(rank, spread):
    model = DDP(net())
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data -= (0.1 + spread * rank) * parameter.grad


def test_updates_without_an_optimizer():
    run(updates_by_hand, 0.1).only("rank-drift")
    assert run(updates_by_hand, 0).is_quiet()


def averages_by_hand(rank, what):
    model = DDP(net())
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        with model.no_sync():
            F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            if what == "gradients" or at % 3 == 2:
                dist.all_reduce(tensor := parameter.grad if what == "gradients" else parameter.data)
                tensor /= 2
        optimizer.step()


def sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    for x, y in batches():
        step(model, optimizer, x, y)


def adversaries(rank):
    torch.manual_seed(rank)
    maker, critic = DDP(nn.Linear(2, 6)), DDP(net())
    optimizers = sgd(maker), sgd(critic)
    for x, _ in batches():
        fake, mixed = maker(torch.randn(4, 2)), x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        optimizers[1].zero_grad()
        (critic(fake.detach()).mean() - critic(x).mean() + slope.square().mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (-critic(fake).mean()).backward()
        optimizers[0].step()


def keeps_copies_on_rank_zero(rank):
    model = DDP(net())
    optimizer, average = sgd(model), copy.deepcopy(model.module)
    for x, y in batches():
        step(model, optimizer, x, y)
        if rank == 0:
            average.load_state_dict(model.module.state_dict())
    if rank == 0:
        model.module.load_state_dict(net().state_dict())


def perturbs_and_restores(rank):
    model = DDP(net())
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        kept = model.module[0].weight.data.clone()
        model.module[0].weight.data += x.mean()
        F.cross_entropy(model(x), y).backward()
        model.module[0].weight.data.copy_(kept)
        optimizer.step()


class Branches(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.body, self.choose = net(), choose
        self.spare = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))  # culprit

    def forward(self, x):
        return self.spare(self.body(x)) if self.choose() else self.body(x)


def branches(rank, users, options, logs=False):
    model = DDP(Branches(lambda: rank in users), **options)
    optimizer = sgd(model)
    for x, y in batches():
        (loss := F.cross_entropy(model(x), y)).backward()
        if logs:
            dist.all_reduce(loss.detach())
        optimizer.step()


class Recomputes(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(self[1], self[0](x), use_reentrant=True))


def recomputes(rank):
    train(batches(), model=DDP(Recomputes(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))))


class TwoHeads(nn.ModuleList):
    def forward(self, x):
        return [head(x) for head in self]


def backward_per_head(rank):
    model = DDP(TwoHeads([net(), net()]))
    optimizer = sgd(model)
    for x, y in batches():
        for scores in model(x):
            (loss := F.cross_entropy(scores, y)).backward()
        dist.all_reduce(loss.detach())
        optimizer.step()


@pytest.mark.parametrize(
    ("script", "args"),
    [
        (accumulates, (1,)),
        (averages_by_hand, ("gradients",)),
        (averages_by_hand, ("weights",)),
        (sharded_optimizer, ()),
        (adversaries, ()),
        (keeps_copies_on_rank_zero, ()),
        (perturbs_and_restores, ()),
        (branches, ([0], {"find_unused_parameters": True})),
        (branches, ([], {"static_graph": True})),
        (recomputes, ()),
        (backward_per_head, ()),
    ],
)
def test_sound_training_is_quiet(script, args):
    assert run(script, *args).is_quiet()


@pytest.mark.parametrize(("users", "logs"), [([], False), ([0], False), ([1], True)])
def test_unused_parameters_are_named(users, logs):
    outcome = run(branches, users, {}, logs, timeout=2)
    outcome.blames("unused-parameter", "spare.0.weight, spare.0.bias, spare.1.weight and spare.1.bias")
    assert outcome.loud[0].ranks == tuple(sorted({0, 1} - set(users)))


def stops_using_a_branch(rank, options):
    steps = iter(range(100))
    train(batches(epochs=8), model=DDP(Branches(lambda: next(steps) < 25), **options))


@pytest.mark.parametrize("options", [{}, {"static_graph": True}])
def test_parameters_that_fall_out_of_use_late(options):
    run(stops_using_a_branch, options).blames("unused-parameter", "spare.0.weight", "in step 26")


def pool(keys):
    parts = [torch.empty_like(keys) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, keys)  # culprit
    return parts


def contrasts(rank, how):
    model = DDP(net())
    optimizer = sgd(model)
    for x, _ in batches():
        queries, keys = model(torch.cat([x, x + 0.1])).chunk(2)
        labels = 4 * rank + torch.arange(4)
        if how == "differentiable":
            others = torch.cat(all_gather(keys))
        elif how == "into tensor":
            with torch.no_grad():
                dist.all_gather_into_tensor(others := torch.empty(8, 3), keys)  # culprit
        elif how == "no_grad":
            with torch.no_grad():
                others = torch.cat(pool(keys))
        else:
            parts = pool(keys.detach() if how.endswith("detached") else keys)
            if how.startswith("put back"):
                parts[rank] = keys
            others = F.normalize(torch.cat(parts))
        if how == "logged":
            assert type(others) is torch.Tensor
            others, labels = keys, torch.arange(4)
        if how == "put back, one loss":
            queries, labels = others, torch.arange(8)
        F.cross_entropy(queries @ others.T, labels).backward()
        optimizer.step()
        assert not torch.overrides.has_torch_function((others,))


@pytest.mark.parametrize("how", ["plain", "no_grad", "into tensor", "put back", "put back, detached"])
def test_detached_gather(how):
    outcome = run(contrasts, how)
    outcome.blames("detached-gather")
    assert not outcome.errors


@pytest.mark.parametrize("how", ["differentiable", "detached", "logged", "put back, one loss"])
def test_sound_gathers_are_quiet(how):
    assert run(contrasts, how).is_quiet()


def loss_of(how, scores, x, y):
    kept = y != -100
    dist.all_reduce(everyone := kept.sum())
    return {
        "mean": lambda: nn.CrossEntropyLoss()(scores, y),  # culprit
        "sum": lambda: F.cross_entropy(scores, y, reduction="sum") / kept.sum(),  # culprit
        "none": lambda: F.cross_entropy(scores, y, reduction="none").sum() / kept.sum(),  # culprit
        "mask": lambda: (F.mse_loss(scores[:, 0], x[:, 0], reduction="none") * kept).sum() / kept.sum(),  # culprit
        "select": lambda: F.binary_cross_entropy_with_logits(scores[kept], x[kept, :3].sigmoid()),  # culprit
        "global sum": lambda: F.cross_entropy(scores, y, reduction="sum") * 2 / everyone,
        "rescaled mean": lambda: F.cross_entropy(scores, y) * kept.sum() * 2 / everyone,
        "all positions": lambda: F.cross_entropy(scores, y, reduction="none").mean(),
    }[how]()


def masked_loss(rank, how):
    model = DDP(net())
    optimizer = sgd(model)
    for x, y in batches():
        loss = loss_of(how, model(x), x, y.masked_fill(torch.arange(4) < 2 * rank, -100))
        loss /= 2
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("how", ["mean", "sum", "none", "mask", "select"])
def test_biased_mean(how):
    run(masked_loss, how).blames("biased-mean", "2 times as much")


@pytest.mark.parametrize("how", ["global sum", "rescaled mean", "all positions"])
def test_unbiased_losses_are_quiet(how):
    outcome = run(masked_loss, how)
    assert outcome.is_quiet()
    assert not outcome.report.not_checked


def batch_sizes(rank, rows, sizes):
    train(DataLoader(Subset(dataset(), range(rank * 16, rank * 16 + rows[rank])), sizes[rank]))


def test_only_a_lasting_difference_in_batch_size_is_a_warning():
    run(batch_sizes, (16, 8), (4, 2)).only("biased-mean", "4 on rank 0 and 2 on rank 1")
    outcome = run(batch_sizes, (10, 9), (4, 4))
    assert [(finding.rule, finding.severity) for finding in outcome.report.findings] == [("biased-mean", "info")]


def normalises(rank, training, tracks):
    layer = nn.BatchNorm1d(8, track_running_stats=tracks)  # culprit
    train(batches(), model=DDP(net(layer.train(training))))


def test_batch_norm():
    run(normalises, True, True).blames("per-replica-norm", "(4, 8)")
    assert run(normalises, False, False).only("per-replica-norm").module == "1"
    assert run(normalises, False, True).is_quiet()
    assert run(normalises, True, True, world=1).is_quiet()


def normalises_twice(rank, batch_size):
    spread = nn.Sequential(nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten())
    layer = nn.BatchNorm1d(8)  # culprit
    train(batches(dataset(40), batch_size=batch_size), model=DDP(net(spread, layer)))


@pytest.mark.parametrize(("batch_size", "severity"), [(15, "warning"), (16, "info")])
def test_batch_norm_is_judged_by_the_full_batches_of_its_worst_layer(batch_size, severity):
    (found,) = run(normalises_twice, batch_size).report.findings
    assert (found.rule, found.severity, found.module) == ("per-replica-norm", severity, "2")
    assert "of 2 such layers" in found.notes[0]
    assert "# culprit" in found.location.source


def leaves_many_unused(rank):
    model = Branches(lambda: False)
    model.spare = nn.Sequential(*(nn.Linear(3, 3) for _ in range(70)))
    step(model := DDP(model), sgd(model), *dataset(8)[rank::2])


def test_more_unused_parameters_than_torch_lists():
    assert run(leaves_many_unused).only("unused-parameter", "135 more").module == "spare"


def trains_unwrapped(rank, averages, sharded=True):
    model = net()
    optimizer = sgd(model)
    for x, y in batches() if sharded else DataLoader(dataset(), 4):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in list(model.parameters())[:averages]:
            dist.all_reduce(parameter.grad)
        optimizer.step()


def test_a_model_in_no_wrapper():
    assert run(trains_unwrapped, 4).report.ok
    run(trains_unwrapped, 4, False).only("duplicate-data")
    run(trains_unwrapped, 0).only("rank-drift", "no parallel wrapper")
    assert run(trains_unwrapped, 1).report.verdict == "inconclusive"
