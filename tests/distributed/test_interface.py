"""wrap and watch around DDP: what they leave untouched, and what they cost."""

import copy
import io
import pickle
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import dpaudit
from dpaudit.distributed import exchange, job
from dpaudit.distributed.publisher import Publisher
from tests.distributed.clock import idle_until_judged
from tests.distributed.jobs import batches, dataset, net, run, sgd, step, train


def busy_job(rank, device="cpu"):
    """Touches everything that is observed, and returns its final state."""
    torch.manual_seed(rank)
    model = DDP(net(nn.BatchNorm1d(8), nn.Dropout()).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    for at, (x, y) in enumerate(batches(epochs=3)):
        x, y = x.to(device), y.to(device)
        with model.no_sync():
            F.cross_entropy(model(x), y, reduction="none").mean().backward()
        scores = model(x + torch.randn_like(x))
        parts = [torch.empty_like(scores) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, scores)
        F.mse_loss(scores @ torch.cat(parts).T, x[:, :1].expand(-1, 4 * len(parts))).backward()
        if at % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [tensor.cpu() for tensor in (*model.state_dict().values(), torch.get_rng_state())]


def assert_bit_identical(*args, **options):
    plain, audited = run(busy_job, *args, watch=None, **options), run(busy_job, *args, **options)
    assert not plain.errors
    assert not audited.errors
    for rank, tensors in plain.values.items():
        assert all(map(torch.equal, tensors, audited.values[rank]))
    return {finding.rule for finding in audited.loud}


@pytest.mark.parametrize("world", [2, 4])
def test_training_is_bit_identical(world):
    assert assert_bit_identical(world=world) == {"detached-gather", "per-replica-norm"}


def test_equal_findings_merge_and_every_rank_is_listed():
    outcome = run(unsharded, world=4)
    assert outcome.only("duplicate-data").ranks == (0, 1, 2, 3)
    assert [(call.rank, call.replicas, call.count, call.inputs[0].shape) for call in outcome.report.calls] == [
        (rank, 4, 8, (4, 6)) for rank in range(4)
    ]


def unsharded(rank):
    train(DataLoader(dataset(), 4))


def wraps(rank, inside):
    model = DDP(dpaudit.wrap(net())) if inside else dpaudit.wrap(DDP(net()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset())), epochs=2, model=model)
        dist.barrier()
        report = dpaudit.get_report(model)
        saved = pickle.dumps(model.module), pickle.dumps(copy.deepcopy(model.module))
        dist.destroy_process_group()
    assert not any(b"dpaudit" in one for one in saved)
    return report.to_json(), [str(one.message) for one in caught if one.category is dpaudit.AuditWarning]


@pytest.mark.parametrize("inside", [False, True])
def test_wrap_reports_the_whole_job_on_every_rank_and_warns_once(inside):
    outcome = run(wraps, inside, watch=None)
    assert not outcome.errors
    for text, _ in outcome.values.values():
        report = dpaudit.Report.from_json(text)
        assert [finding.rule for finding in report.findings] == ["stale-shuffle"]
        assert [(call.rank, call.count) for call in report.calls] == [(0, 8), (1, 8)]
    assert [len(outcome.values[rank][1]) for rank in (0, 1)] == [1, 0]


def wraps_on_rank_zero(rank):
    model = DDP(net())
    train(batches(), model=dpaudit.wrap(model) if rank == 0 else model)
    refresh = Publisher.refresh
    # The audit's thread goes on judging the running job, and must not take back what it has just said.
    with mock.patch.object(
        Publisher, "refresh", lambda self: (refresh(self), idle_until_judged(lambda ranks: ranks[0].idle))
    ):
        report = dpaudit.get_report(model) if rank == 0 else None
    dist.barrier()
    return None if report is None else report.to_json()


def test_an_unaudited_rank_is_listed_and_not_waited_for():
    report = dpaudit.Report.from_json(run(wraps_on_rank_zero, watch=None).values[0])
    assert report.verdict == "inconclusive"
    assert "rank 1: sent dpaudit no data" in str(report.not_checked[0])


def two_groups_in_turn(rank, path):
    train(batches())
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    unsharded(rank)
    dist.destroy_process_group()


def test_a_second_process_group_on_a_file_store(tmp_path):
    outcome = run(two_groups_in_turn, tmp_path / "store")
    outcome.only("duplicate-data")
    assert (outcome.errors, [call.rank for call in outcome.report.calls]) == ({}, [0, 0, 1, 1])


def unwraps_in_turn(rank):
    model = dpaudit.wrap(DDP(net()), on_finding="raise")
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches()):
        if at == 2 + 3 * rank:
            dpaudit.unwrap(model)
        step(model, optimizer, x, y)


def test_ranks_may_unwrap_at_different_moments():
    assert run(unwraps_in_turn, watch=None).errors == {}


def trains_until_told(rank):
    model = DDP(net())
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        train(DataLoader(dataset(), 4), model=model)


def test_raise_ends_a_running_job():
    outcome = run(trains_until_told, watch={"on_finding": "raise"})
    assert "AuditError" in outcome.errors[0]
    outcome.only("duplicate-data")


def state_of_torch():
    owners = (
        torch,
        torch._C._nn,
        nn.Module,
        DDP,
        DataLoader,
        dist,
        dist.ProcessGroup,
        torch.utils.data.dataloader._BaseDataLoaderIter,
    )
    names = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return names, threading.active_count()


def leaves_no_trace(rank):
    train(batches())
    before = state_of_torch()
    with dpaudit.watch() as watcher:
        model = train(batches())
    time.sleep(0.1)
    assert state_of_torch() == before
    train(batches(), model=model)
    torch.save(model.module, file := io.BytesIO())
    return [call.count for call in watcher.report.calls], b"dpaudit" in file.getvalue()


def test_watch_after_the_group_exists_leaves_no_trace():
    outcome = run(leaves_no_trace, watch=None)
    assert (outcome.errors, outcome.values[0]) == ({}, ([8, 8], False))


def test_watch_does_nothing_without_a_process_group():
    threads, forward = threading.active_count(), vars(DDP)["__init__"]
    with dpaudit.watch():
        assert (threading.active_count(), vars(DDP)["__init__"], job.is_reporter()) == (threads, forward, True)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net(nn.BatchNorm1d(8))

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)


def compiles(rank, how):
    if how == "script":
        model = DDP(torch.jit.script(WithLoss()))
    elif how == "inside":
        model = DDP(torch.compile(WithLoss(), backend="eager", fullgraph=True))
    else:
        model = torch.compile(DDP(WithLoss()), backend="eager")
    optimizer = sgd(model)
    for x, y in batches():
        model(x, y).backward()
        optimizer.step()


@pytest.mark.parametrize("how", ["script", "inside", "outside"])
def test_compiled_models(how):
    if how == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    outcome = run(compiles, how)
    assert not outcome.errors
    outcome.only("per-replica-norm")
    assert [call.count for call in outcome.report.calls] == [8, 8]


def runs_long(rank):
    recorder, _ = job._audit._job
    model, sizes = DDP(nn.Linear(6, 3)), []
    optimizer = sgd(model)
    for lap in range(3):
        for at, (x, y) in enumerate(batches(dataset(64), epochs=10)):
            dist.all_reduce(step(model, optimizer, x[: 1 + at % 4], y[: 1 + at % 4]).expand(100 * lap + at + 1).clone())
        sizes.append(len(exchange._encode(recorder.evidence())))
    return sizes


def test_evidence_stops_growing():
    outcome = run(runs_long)
    assert outcome.is_quiet()
    _, second, third = outcome.values[0]
    assert third < 1.02 * second


def for_nccl(rank, synced):
    torch.cuda.set_device(rank)
    inner = net(nn.BatchNorm1d(8))
    alone = copy.deepcopy(inner)
    model = DDP((nn.SyncBatchNorm.convert_sync_batchnorm(inner) if synced else inner).cuda(), device_ids=[rank])
    x, y = dataset(8).tensors
    step(model, sgd(model), x[rank::2], y[rank::2].cuda())
    step(alone, sgd(alone), x, y)
    dist.all_reduce(mean := torch.tensor(float(rank), device="cuda"), dist.ReduceOp.AVG)
    dist.barrier(device_ids=[rank])
    pairs = zip(model.module.state_dict().values(), alone.state_dict().values(), strict=True)
    return str(mean.device), mean.item(), all(torch.allclose(one.cpu(), other, atol=1e-5) for one, other in pairs)


@pytest.mark.parametrize("synced", [False, True])
def test_nccl_on_virtual_gpus_and_its_sync_batch_norm_equal_one_device(synced):
    outcome = run(for_nccl, synced, watch={"gpus": 2}, backend="nccl")
    assert (outcome.errors, outcome.values) == ({}, {rank: (f"cuda:{rank}", 0.5, synced) for rank in (0, 1)})
    assert [finding.rule for finding in outcome.loud] == ([] if synced else ["per-replica-norm"])


def drifts_on_a_gpu(rank):
    model = DDP(net().cuda(), device_ids=[0])
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches(pin_memory=True)):
        if at < 4:
            step(model, optimizer, x, y.cuda().masked_fill(torch.arange(4).cuda() < rank, -100))
        else:
            step(model.module, optimizer, x.cuda(), y.cuda())


def uneven_on_a_gpu(rank):
    model = DDP(net().cuda(), device_ids=[0])
    optimizer = sgd(model)
    for x, y in DataLoader(dataset(12 + 4 * rank), 4):  # culprit
        step(model, optimizer, x, y.cuda())
    dist.barrier()


@pytest.mark.gpu
def test_two_gloo_ranks_with_cuda_tensors():
    assert assert_bit_identical("cuda") == {"detached-gather", "per-replica-norm"}
    assert [finding.rule for finding in run(drifts_on_a_gpu).loud] == ["rank-drift", "biased-mean"]
    run(uneven_on_a_gpu, timeout=8).blames("uneven-steps")


@pytest.mark.gpu
def test_one_nccl_rank():
    assert assert_bit_identical("cuda", world=1, backend="nccl") == set()
