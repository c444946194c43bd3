"""Trains without DDP, by an optimizer that reduces the gradients inside its step."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
world = dist.get_world_size()
LOSS_DIVISOR, STEP_DIVISOR = (world if word in sys.argv else 1 for word in ("divides loss", "divides in step"))


class Reducing(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            dist.all_reduce(weight.grad.div_(STEP_DIVISOR))
            weight -= 0.1 * weight.grad


torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 4), torch.randn(48, 3))
model = nn.Linear(4, 3)
optimizer = Reducing(model.parameters(), {})
for inputs, targets in DataLoader(data, 4, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    (F.mse_loss(model(inputs), targets) / LOSS_DIVISOR).backward()
    optimizer.step()  # step
dist.destroy_process_group()
