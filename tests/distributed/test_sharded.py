"""FSDP, tensor-parallel and pipelined jobs."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.distributed.jobs import batches, dataset, net, run, sgd, step

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions shard only on GPUs")

if torch.__version__ >= "2.8":
    from torch.distributed import checkpoint, pipelining
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def shard(model, kind, device, fault):
    """Return the model, and this rank's part of the data and their number."""
    rank, world = dist.get_rank(), dist.get_world_size()
    if kind == "fsdp1":
        ignored = [model[3]] if fault == "ignored" else []
        return (
            FullyShardedDataParallel(model, device_id=device, use_orig_params=True, ignored_modules=ignored),
            rank,
            world,
        )
    if kind == "default mesh":
        return fully_shard(model), rank, world
    names = ("dp", "tp") if kind != "hybrid" else ("copies", "dp")
    mesh = init_device_mesh(device.type, {"fsdp": (world, 1)}.get(kind, (world // 2, 2)), mesh_dim_names=names)
    if kind in ("tensor", "2d"):
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
    if kind == "sequence":
        plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "3": RowwiseParallel(output_layouts=Shard(0))}
        parallelize_module(model, mesh["tp"], plan)
    if kind in ("fsdp", "hybrid", "2d"):
        ignored = set(model[3].parameters()) if fault == "ignored" else None
        fully_shard(model, mesh=mesh if kind == "hybrid" else mesh["dp"], ignored_params=ignored)
    by_rank = kind not in ("tensor", "2d") or fault == "own batches"
    return (model, rank, world) if by_rank else (model, rank // 2, world // 2)


def trains(rank, kind, fault="", on="cpu"):
    device = torch.device(on, rank if on == "cuda" else None)
    if on == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(rank * (fault == "own seed"))
    model = net(nn.Identity()).to(device)
    early = torch.optim.SGD(model.parameters(), lr=0.1)  # culprit
    if fault == "tried first":
        model(torch.ones(1, 6))
    model, part, parts = shard(model, kind, device, fault)
    optimizer = early if fault == "early optimizer" else sgd(model)
    part, parts = (0, 1) if fault == "same batches" else (part, parts)
    sampler = DistributedSampler(dataset(), parts, part)  # culprit
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset(), 4, sampler=sampler):
            step(model, optimizer, x.to(device), y.to(device))
    if fault == "gathers alone" and rank == 0:
        model[0].weight.full_tensor().sum().item()  # culprit
    dist.barrier()
    with torch.no_grad():
        return model(torch.ones(4, 6, device=device)).clone().tolist()


@pytest.mark.parametrize(
    ("kind", "world"), [("fsdp", 2), ("fsdp1", 2), ("tensor", 2), ("sequence", 2), ("hybrid", 4), ("2d", 4)]
)
def test_sound_sharding_passes_and_stays_bit_identical(kind, world):
    outcome, plain = run(trains, kind, world=world), run(trains, kind, world=world, watch=None)
    assert (outcome.errors, outcome.report.findings, outcome.report.not_checked) == ({}, (), ())
    assert {call.rank for call in outcome.report.calls} == set(range(world))
    assert outcome.values == plain.values


@pytest.mark.parametrize("kind", ["fsdp", "default mesh", "fsdp1", "tensor"])
def test_sound_sharding_passes_on_virtual_gpus(kind):
    outcome = run(trains, kind, "", "cuda", watch={"gpus": 2}, backend="nccl")
    assert (outcome.errors, outcome.report.verdict) == ({}, "passed"), outcome.report


@pytest.mark.parametrize(
    ("kind", "world", "fault", "rule", "words"),
    [
        ("fsdp", 2, "same batches", "duplicate-data", "the very same batches"),
        ("2d", 4, "same batches", "duplicate-data", "the very same batches"),
        ("tensor", 2, "own batches", "output-mismatch", "the same batch"),
        ("2d", 4, "own batches", "output-mismatch", "the same batch"),
        ("fsdp", 2, "early optimizer", "update-mismatch", "0.weight gets a gradient"),
        ("tensor", 2, "early optimizer", "update-mismatch", "after fully_shard"),
        ("fsdp", 2, "gathers alone", "collective-mismatch", "all_gather"),
    ],
)
def test_faults_are_named_with_their_line(kind, world, fault, rule, words):
    run(trains, kind, fault, world=world, timeout=3 if fault == "gathers alone" else 30).blames(rule, words)


@pytest.mark.parametrize(
    ("kind", "world", "fault", "words"),
    [
        ("fsdp", 2, "ignored", "3.weight was left out of the sharding"),
        ("fsdp1", 2, "ignored", "3.weight was left out of the sharding"),
        ("hybrid", 4, "own seed", "differed before the first step"),
    ],
)
def test_what_is_replicated_must_be_equal(kind, world, fault, words):
    run(trains, kind, fault, world=world).only("rank-drift", words)


def test_a_model_may_run_before_it_is_sharded():
    assert run(trains, "tensor", "tried first").report.ok


def shards_equal_layers(rank):
    model = fully_shard(
        nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3))), mesh=init_device_mesh("cpu", (2,))
    )
    model(torch.randn(2, 3))


def test_the_report_lists_the_shards():
    first, second = (report := run(shards_equal_layers).report).calls
    assert [(one.path, one.shape, one.placement, one.chunks) for one in first.parameters + second.parameters] == [
        ("{0-2}.weight", (3, 3), "shard(0)", ((2, 3), (1, 3)))
    ]
    assert "{0-2}.weight  (3, 3)  shard(0)   (2, 3), (1, 3)" in str(report)


def pipelined(rank, on):
    device = torch.device(on, rank if on == "cuda" else None)
    part = nn.Linear(6, 6).to(device)
    optimizer = sgd(part)
    schedule = pipelining.Schedule1F1B(pipelining.PipelineStage(part, rank, 2, device), 2, loss_fn=F.cross_entropy)
    for x, y in DataLoader(dataset(), 8):
        optimizer.zero_grad()
        schedule.step(x.to(device)) if rank == 0 else schedule.step(target=y.to(device))
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"watch": {"gpus": 2}, "backend": "nccl"}])
def test_a_pipelines_stages_share_their_batches_and_not_their_weights(options):
    outcome = run(pipelined, "cuda" if options else "cpu", **options)
    assert (outcome.errors, outcome.report.verdict) == ({}, "passed"), outcome.report
    assert {call.rank for call in outcome.report.calls} == {0, 1}


def pipelines_copies(rank, mended):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    part = fully_shard(nn.Linear(6, 6), mesh=mesh["dp"])
    optimizer, stages = sgd(part), mesh["pp"].get_group()
    stage = pipelining.PipelineStage(part, rank // 2, 2, torch.device("cpu"), group=stages)
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=lambda *pair: nn.CrossEntropyLoss()(*pair))
    for x, y in DataLoader(dataset(), 4, sampler=DistributedSampler(dataset(), 2, rank % 2)):
        optimizer.zero_grad()
        schedule.step(x) if rank < 2 else schedule.step(target=y)
        if mended:
            norm = nn.utils.get_total_norm([one.grad for one in part.parameters()])
            dist.all_reduce(square := norm.full_tensor() ** 2, group=stages)
            nn.utils.clip_grads_with_norm_(part.parameters(), 0.01, square.sqrt())
        else:
            nn.utils.clip_grad_norm_(part.parameters(), 0.01)  # culprit
        optimizer.step()


def test_a_sharded_stage_must_clip_by_the_norm_of_all_stages():
    run(pipelines_copies, False, world=4).blames("gradient-mismatch", "its own part")
    twin = run(pipelines_copies, True, world=4)
    assert (twin.errors, twin.report.verdict) == ({}, "passed"), twin.report
    assert not any("Loss" in call.model for call in twin.report.calls)
    assert "copies" not in str(twin.report)


def trains_on_two_meshes(rank, averages):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(net(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = sgd(model)
    for x, y in DataLoader(dataset(), 4, sampler=DistributedSampler(dataset(), 2, rank // 2)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters() if averages else ():
            dist.all_reduce(parameter.grad.to_local().div_(2), group=mesh["dp"].get_group())
        optimizer.step()


@pytest.mark.parametrize(("averages", "verdict"), [(False, "inconclusive"), (True, "passed")])
def test_copies_that_nothing_joins_do_not_pass_unremarked(averages, verdict):
    outcome = run(trains_on_two_meshes, averages, world=4)
    assert outcome.is_quiet("between its copies on ranks 0 and 1 and on ranks 2 and 3")
    assert outcome.report.verdict == verdict


def accumulates_in_each_copy(rank, mended):
    model = fully_shard(net(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "dp")))
    optimizer = sgd(model)
    for at, (x, y) in enumerate(batches()):
        model.set_requires_all_reduce(requires_all_reduce=mended and at % 2 == 1)  # culprit
        F.cross_entropy(model(x), y).backward()
        if at % 2:
            optimizer.step()
            optimizer.zero_grad()


def test_hybrid_sharding_must_reduce_over_its_copies_before_a_step():
    run(accumulates_in_each_copy, False, world=4).blames("gradient-mismatch", "has not been reduced")
    assert run(accumulates_in_each_copy, True, world=4).is_quiet()


def saves_in_the_background(rank, folder):
    torch.cuda.set_device(rank)
    optimizer = sgd(model := fully_shard(net().cuda()))
    saving = None
    for at, (x, y) in enumerate(batches(epochs=1)):
        time.sleep(0.2 * rank)  # so that the threads take turns in another order on each rank
        step(model, optimizer, x.cuda(), y.cuda())
        if saving:
            saving.result()
        saving = checkpoint.async_save(model.state_dict(), checkpoint_id=folder / str(at))
    saving.result()


def test_an_asynchronous_checkpoint_does_not_queue_with_nccl(tmp_path):
    outcome = run(saves_in_the_background, tmp_path, watch={"gpus": 2}, backend="cpu:gloo,cuda:nccl", timeout=10)
    assert (outcome.errors, outcome.report.verdict) == ({}, "passed"), outcome.report
    assert (tmp_path / "3" / ".metadata").exists()


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def fails_in_a_subclass(rank, skips_hooks):
    layer = parallelize_module(Doubled(6, 8), init_device_mesh("cpu", (2,)), ColwiseParallel())
    layer(torch.ones(4, 6))
    layer.forward(torch.ones(4, 6)) if skips_hooks else layer(torch.ones(4, 5))  # culprit


def test_a_call_of_supers_forward_skips_no_hooks():
    run(fails_in_a_subclass, True).blames("wrapper-misuse", "and not its forward")
    outcome = run(fails_in_a_subclass, False)
    assert outcome.errors
    assert not outcome.report.findings


@pytest.mark.parametrize("watch", [{"gpus": 1}, pytest.param({}, marks=pytest.mark.gpu)], ids=["virtual", "real"])
def test_one_nccl_rank_under_fsdp(watch):
    options = {"world": 1, "backend": "nccl"}
    outcome = run(trains, "fsdp", "", "cuda", watch=watch, **options)
    assert (outcome.errors, outcome.report.verdict) == ({}, "passed"), outcome.report
    assert [one.placement for one in outcome.report.calls[0].parameters] == ["dp: shard(0)"] * 4
    assert watch or outcome.values == run(trains, "fsdp", "", "cuda", watch=None, **options).values
    run(trains, "fsdp", "early optimizer", "cuda", watch=watch, **options).blames("update-mismatch")
