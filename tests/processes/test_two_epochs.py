"""What the two short epochs of `fit` leave of a script's loops."""

import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import dpaudit
from dpaudit.core.session import Session
from dpaudit.distributed.job import StepLimit
from dpaudit.processes.quick import agreement
from dpaudit.processes.quick.two_epochs import PASS_BUDGET, STEP_BUDGET, ended_before_failing, shortened
from tests.distributed import jobs


class Counted(list):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return super().__getitem__(index)


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


def optimizer():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)


@given(st.integers(1, 60), st.integers(1, 7), st.booleans(), st.booleans())
def test_a_pass_is_its_first_two_batches_and_its_last(size, batch_size, shuffle, drop_last):
    def batches(data):
        loader = DataLoader(data, batch_size, shuffle, drop_last=drop_last, generator=torch.Generator().manual_seed(1))
        return len(loader), [batch.tolist() for batch in loader]

    length, whole = batches(range(size))
    with shortened(session := Session()):
        short = batches(data := Counted(range(size)))
    assert short == (length, whole[:2] + whole[2:][-1:])
    assert data.loads == sum(map(len, short[1]))
    assert len(session.report().not_checked) == (length > 3)


@pytest.mark.parametrize(("workers", "accumulated", "sizes"), [(0, 1, [3, 3]), (1, 1, [3, 3]), (0, 8, [3, 33, 33])])
def test_the_script_is_ended_after_two_epochs_in_which_it_steps(workers, accumulated, sizes):
    loader, sgd, seen = DataLoader(range(99), num_workers=workers, persistent_workers=bool(workers)), optimizer(), []
    with shortened(Session()), pytest.raises(StepLimit):
        for _ in range(300):
            for count, _ in enumerate(loader, 1):
                if count % accumulated == 0:
                    sgd.step()
            seen.append(count)
    assert seen == sizes


@pytest.mark.parametrize("source", [itertools.count, lambda: DataLoader(Endless())], ids=["by hand", "stream"])
def test_other_loops_get_a_budget(source):
    sgd, steps = optimizer(), 0
    with shortened(session := Session()):
        with torch.no_grad():
            assert sum(1 for _ in DataLoader(Endless())) == STEP_BUDGET
        with pytest.raises(StepLimit):
            for _ in source():
                sgd.step()
                steps += 1
    assert (steps, session.report().verdict) == (STEP_BUDGET, "passed")


def trains_and_evaluates(rank, size, counts_padding):
    with shortened(Session()), dpaudit.watch(on_finding="record") as watcher:
        model = jobs.train(jobs.batches(jobs.dataset(size), epochs=1))
        sampler = DistributedSampler(data := jobs.dataset(size + 2), shuffle=False)
        count = torch.zeros(1)
        with torch.no_grad():
            for x, _ in DataLoader(data, 4, sampler=sampler):
                count += len(model(x))
        dist.all_reduce(count if counts_padding else count - rank)
    return [finding.rule for finding in watcher.report.findings if finding.severity != "info"]


@pytest.mark.parametrize("size", [41, 203])
@pytest.mark.parametrize("counts_padding", [False, True])
def test_padding_is_judged_as_in_a_whole_pass(size, counts_padding):
    outcome = jobs.run(trains_and_evaluates, size, counts_padding, watch=None)
    assert outcome.values.get(0) == (["padded-eval"] if counts_padding else []), outcome.errors


def test_a_script_that_updates_its_weights_by_hand_is_ended_too():
    loader, passes = DataLoader(range(99)), 0
    with shortened(Session()), pytest.raises(StepLimit):
        for _ in range(300):
            passes += bool(list(loader))
    assert passes == PASS_BUDGET


def test_a_loop_that_counts_its_batches_is_ended_where_it_would_fail():
    loader = DataLoader(range(99))
    with shortened(session := Session()), ended_before_failing(session):
        batches = iter(loader)
        try:
            while True:
                next(batches)
        except StopIteration:
            assert next(batches, None) is None
        with pytest.raises(StepLimit):
            batches = iter(loader)
            for _ in range(len(loader)):
                next(batches)
        with pytest.raises(StopIteration):
            next(iter(DataLoader([])))  # as without --quick
    assert session.report().ok and "needs every batch" in session.report().not_checked[-1].reason


def reads_shards_of_two_lengths(rank):
    loader, whole, cut, sliced = DataLoader(range(50 + 7 * rank)), [], [], []
    agreement.MEETING = 60  # the other rank may be slow
    with shortened(session := Session()):
        for batch in loader:
            whole.append(batch.item())
        for count, batch in enumerate(loader):
            if count == 50:
                break
            cut.append(batch.item())
        first = itertools.islice(loader, 50)
        for batch in first:
            sliced.append(batch.item())
    return whole, cut, sliced, sum("uneven-steps" in skip.what for skip in session.report().not_checked)


def test_the_rank_with_more_batches_gets_more_unless_its_loop_may_stop_early():
    outcome, even = jobs.run(reads_shards_of_two_lengths, watch=None), [0, 1, 49]
    assert outcome.values == {0: (even, even, even, 2), 1: ([0, 1, 2, 56], even, even, 2)}, outcome.errors
