"""Faults of sharded training from public reports, each with its mended twin. Those that need a reference on one device
are in tests/compare/test_sharded.py."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from dpaudit.observe.digests import exact_digests
from tests.distributed.jobs import batches, dataset, net, run, sgd, step

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions shard only on GPUs")

if torch.__version__ >= "2.8":
    from torch.distributed import pipelining
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
    from torch.distributed.fsdp import register_fsdp_forward_method as register_method
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

CPU = torch.device("cpu")


def sharded(*parts):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return [fully_shard(part, mesh=mesh) for part in parts][-1]


def train(model, loader=None, before_step=lambda: None):
    optimizer = sgd(model)
    for x, y in loader or batches(epochs=1):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        before_step()
        optimizer.step()


def clips_a_shard(rank, mended):
    """https://github.com/pytorch/pytorch/issues/72548"""
    model = FullyShardedDataParallel(net(), device_id=CPU)

    def clip():
        model.clip_grad_norm_(0.01) if mended else nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # culprit

    train(model, before_step=clip)


def clips_a_stage(rank, mended):
    """https://github.com/pytorch/torchtitan/issues/596"""
    part = nn.Linear(6, 6)
    optimizer = sgd(part)
    schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(part, rank, 2, CPU), 2, loss_fn=F.cross_entropy)
    for x, y in DataLoader(dataset(), 8):
        optimizer.zero_grad()
        schedule.step(x) if rank == 0 else schedule.step(target=y)
        if mended:
            dist.all_reduce(square := nn.utils.get_total_norm([one.grad for one in part.parameters()]) ** 2)
            nn.utils.clip_grads_with_norm_(part.parameters(), 0.01, square.sqrt())
        else:
            nn.utils.clip_grad_norm_(part.parameters(), 0.01)  # culprit
        optimizer.step()


class Generator(nn.Sequential):
    def generate(self, x):
        return self.forward(x).argmax(1)


def generates_past_the_hooks(rank, mended):
    """https://github.com/pytorch/pytorch/pull/125394"""
    train(model := sharded(Generator(*net())))
    if mended:
        register_method(model, "generate")
    model.generate(torch.ones(2, 6))  # culprit


class HeadNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))  # culprit

    def forward(self, x):
        return (F.normalize(x.unflatten(1, (-1, 2)), dim=2) * self.gain).flatten(1)


def leaves_a_gradient_partial(rank, mended):
    """https://github.com/NVIDIA-NeMo/RL/issues/3716"""
    model = net(norm := HeadNorm())
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "3": RowwiseParallel()})
    train(model, DataLoader(dataset(), 8), lambda: mended and dist.all_reduce(norm.gain.grad))


class Frequencies(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(8), persistent=False)  # culprit

    def forward(self, x):
        return x + self.table


def fills_a_buffer_on_one_rank(rank, mended):
    """https://github.com/hiyouga/LlamaFactory/pull/10820"""
    model = sharded(net(positions := Frequencies()))
    if rank == 0:
        positions.table.copy_(torch.arange(8).sin())
    if mended:
        dist.broadcast(positions.table, 0)
    train(model)


class Shuffle(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.arange(100_000))  # culprit

    def forward(self, x):
        return x[:, self.order[:8]]


def swaps_two_integers_on_one_rank(rank, mended):
    model = sharded(net(shuffle := Shuffle()))
    if rank == 0 and not mended:
        shuffle.order[:2] = torch.tensor([1, 0])
    train(model)


def fills_a_late_buffer_on_one_rank(rank, mended):
    model = sharded(net(layers := nn.Sequential(*(Frequencies() for _ in range(40)))))
    if rank == 0 or mended:
        layers[38].table.fill_(1)
    train(model)


def builds_from_own_seeds(rank, mended):
    """https://github.com/pytorch/torchtitan/issues/166"""
    torch.manual_seed(0 if mended else rank)  # culprit
    train(FullyShardedDataParallel(net(), sharding_strategy=ShardingStrategy.NO_SHARD, device_id=CPU))


class LayerDrop(nn.Sequential):
    def forward(self, x):
        dropped = self.chance.randrange(len(self))
        for at, layer in enumerate(self):
            x = x if at == dropped else layer(x)  # culprit
        return x


def drops_other_layers(rank, mended):
    """https://github.com/facebookresearch/fairscale/issues/796, but with nothing to hang: the layers are alike."""
    layers = LayerDrop(*(nn.Linear(6, 6) for _ in range(3)))
    layers.chance = random.Random(0 if mended else rank)
    train(sharded(*layers, layers))


def never_reduces_again(rank, mended):
    """https://github.com/pytorch/pytorch/pull/118298"""
    optimizer = sgd(model := sharded(net()))
    for at, (x, y) in enumerate(batches()):
        if at % 2 == 0:
            model.set_requires_gradient_sync(False)  # culprit
            F.cross_entropy(model(x), y).backward()
        else:
            if mended:
                model.set_requires_gradient_sync(True)
            step(model, optimizer, x, y)


def learns_a_temperature_beside_the_model(rank, mended):
    model, temperature = sharded(net()), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1, foreach=False)
    for x, y in batches(epochs=1):
        optimizer.zero_grad()
        F.cross_entropy(model(x) / temperature, y).backward()
        if mended:
            dist.all_reduce(temperature.grad)
        optimizer.step()  # culprit


@pytest.mark.parametrize(
    ("script", "rule", "words"),
    [
        (clips_a_shard, "gradient-mismatch", "model.clip_grad_norm_"),
        (clips_a_stage, "gradient-mismatch", "clip_grads_with_norm_"),
        (generates_past_the_hooks, "wrapper-misuse", "register_fsdp_forward_method"),
        (leaves_a_gradient_partial, "rank-drift", "1.gain: it is left partial"),
        (fills_a_buffer_on_one_rank, "state-mismatch", "the buffer 1.table"),
        (swaps_two_integers_on_one_rank, "state-mismatch", "the buffer 1.order"),
        (fills_a_late_buffer_on_one_rank, "state-mismatch", "the buffer 1.{32-39}.table"),
        (builds_from_own_seeds, "rank-drift", "from the same seed"),
        (drops_other_layers, "collective-mismatch", "the same layers"),
        (never_reduces_again, "gradient-mismatch", "set_requires_gradient_sync(True)"),
        (learns_a_temperature_beside_the_model, "rank-drift", "in no DDP or FSDP model"),
    ],
)
def test_the_fault_is_named_and_its_twin_passes(script, rule, words):
    run(script, False).blames(rule, words)
    twin = run(script, True)
    assert (twin.errors, twin.report.verdict) == ({}, "passed"), twin.report


def numbers_its_own_experts(rank):
    model, experts = net(), torch.arange(8).chunk(2)[rank]
    model.register_buffer("offset", torch.tensor(4 * rank))
    model.register_buffer("experts", experts)
    model.register_buffer("places", torch.full((8,), -1).index_copy(0, experts, torch.arange(4)))
    model.register_buffer("is_local", torch.arange(8) % 2 == rank)
    train(sharded(model))


def test_integers_may_differ_by_each_ranks_offset():
    outcome = run(numbers_its_own_experts)
    assert outcome.is_quiet() and outcome.report.ok, outcome.report
    assert "only by an offset" in outcome.report.findings[0].notes[-1]


@pytest.mark.parametrize("filled", [torch.arange(4), torch.ones(4, dtype=torch.bool), torch.eye(3, dtype=torch.int8)])
def test_a_buffer_that_was_left_empty_is_no_offset(filled):
    assert exact_digests([filled])[1] != exact_digests([torch.zeros_like(filled)])[1]
