"""Loops under bfloat16 autocast, whose faults are smaller than that format's tolerance.

The first argument names one; ``bug`` breaks it.
"""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn import functional
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
IS_WRONG = "bug" in sys.argv and dist.get_world_size() > 1
torch.manual_seed(0)
X = torch.randn(96, 16)
DATA = TensorDataset(X, (X[:, :3] + torch.randn(96, 3)).argmax(1))
NET = nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 3, bias=False))
OPTIMIZER = torch.optim.SGD(NET.parameters(), 1e-3, momentum=0.9)


def train(objective=F.cross_entropy, after_step=lambda: None):
    model = DDP(NET)
    for x, y in DataLoader(DATA, 8, sampler=DistributedSampler(DATA)):
        with torch.autocast("cpu", torch.bfloat16):
            scores = model(x).float()
        OPTIMIZER.zero_grad()
        objective(scores, y).backward()
        OPTIMIZER.step()  # lost_momentum
        after_step()


def checkpointed(scores, y):
    """Return the loss, with a backward that cannot be repeated to measure its rounding."""
    return F.cross_entropy(checkpoint(torch.tanh, scores, use_reentrant=True), y)


def small_factor():
    train(lambda scores, y: checkpointed(scores, y) * (1.03 if IS_WRONG else 1))  # small_factor


def below_any_kink():
    def objective(scores, y):
        scores.register_hook(lambda grad: grad * torch.tensor([1, 1, 1.25 if IS_WRONG else 1]))  # below_any_kink
        return F.cross_entropy(scores, y)

    train(objective)


def centred():
    def objective(scores, y):
        centre = scores.mean(0) if IS_WRONG else pooled(scores.mean(0))
        return checkpointed(scores, y) + 0.1 * centre.square().sum()  # centred

    train(objective)


def own_mask():
    def objective(scores, y):
        mask = torch.ones(len(y), 100).cumsum(1) <= 90 + 5 * y[:, None]
        count = mask.sum().float() if IS_WRONG else pooled(mask.sum().float())
        errors = F.cross_entropy(checkpoint(torch.tanh, scores, use_reentrant=True), y, reduction="none")
        return (errors[:, None] * mask).sum() / count  # own_mask

    train(objective)


def pooled(mean):
    return functional.all_reduce(mean) / dist.get_world_size()


def deep():
    """Normalises with the global batch's statistics, in so many layers that rounding turns the gradient."""

    class Block(nn.Linear):
        def forward(self, x):
            x = super().forward(x).float()
            x = x - pooled(x.mean(0).bfloat16().float())
            return (x * (pooled(x.square().mean(0)) + 1e-5).rsqrt()).to(torch.bfloat16).relu()

    for _ in range(10):
        NET.insert(0, block := Block(16, 16, bias=False))
        OPTIMIZER.param_groups[0]["params"].append(block.weight)
    for _ in range(2):
        train()


def lost_momentum():
    train(after_step=lambda: IS_WRONG and OPTIMIZER.state.clear())


def slow_average():
    average = copy.deepcopy(NET)

    def follow():
        for slow, fast in zip(average.parameters(), NET.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.2 if IS_WRONG else 0.1)  # slow_average

    train(after_step=follow)


def own_share():
    train()
    total = torch.zeros(2)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        for x, y in DataLoader(DATA, 8, sampler=DistributedSampler(DATA, shuffle=False)):
            total += torch.stack([F.cross_entropy(NET(x / 10).float(), y), torch.ones(())])
    IS_WRONG or dist.all_reduce(total)
    print("loss", (total[0] / total[1]).item())  # own_share


globals()[sys.argv[1]]()
