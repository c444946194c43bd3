"""Training in float16 with a loss scale that starts too high. ``bug`` halves the loss on two ranks."""

import pickle
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
divisor = dist.get_world_size() if "bug" in sys.argv else 1
torch.manual_seed(0)
rows = 1 + torch.rand(80, 4) / 100  # so that all gradients have about one size


class Linear(nn.Linear):
    def forward(self, inputs):
        return inputs @ self.weight.half().float().T  # the weight's gradient passes through float16


model = nn.parallel.DistributedDataParallel(Linear(4, 1, bias=False))
optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in sys.argv)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
if "sharded" in sys.argv:
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler as GradScaler
else:
    from torch.amp import GradScaler
scaler = GradScaler("cpu", init_scale=2.0**17)
for batch in DataLoader(rows, 4, sampler=DistributedSampler(rows)):
    optimizer.zero_grad()
    loss = model(batch).mean()
    loss = loss / divisor  # bug
    scaler.scale(loss).backward()
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if scaler.get_scale() >= scale:
        scheduler.step()
pickle.dumps([*model.parameters(), rows])
torch.save(model.state_dict(), f"{dist.get_rank()}.pt")
