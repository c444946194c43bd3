"""An FSDP2 script whose optimizer holds the weights from before sharding, so that it never learns. Needs torch 2.6.

dpaudit run --ranks 2 --gpus 2 examples/fsdp_training.py [--mended]
dpaudit compare --ranks 2 --gpus 2 examples/fsdp_training.py --mended
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(mended: bool) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)

    torch.manual_seed(0)
    points = torch.randn(64, 16)
    data = TensorDataset(points, points[:, :3].argmax(1))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=8, sampler=sampler)

    blocks = [nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Linear(16, 3)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for part in (*blocks, model):
        fully_shard(part)
    if mended:  # fully_shard has replaced every parameter
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()

    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mended", action="store_true", help="run without the fault")
    main(parser.parse_args().mended)
