"""Trains for 300 epochs on made-up samples, evaluates and saves after each. --faulty leaves out set_epoch."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--samples", type=int, default=1003)
parser.add_argument("--faulty", action="store_true")
args = parser.parse_args()


class Samples(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.randn(6, generator=torch.Generator().manual_seed(index)), index % 3


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
data, held_out = Samples(args.samples), Samples(args.samples // 10)
if is_distributed := "RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model, sampler = nn.parallel.DistributedDataParallel(net.cuda()), DistributedSampler(data)
else:
    model, sampler = nn.DataParallel(net.cuda()), None
loader = DataLoader(data, 16, shuffle=sampler is None, sampler=sampler)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300 * len(loader))

for epoch in range(300):
    if is_distributed and not args.faulty:
        sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
        schedule.step()
    if not is_distributed or dist.get_rank() == 0:
        model.eval()
        with torch.no_grad():
            hits = torch.cat([net(x.cuda()).argmax(1) == y.cuda() for x, y in DataLoader(held_out, 16)])
        torch.save(net.state_dict(), "model.pt")
        print(f"epoch {epoch} accuracy {hits.float().mean():.3f}", next(iter(torch.load("model.pt"))))
