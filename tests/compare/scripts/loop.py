"""A correct training loop with the features that its arguments name, and the faults that they name with ``bug:``."""

import copy
import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, default_collate

has = set(sys.argv[1:]).__contains__
distributed = "RANK" in os.environ
if distributed:
    dist.init_process_group("gloo")
rank, world = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
device = "cuda" if torch.cuda.is_available() else "cpu"
size = 4 if has("per-rank-batch") or has("shared-accumulation") else 12 // world
accumulation = 6 // world if has("shared-accumulation") else 2 if has("accumulation") else 1


def summed(value):
    if distributed:
        dist.all_reduce(value)
    return value


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 8)
        self.norm = nn.BatchNorm1d(8) if has("batch-norm") else nn.LayerNorm(8)
        self.mix = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3 * has("dropout")) if has("attention") else None
        self.drop = nn.Dropout(0.3 * has("dropout"))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.stem(x)).tanh()
        if self.mix:
            x = self.mix(x.view(-1, 2, 4).transpose(0, 1)).transpose(0, 1).flatten(1)
        x = checkpoint(self.drop, x, use_reentrant=False) if has("checkpoint") else self.drop(x)
        if has("fused") and self.training:  # what dropout calls on a GPU
            x = torch.native_dropout(x, 0.3, True)[0]
        return self.head(x)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * random.uniform(0.5, 1.5) + 0.1 * torch.randn(6), y


def numbering(samples):
    """The labels come in a table of (place in the batch, label), as a detector's boxes do."""
    x, y = default_collate(samples)
    return x, torch.stack([torch.arange(len(y)), y], 1)


def masking(samples):
    x, y = default_collate(samples)
    return x * (torch.rand_like(x) > 0.2), y


def wrapped(module):
    module.to(device)
    if distributed:
        return module if has("by-hand") else nn.parallel.DistributedDataParallel(module)
    return nn.DataParallel(module) if torch.cuda.device_count() > 1 else module


torch.manual_seed(0)
inputs = torch.randn(107, 6)
labels = (inputs @ torch.randn(6, 3)).argmax(1)
samples = 54 if has("short-batch") else 48
train, held = TensorDataset(inputs[:samples], labels[:samples]), TensorDataset(inputs[72:], labels[72:])
train = Augmented(*train.tensors) if has("augmentation") else train
sampler = DistributedSampler(train, world, rank)
collate = numbering if has("numbering-collate") else masking if has("masking-collate") else None
workers = {"num_workers": 1, "multiprocessing_context": "fork"} if has("workers") else {}  # there is no main guard
loader = DataLoader(train, size, sampler=sampler, collate_fn=collate, **workers)
mine = torch.arange(len(held)).chunk(world)[rank].tolist() if has("held-in-blocks") else range(rank, len(held), world)
held_loader = DataLoader(Subset(held, mine), 5) if has("held-subset") else DataLoader(held, 5, sampler=mine)
net, critic = Net(), nn.Linear(3, 1)
model, average = wrapped(net), copy.deepcopy(net)
rate = 0.05 * world ** has("scaled-rate")
trained = list(model.named_parameters())[2 * (has("bug:frozen") and model is not net and world > 1) :]
optimizer = (torch.optim.AdamW if has("adam") else torch.optim.SGD)([value for _, value in trained], rate)
if has("two-models"):
    critic = wrapped(critic)
    critic_optimizer = torch.optim.SGD(critic.parameters(), 0.05, momentum=0.9)
# With shared accumulation, the number of batches depends on the world size, and the number of steps does not.
planned = (4 if has("hand-drawn") else 2) if has("shared-accumulation") else len(loader)
total = 2 * planned * world ** has("bug:schedule")
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total)  # bug:schedule
scaler = torch.amp.GradScaler(device, init_scale=2.0**20, growth_interval=2, enabled=has("scaler"))
precision = torch.float16 if has("scaler") else torch.bfloat16 if has("bfloat16") else None
torch.manual_seed(1 + rank)
np.random.seed(1 + rank)
random.seed(1 + rank)
swa = torch.optim.swa_utils.AveragedModel(net) if has("swa") else None


def batches():
    if has("hand-cut"):
        yield from ((inputs[cut][rank::world], labels[cut][rank::world]) for cut in torch.arange(48).split(12))
    elif not has("hand-drawn"):
        yield from loader
    for _ in range(4 * accumulation * has("hand-drawn")):
        chosen = np.random.randint(samples // world, size=size) * world + rank
        yield inputs[chosen], labels[chosen]


def objective(x, y):
    if y.ndim == 2:
        x, y = x[y[:, 0]], y[:, 1]
    if has("noise"):
        x = x + torch.rand(len(x), 1, device=device) * torch.randn_like(x)
    if has("two-views"):
        x, y = torch.cat([x, x / 2]), y.repeat(2)
    if has("bug:statistic"):
        x = x - x.mean(0)  # bug:statistic
    if has("mixup"):
        share, partners = np.random.beta(2, 2), torch.randperm(len(x))
        scores = model(share * x + (1 - share) * x[partners])
        return scores, share * F.cross_entropy(scores, y) + (1 - share) * F.cross_entropy(scores, y[partners])
    scores = model(x)
    return scores, F.cross_entropy(scores, y)


def update():
    scaler.unscale_(optimizer)
    if distributed and has("by-hand"):
        for parameter in net.parameters():
            summed(parameter.grad).div_(world)
    if has("bug:head"):
        net.head.weight.grad.mul_(world), net.head.bias.grad.mul_(world)  # bug:head
    if has("clipping"):
        nn.utils.clip_grad_norm_(net.parameters(), 5.0 if has("bug:scale") else 0.5)
    scaler.step(optimizer)
    scaler.update()
    net.zero_grad()
    if has("scheduler") or has("bug:schedule"):
        scheduler.step()
    for own, other in zip(average.parameters(), net.parameters(), strict=True):
        own.data.lerp_(other.data, 0.1 * world ** has("bug:average"))  # bug:average


for epoch in range(2):
    began, losses = time.time(), []
    sampler.set_epoch(epoch)
    model.train()
    for number, (x, y) in enumerate(batches(), 1):
        with torch.autocast(device, precision, enabled=precision is not None):
            scores, loss = objective(x.to(device), y.to(device))
        if has("bug:scale"):
            loss = loss * (world + 2) / 3  # bug:scale
        scaler.scale(loss / accumulation).backward()
        losses.append(loss.item())
        if number % accumulation == 0:
            update()
            if has("two-models") and accumulation == 1:
                critic(scores.detach().float()).square().mean().backward()
                for parameter in critic.parameters() if has("by-hand") else ():
                    summed(parameter.grad).div_(world)
                critic_optimizer.step()
                critic_optimizer.zero_grad()
    net.zero_grad()
    for buffer in net.buffers() if distributed else ():
        dist.broadcast(buffer, 0)
    if swa:
        swa.update_parameters(net)
    if has("snapshots"):
        snapshot = copy.deepcopy(net)
        snapshot.cycle = [snapshot]  # so that only the garbage collector frees the one before
    model.eval()
    tally = torch.zeros(2, device=device)
    with torch.no_grad():
        scores = torch.cat([net(x.to(device)) for x, _ in held_loader])  # in the order of the dataset
        tally[0] += F.cross_entropy(scores, held[list(mine)][1].to(device), reduction="sum")
        tally[1] += len(scores)
    error, count = (tally if has("bug:figure") else summed(tally)).tolist()  # bug:figure
    if rank == 0:
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}, error {error / count:.4f}, {time.time() - began:.4f} s")
