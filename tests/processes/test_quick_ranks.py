"""What ``--quick`` leaves of the ranks' evaluations."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import dpaudit
from dpaudit.core.session import Session
from dpaudit.processes.plan import Jumps
from dpaudit.processes.quick import agreement
from dpaudit.processes.quick.fast_forward import fast_forwarding
from tests.distributed import jobs


def trains_and_evaluates(rank, size, counts_padding):
    with fast_forwarding(Session(), Jumps()), dpaudit.watch(on_finding="record") as watcher:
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


def reads_shards_of_two_lengths(rank):
    loader, whole, cut, sliced = DataLoader(range(50 + 7 * rank)), [], [], []
    agreement.MEETING = 60  # the other rank may be slow
    with fast_forwarding(session := Session(), Jumps()), torch.no_grad():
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


class Filtering:
    """A batch sampler that drops samples as it goes, and so has fewer batches than its length says."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return 100

    def __iter__(self):
        return ([index] for index in range(self.batches))


def trains_on_filtered_batches(rank, difference):
    agreement.MEETING = 60
    with fast_forwarding(session := Session(), Jumps()):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in DataLoader(torch.rand(100, 1), batch_sampler=Filtering(16 + difference * rank)):
            model(batch).sum().backward()
            optimizer.step()
    return [skip.reason for skip in session.report().undecided]


@pytest.mark.parametrize("difference", [0, 1])
def test_samplers_that_end_before_their_length_must_end_together(difference):
    outcome = jobs.run(trains_on_filtered_batches, difference, watch=None)
    assert [len(reasons) for reasons in outcome.values.values()] == [difference, difference], outcome
    assert all("after 16 and 17 batches" in reason for reason in outcome.values[0])
