"""Trains under the sharding that is named first, on CPUs; a second word plants a fault."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

kind, fault = sys.argv[1], "".join(sys.argv[2:])
dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 6), torch.randint(3, (32,)))
model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3), nn.Tanh())
mesh = init_device_mesh("cpu", (2, 2 if kind == "2d" else 1), mesh_dim_names=("dp", "tp"))
if kind == "2d":
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
if kind == "fsdp1":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
else:
    fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(data, mesh["dp"].size(), mesh["dp"].get_local_rank())
for x, y in DataLoader(data, 4, sampler=sampler):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    (loss / mesh["dp"].size() if fault == "divides" else loss).backward()
    if fault == "clips":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
dist.destroy_process_group()
