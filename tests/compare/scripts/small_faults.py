"""Loops whose fault is small, or far from the line where it shows. The first argument names one; ``bug`` breaks it."""

import copy
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.nn import functional
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

has = set(sys.argv[2:]).__contains__
dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()
WRONG = WORLD if has("bug") else 1
torch.manual_seed(0)
X = torch.randn(96, 16)
DATA = TensorDataset(X, (X[:, :3] + torch.randn(96, 3)).argmax(1))


def layers(width=16, depth=1):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())]
    return nn.Sequential(nn.Linear(16, width), *hidden, nn.Linear(width, 3))


def batches(epochs=1):
    sampler = DistributedSampler(DATA)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from DataLoader(DATA, 8, sampler=sampler)


def train(model, objective=F.cross_entropy, after_step=lambda x: None, optimizer=None, epochs=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches(epochs):
        with torch.autocast("cpu", torch.bfloat16, enabled=has("bfloat16")):
            scores = model(x).float()
        optimizer.zero_grad()
        objective(scores, y).backward()
        optimizer.step()
        after_step(x)


def summed(tensor):
    dist.all_reduce(tensor)  # pooled_in_place
    return tensor


def small_term():
    def objective(scores, y):
        penalty = scores.square().mean() * WRONG  # small_term
        total = 0.03 * penalty
        return F.cross_entropy(scores, y) + total

    model = DDP(layers())
    if has("compressed"):
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, objective)


def pooled_in_place():
    def objective(scores, y):
        matrix = scores.T @ scores / (len(scores) * WORLD)
        matrix = summed(matrix) if has("bug") else functional.all_reduce(matrix)
        return (matrix - torch.eye(3)).square().sum()

    train(DDP(layers()), objective)


def wrong_term_is_first():
    def objective(scores, y):
        with torch.no_grad():
            load = scores.softmax(1).mean(0)
            load = load if has("bug") else summed(load) / WORLD
        balance = (load * scores.softmax(1).mean(0)).sum()  # wrong_term_is_first
        task = F.cross_entropy(scores, y)
        return task + balance

    train(DDP(layers()), objective)


def unawaited():
    model = nn.Linear(16, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        time.sleep(0.1 * RANK)  # so that rank 0 loses the race
        work = dist.all_reduce(model.weight.grad, async_op=True)  # unawaited
        flat = model.weight.grad.view(-1)
        has("bug") or work.wait()
        flat /= WORLD
        work.wait()
        optimizer.step()


def deep():
    train(DDP(layers(256, 12)))


def small_in_backward():
    model = DDP(layers())
    if has("lossless"):
        model.register_comm_hook(None, default_hooks.allreduce_hook)

    def objective(scores, y):
        scores.register_hook(lambda grad: grad * torch.tensor([1, 1, 1 + 0.012 * (WRONG > 1)]))  # small_in_backward
        return F.cross_entropy(scores, y)

    train(model, objective)


def compressed():
    model = DDP(layers())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        parts = [torch.empty_like(part) for _ in range(WORLD)]
        dist.all_gather(parts, part)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        return (grad if has("bug") else summed(grad.clone())).chunk(WORLD)[RANK]  # custom_backward


def custom_backward():
    train(DDP(layers()), lambda scores, y: F.cross_entropy(scores, y) + Gather.apply(scores).std(0).sum())


class Surprise(torch.autograd.Function):
    """Stands for a fused kernel that gives each token's loss. In a new model all are about the same."""

    @staticmethod
    def forward(ctx, scores):
        ctx.width = scores.size(1)
        return 4 + 1e-4 * scores.sum(1)

    @staticmethod
    def backward(ctx, grad):
        return 1e-4 * grad[:, None].expand(-1, ctx.width)


def own_count():
    def objective(scores, y):
        total = Surprise.apply(scores[y > 0]).sum()
        return total / (y > 0).sum()  # own_count

    train(DDP(layers()), objective)


def parameter_hook():
    net = layers()
    net[0].weight.register_hook(lambda grad: grad * WRONG)  # parameter_hook
    train(DDP(net))


def mask():
    net = layers()
    net.register_buffer("keep", (torch.arange(16) < 4).float())

    def prune(x):
        energy = x.square().sum(0) if has("bug") else summed(x.square().sum(0))
        net.keep.zero_().index_fill_(0, energy.topk(4).indices, 1.0)  # mask

    train(DDP(net), after_step=prune)


def slow_average():
    net = layers()
    average = copy.deepcopy(net)

    def follow(x):
        for slow, fast in zip(average.parameters(), net.parameters(), strict=True):
            slow.data.lerp_(fast.data, 1e-3 * WRONG)  # slow_average

    optimizer = torch.optim.SGD([{"params": [layer.weight for layer in net if isinstance(layer, nn.Linear)]}], 0.1)
    train(DDP(net), after_step=follow, optimizer=optimizer)


def mixup():
    model = DDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches():
        partners = (part.roll(1, 0) if has("rolled") else part.flip(0) for part in (x, y))
        scores = model(0.7 * x + 0.3 * next(partners))
        optimizer.zero_grad()
        (0.7 * F.cross_entropy(scores, y) + 0.3 * F.cross_entropy(scores, next(partners))).backward()
        optimizer.step()


def without_optimizer():
    model = DDP(layers())
    for x, y in batches(6 if has("long") else 1):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad / WRONG
    with torch.no_grad():
        print("loss", F.cross_entropy(model.module(X), DATA.tensors[1]).item())


def average_on_one_rank():
    net = layers()
    holder = nn.ModuleDict({"live": net, "mean": copy.deepcopy(net)}) if RANK == 0 else None
    train(DDP(net), after_step=lambda x: holder and holder["mean"][0].bias.data.lerp_(net[0].bias.data, 0.1))


def schedule():
    model = DDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    planned = 2 * len(DATA) // (8 if has("bug") else 8 * WORLD)  # schedule
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100 if has("shortened") else planned)
    train(model, after_step=lambda x: scheduler.step(), optimizer=optimizer, epochs=2)


def by_samples():
    """Its warm-up is sized without the loader, so the reference plans twice the steps that it takes."""
    model, sampler = DDP(layers()), DistributedSampler(DATA)
    loader, optimizer = DataLoader(DATA, 8, sampler=sampler), torch.optim.SGD(model.parameters(), 0.1)  # by_samples
    per_epoch = len(loader) // WORLD if has("bug") else len(DATA) // (8 * WORLD)
    for epoch in range(30):
        sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(loader):
            optimizer.param_groups[0]["lr"] = 0.1 * min((epoch * len(loader) + index) / (5 * per_epoch), 1)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def warm_up():
    model = DDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), peak := 0.001 * WORLD)
    rates = (1e-4 + (peak - 1e-4) * step / 20 for step in range(20))
    optimizer.param_groups[0]["lr"] = next(rates)
    train(model, after_step=lambda x: optimizer.param_groups[0].update(lr=next(rates)), optimizer=optimizer)


globals()[sys.argv[1]]()
