"""Trains and evaluates with loaders that keep one endless iterator, and take their length from their sampler.

``long`` makes the training one for ``--quick``, and ``bug`` doubles the loss on two ranks.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()
EPOCHS, SAMPLES = (50, 400) if "long" in sys.argv else (2, 24)


class Again:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class Lasting(DataLoader):
    def __init__(self, data, sampler):
        super().__init__(data, batch_sampler=Again(BatchSampler(sampler, 4, False)))
        self.endless = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.batches)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.endless)


torch.manual_seed(0)
rows = torch.randn(SAMPLES, 6)
data, held_out = TensorDataset(rows, rows[:, :2].sin()), TensorDataset(rows + 1, rows[:, :2].cos())
sampler = DistributedSampler(data)
batches, held_out_batches = Lasting(data, sampler), Lasting(held_out, DistributedSampler(held_out, shuffle=False))
model = DDP(nn.Linear(6, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for x, y in batches:
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) * WORLD ** ("bug" in sys.argv)).backward()  # bug
        optimizer.step()
    totals = torch.zeros(2)
    with torch.no_grad():
        for x, y in held_out_batches:
            totals += torch.stack([F.mse_loss(model(x), y, reduction="sum"), torch.tensor(len(x))])
    dist.all_reduce(totals)
    if RANK == 0:
        print(f"error {totals[0] / totals[1]:.5f}")
