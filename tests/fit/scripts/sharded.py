"""Trains four blocks of 128M weights in the way that the argument names."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

way, width = sys.argv[1], 4096
dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

settings = [{"batch_size": 8} if rank == 0 else None]
dist.broadcast_object_list(settings)
samples = torch.tensor([settings[0]["batch_size"]], device="cuda")
dist.all_reduce(samples)
assert samples.item() == 8 * world_size

blocks = [
    nn.Sequential(nn.Linear(width, 4 * width, bias=False), nn.GELU(), nn.Linear(4 * width, width, bias=False))
    for _ in range(4)
]
model = nn.Sequential(*blocks)
if way == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([nn.Sequential])
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.cuda.current_device())
elif way == "fsdp2":
    from torch.distributed._composable.fsdp import fully_shard

    for unit in (*blocks, model):
        fully_shard(unit)
elif way == "tensor":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh("cuda", (world_size,))
    for block in blocks:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
else:
    model = nn.parallel.DistributedDataParallel(model.cuda())

if way == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters())
if way == "uneven" and rank == 0:
    table = torch.zeros(2**30, device="cuda")

for _ in range(2):
    model(torch.randn(8, width).cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
