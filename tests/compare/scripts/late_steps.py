"""Faults that show only after the first three steps. The argument names the function to run."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(56, 6) + torch.randn(56, 1)
loader = DataLoader(data, 4, sampler=DistributedSampler(data))


def skipped_generator():
    generator, critic = DDP(nn.Linear(6, 6)), DDP(nn.Linear(6, 1))
    for_generator, for_critic = (torch.optim.SGD(model.parameters(), 0.01) for model in (generator, critic))
    scaler = torch.amp.GradScaler("cpu")
    for number, x in enumerate(loader):
        for_critic.zero_grad()
        scaler.scale(F.softplus(critic(x)).mean()).backward()
        scaler.step(for_critic)
        fake = generator(x)
        if "bug" in sys.argv:
            fake = fake - fake.mean(0)  # statistic
        for_generator.zero_grad()
        scaler.scale(F.softplus(-critic(fake)).mean() * (1e38 if number < 4 else 1)).backward()
        scaler.step(for_generator)
        scaler.update()


def parameter_beside_ddp():
    model, shift = DDP(nn.Linear(6, 6)), nn.Linear(6, 1)
    optimizer = torch.optim.SGD([*model.parameters(), *shift.parameters()], 0.01)
    for number, x in enumerate(loader):
        optimizer.zero_grad()
        shift(model(x)).square().mean().backward()
        for parameter in shift.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size() if number < 4 else 1
        optimizer.step()


globals()[sys.argv[1]]()
