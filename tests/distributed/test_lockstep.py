"""Jobs that hang, crash or lose a rank, and those that only look as if they might."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Subset

from tests.distributed.clock import idle_until_judged
from tests.distributed.jobs import batches, dataset, net, run, sgd, step, train


def with_buffers():
    return net(nn.BatchNorm1d(8).eval())


def uneven_loader(rank):
    return DataLoader(Subset(dataset(), range(20, 32) if rank else range(20)), 4)


def uneven(rank, then, make=net):
    model = DDP(make())
    optimizer = sgd(model)
    for x, y in uneven_loader(rank):  # culprit
        loss = step(model, optimizer, x, y)
        if then == "logs":
            dist.all_reduce(loss)
    if then == "sums":
        dist.all_reduce(torch.ones(1))
    elif then != "ends":
        dist.barrier()


@pytest.mark.parametrize(
    ("then", "make"), [("waits", net), ("sums", net), ("ends", net), ("logs", net), ("waits", with_buffers)]
)
def test_uneven_shards(then, make):
    run(uneven, then, make, timeout=2).blames("uneven-steps", "rank 0 takes a step that rank 1 does not")


def skips_a_batch(rank):
    model = DDP(net())
    optimizer = sgd(model)
    for at, (x, y) in enumerate(DataLoader(Subset(dataset(), range(rank, 32, 2)), 4)):
        if (rank, at) == (0, 2):  # culprit
            continue
        step(model, optimizer, x, y)
    dist.all_reduce(torch.ones(1))


def deals_out_files(rank):
    own = [range(12), range(12, 20), range(20, 28)][rank::2]  # culprit
    loader, model = DataLoader(Subset(dataset(), [row for file in own for row in file]), 4), DDP(net())
    optimizer = sgd(model)
    for x, y in loader:
        step(model, optimizer, x, y)


def skips_before_its_collective(rank):
    model = DDP(net())
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches(epochs=1)):
        if (rank, at) != (1, 3):
            dist.all_reduce(torch.ones(1))
            step(model, optimizer, x, y)
    dist.barrier()


def stops_early_without_a_loader(rank):
    train([dataset()[rank::2]] * (3 - 2 * rank))
    dist.barrier()


def test_uneven_steps_of_other_kinds():
    run(skips_a_batch).blames("uneven-steps")
    run(deals_out_files).blames("uneven-steps", "length is 20 on rank 0 and 8 on rank 1")
    run(skips_before_its_collective, timeout=2).only("uneven-steps")
    run(stops_early_without_a_loader, timeout=2).only("collective-mismatch", "if a rank left the training loop early")


def logs_on_rank_zero(rank):
    model = DDP(net())
    optimizer = sgd(model)
    for x, y in batches():
        loss = step(model, optimizer, x, y)
        if rank == 0:
            dist.all_reduce(loss)  # culprit


def barrier_on_rank_zero(rank):
    model = train(batches(epochs=1))
    if rank == 0:
        dist.barrier()  # culprit
    train(batches(dataset(16), epochs=1), model=model)


def evaluates_the_wrapper_on_rank_zero(rank):
    model = train(batches(), model=DDP(with_buffers()))
    if rank == 0:
        with torch.no_grad():
            model.eval()(torch.ones(2, 6))  # culprit
    dist.barrier()


def gathers_other_lengths(rank, longer):
    train(batches())
    own = torch.ones(5 if rank == longer else 3)
    dist.all_gather([torch.empty_like(own), torch.empty_like(own)], own)  # culprit


def last_batch_differs_late(rank):
    train(batches())
    for at in range(40):
        own = torch.ones(4 - rank * (at == 39))
        dist.all_gather([torch.empty_like(own), torch.empty_like(own)], own)  # culprit


def other_dtypes(rank):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))  # culprit
    train(batches(epochs=20))


def other_roots(rank):
    dist.broadcast(torch.ones(2), rank)  # culprit


def other_models(rank):
    DDP(nn.Linear(6, 3 + rank))  # culprit


def opposite_orders(rank):
    def first():
        dist.all_reduce(torch.ones(1))  # culprit

    def second():
        dist.all_reduce(torch.zeros(1))

    for call in (second, first) if rank else (first, second):
        call()


def other_groups(rank):
    groups = [dist.new_group(timeout=timedelta(seconds=3)) for _ in range(2)]
    dist.barrier(groups[rank])  # culprit


def both_receive(rank):
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.recv(torch.ones(1), 1 - rank, group)  # culprit


@pytest.mark.parametrize(
    ("script", "args", "words"),
    [
        (logs_on_rank_zero, (), "rank 0 alone"),
        (barrier_on_rank_zero, (), "rank 0 alone"),
        (evaluates_the_wrapper_on_rank_zero, (), "model.module"),
        (gathers_other_lengths, (0,), "rank 0: all_gather of (5,) float32"),
        (gathers_other_lengths, (1,), "rank 0: all_gather of (3,) float32"),
        (last_batch_differs_late, (), "rank 1: all_gather of (3,) float32"),
        (other_dtypes, (), "int32"),
        (other_roots, (), "root 1"),
        (other_models, (), "28 values"),
        (opposite_orders, (), "different orders"),
        (other_groups, (), "wait for each other"),
        (both_receive, (), "wait for each other"),
    ],
)
def test_collective_mismatch(script, args, words):
    run(script, *args, timeout=2).blames("collective-mismatch", words)


def slow_rank(rank, is_too_slow):
    if rank == 0:
        idle_until_judged(
            lambda ranks: (
                1 in ranks and ranks[0].idle and (ranks[1].status != "running" if is_too_slow else ranks[1].idle)
            )
        )
    dist.barrier()  # culprit


def test_a_slow_rank_is_a_finding_only_if_another_gives_up():
    run(slow_rank, True, timeout=2).blames("collective-mismatch", "timed out", "rank 0: busy at")
    assert run(slow_rank, False).is_quiet()


def fails_at_once(rank):
    if rank == 0:
        idle_until_judged(lambda ranks: 1 in ranks and ranks[0].idle and ranks[1].status != "running")
        dist.barrier()
    else:
        dist.barrier(async_op=True).wait(timeout=None)  # a TypeError that mentions the timeout


def test_an_error_that_mentions_a_timeout_is_no_timeout():
    outcome = run(fails_at_once)
    assert not outcome.loud
    assert any("TypeError" in skip.reason for skip in outcome.report.undecided)


def joins(rank, make, options, hook):
    model = DDP(make(), **options)
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        with model.join():
            for x, y in uneven_loader(rank):
                step(model, optimizer, x, y)
        dist.barrier()
    idle_until_judged()  # a job that stands still is judged on DDP's own collectives too


@pytest.mark.parametrize(
    "args",
    [(with_buffers, {}, None), (net, {"find_unused_parameters": True}, None), (net, {}, default_hooks.allreduce_hook)],
)
def test_join_is_quiet(args):
    assert run(joins, *args).is_quiet()


def own_hook(state, bucket):
    def again(future):
        dist.all_reduce(future.value()[0].div_(4))
        return future.value()[0]

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)


def hooks_into_the_reducer(rank, options):
    model = DDP(net(), **options)
    model.register_comm_hook(None, own_hook)
    train(batches(), model=model)


@pytest.mark.parametrize("options", [{}, {"static_graph": True}])
def test_collectives_made_inside_the_reducer(options):
    assert run(hooks_into_the_reducer, options).is_quiet()


def takes_turns(rank):
    if rank != 0:
        dist.barrier()
    model = with_buffers()
    if rank == 0:
        dist.barrier()
    model = train(batches(), model=DDP(model))
    if rank == 0:
        for x, y in DataLoader(dataset(11), 4):
            F.cross_entropy(model.module(x), y)
        dist.send(torch.ones(3), 1)
    else:
        dist.recv(torch.ones(3), 0)
    dist.all_gather_object([None, None], "x" * (1 + 50 * rank))
    dist.broadcast_object_list([[1] * 9 if rank == 0 else None])
    dist.gather(torch.ones(2), [torch.ones(2), torch.ones(2)] if rank == 0 else None)
    dist.scatter(torch.ones(2), [torch.ones(2), torch.ones(2)] if rank == 0 else None)
    dist.reduce(torch.ones(2), 1)
    dist.monitored_barrier()
    idle_until_judged()


def test_ranks_may_do_different_things_between_collectives():
    assert run(takes_turns).is_quiet()


def two_teams(rank):
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    torch.manual_seed(rank)
    loader = DataLoader(Subset(dataset(), range(rank % 2, 32, 2)), 4)
    train(loader, epochs=1 + rank // 2, model=DDP(net(), process_group=group))
    dist.all_reduce(torch.ones(1 + rank // 2), group=group)
    dist.barrier()


def test_sub_groups_are_judged_apart():
    outcome = run(two_teams, world=4)
    assert outcome.is_quiet()
    assert [(call.rank, call.count) for call in outcome.report.calls] == [(0, 4), (1, 4), (2, 8), (3, 8)]


def dies(rank, victim):
    model = train(batches())
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    train(batches(dataset(16)), model=model)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_a_partial_report(victim):
    outcome = run(dies, victim, world=3, timeout=3)
    assert list(outcome.reports) == [1 if victim == 0 else 0]
    assert outcome.report.verdict == "inconclusive"
    assert f"rank {victim}: died or stopped answering, so this report is partial" in " ".join(
        map(str, outcome.report.not_checked)
    )
    assert {call.rank for call in outcome.report.calls} == {0, 1, 2}


def raises(rank):
    train(batches())
    if rank == 1:
        raise KeyError("own bug")
    dist.barrier()


def test_a_scripts_own_error_is_no_mismatch():
    outcome = run(raises)
    assert not outcome.loud
    assert any("rank 1" in skip.what and "own bug" in skip.reason for skip in outcome.report.not_checked)
