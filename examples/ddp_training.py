"""A DDP script, written for NCCL and one GPU a rank, with two faults that PyTorch does not report.

On a laptop:  dpaudit run --ranks 2 --gpus 2 examples/ddp_training.py [--mended]
On two GPUs:  torchrun --nproc-per-node 2 -m dpaudit run examples/ddp_training.py [--mended]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(mended: bool) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)

    torch.manual_seed(0)
    points = torch.randn(256, 8)
    data = TensorDataset(points, points[:, :4].argmax(1))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler)

    net: nn.Module = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    if mended:  # otherwise each rank normalises its own 16 samples
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    model = DistributedDataParallel(net.to(device), device_ids=[device.index])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    for epoch in range(3):
        if mended:  # otherwise every epoch has the first one's order
            sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels.to(device))
            loss.backward()
            optimizer.step()
        shown = loss.detach()
        dist.all_reduce(shown, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {shown.item():.3f}")

    dist.barrier(device_ids=[device.index])
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mended", action="store_true", help="run without the faults")
    main(parser.parse_args().mended)
