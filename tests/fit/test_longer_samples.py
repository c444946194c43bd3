"""The default search for a rare longer sample, under each way to draw batches, in a script that is shortened."""

import gc
import itertools
import queue
import random
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SubsetRandomSampler

from dpaudit.core.session import Session
from dpaudit.fit.inside import longest
from dpaudit.observe.loaders import observing_loaders
from dpaudit.processes.plan import Jumps
from dpaudit.processes.quick.fast_forward import fast_forwarding

SAMPLES = [torch.full((500 if index == 150 else 10,), index) for index in range(400)]


class Buckets:
    """Fills one list again and again, and can be gone through only once."""

    def __init__(self, indices, shuffle=False):
        self.indices, self.shuffle = list(indices), shuffle
        self.batches = len(self.indices) // 4

    def __len__(self):
        return self.batches

    def __iter__(self):
        if self.shuffle:
            random.Random(0).shuffle(self.indices)
        bucket = []
        while self.indices:
            bucket.append(self.indices.pop(0))
            if len(bucket) == 4:
                yield bucket
                bucket.clear()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def evaluated(make_loader):
    """Return the batches that a shortened evaluation gets, and the report's entries on longer samples."""
    session = Session()
    with fast_forwarding(session, Jumps()), observing_loaders(longest.RareLongerSample(session)), torch.no_grad():
        batches = list(make_loader())
    return batches, [skip for skip in session.report().not_checked if "longer sample" in skip.what]


def padded(dataset=SAMPLES, collate_fn=pad_sequence, **options):
    return lambda: DataLoader(dataset, collate_fn=collate_fn, **options)


def to_multiple_of_64(samples):
    batch = pad_sequence(samples)
    return torch.nn.functional.pad(batch, (0, 0, 0, -len(batch) % 64))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: padded(batch_sampler=Buckets(range(400)))(),
        lambda: padded(batch_sampler=Buckets(range(400)), num_workers=1, multiprocessing_context="fork")(),
        padded(batch_size=4, sampler=SubsetRandomSampler(range(100, 300))),
        padded(batch_sampler=list(BatchSampler(range(400), 4, False))),
        padded(batch_size=None, collate_fn=None),
        padded([sample[index % 7 :] for index, sample in enumerate(SAMPLES)], to_multiple_of_64, batch_size=1),
        padded(Stream(SAMPLES), batch_size=4),
        padded(Stream(SAMPLES), batch_size=4, num_workers=1, multiprocessing_context="fork"),
    ],
)
def test_the_longer_sample_is_in_one_of_the_first_two_batches(make_loader, monkeypatch):
    monkeypatch.setattr(longest, "_SEARCH_SECONDS", 60)
    batches, entries = evaluated(make_loader)
    assert max(map(len, batches[:2])) > 490 and len(batches) < 30 and not entries


def test_reading_ahead_takes_no_batch_from_the_script():
    short = SAMPLES[140:180]
    batches, _ = evaluated(padded(Stream(short), batch_size=4))
    assert sorted(index for batch in batches for index in batch[0].tolist()) == list(range(140, 180))
    batches, _ = evaluated(lambda: padded(batch_sampler=Buckets(range(100)))())
    assert [batch[0].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [96, 97, 98, 99]]


@pytest.mark.parametrize(
    ("make_loader", "kinds"),
    [
        (lambda: padded(batch_sampler=Buckets(range(100), shuffle=True))(), ["inconclusive"]),
        (lambda: padded(batch_sampler=Buckets(range(100), True), collate_fn=lambda rows: rows[0][:10])(), []),
        (lambda: padded(batch_sampler=Buckets(range(100)))(), []),
        (padded(batch_size=4, sampler=SubsetRandomSampler(range(100))), []),
    ],
)
def test_a_longer_sample_that_only_another_epoch_may_draw_leaves_the_verdict_open(make_loader, kinds, monkeypatch):
    monkeypatch.setattr(longest, "_SEARCH_SECONDS", 60)
    batches, entries = evaluated(make_loader)
    assert {len(batch) for batch in batches} == {10} and [entry.kind for entry in entries] == kinds


@pytest.mark.parametrize(
    "make_loader",
    [
        padded(range(10**6), None, batch_size=1000),
        padded(range(10**6), None, batch_size=1000, sampler=range(10**6)),
        padded(Stream(itertools.repeat(SAMPLES[0])), batch_size=4),
    ],
)
def test_a_search_that_did_not_read_everything_says_so(make_loader, monkeypatch):
    monkeypatch.setattr(longest, "_SEARCH_SECONDS", 0.01)
    (entry,) = evaluated(make_loader)[1]
    assert entry.kind == "limit" and "the search for one read" in entry.reason


def searching(session=None):
    return observing_loaders(longest.RareLongerSample(session or Session()))


def test_a_longer_file_name_or_one_more_label_leaves_no_verdict_open(monkeypatch):
    monkeypatch.setattr(longest, "_SEARCH_SECONDS", 60)
    rows = [(torch.ones(100), torch.ones(1), "a.jpg")] * 100 + [(torch.ones(100), torch.ones(2), "a" * 50 + ".jpg")]
    assert not evaluated(padded(rows, None, batch_sampler=Buckets(range(100), shuffle=True)))[1]


def test_a_peek_at_a_stream_takes_one_batch_and_leaves_the_search_to_the_training(monkeypatch):
    monkeypatch.setattr(longest, "_SEARCH_SECONDS", 60)
    with searching():
        loader = padded(Stream(iter(SAMPLES)), batch_size=4)()
        next(iter(loader))
        lengths = [len(batch) for batch in loader]
    assert lengths == [10, 500] + [10] * 97


def test_a_stream_that_the_script_lengthens_gives_its_longer_batches_at_once(monkeypatch):
    monkeypatch.setattr(longest, "_MOST_WAITING", 200)
    length, shapes = 10, []
    with searching():
        for batch in DataLoader(Stream(torch.ones(length) for _ in range(101)), 4):
            shapes.append(tuple(batch.shape))
            length = 10 if len(shapes) != 5 else 99
    assert shapes == [(4, 10)] * 5 + [(4, 99)] + [(4, 10)] * 19 + [(1, 10)]


@pytest.mark.parametrize("is_stream", [False, True])
def test_an_error_that_was_read_ahead_comes_in_its_turn(is_stream):
    def ten(item):
        yield from [item] * 10
        raise OSError("a broken shard")

    with searching():
        batches = iter(DataLoader(Stream(ten(1))) if is_stream else DataLoader(SAMPLES, batch_sampler=ten([1])))
        assert len(list(itertools.islice(batches, 10))) == 10
        with pytest.raises(OSError, match="a broken shard"):
            next(batches)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_stream_that_waits_for_the_training_is_not_read_ahead(is_held):
    class Rollouts(IterableDataset):
        def __iter__(self):
            return iter(lambda: rollouts.get(timeout=5), None)

    (rollouts := queue.Queue()).put(0)
    held = Stream(iter(Rollouts()))
    held.rollouts = rollouts
    with searching(session := Session()):
        for step in DataLoader(held if is_held else Rollouts(), None):
            rollouts.put(step + 1 if step < 5 else None)
    assert step == 5 and "queue" in session.report().not_checked[0].reason


def test_batches_that_cannot_be_counted_are_delivered():
    (cycle := []).append(cycle)
    with searching():
        assert len(list(DataLoader(Stream([cycle] * 5), None, collate_fn=lambda batch: batch))) == 5


@pytest.mark.parametrize("options", [{}, {"sampler": range(8)}])
def test_the_search_keeps_no_dataset_alive(options):
    with searching():
        reference = weakref.ref(sample := torch.ones(1))
        list(DataLoader([sample] * 8, 2, **options))
        del sample
        gc.collect()
        assert reference() is None
