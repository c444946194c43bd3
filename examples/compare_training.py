"""A DDP script that trains and converges, but not as it would on one GPU. No rule of thumb finds why.

dpaudit compare --quick --ranks 2 --gpus 2 examples/compare_training.py [--mended]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

GLOBAL_BATCH = 32


def main(mended: bool) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    ranks = dist.get_world_size()

    torch.manual_seed(0)
    points = torch.randn(256, 8)
    data = TensorDataset(points, points[:, :4].argmax(1))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=GLOBAL_BATCH // ranks, sampler=sampler)

    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    model = DistributedDataParallel(net.to(device), device_ids=[device.index])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            total = F.cross_entropy(model(inputs), labels.to(device), reduction="sum")
            loss = total / GLOBAL_BATCH
            if mended:  # DDP divides by the number of ranks once more
                loss = loss * ranks
            loss.backward()
            optimizer.step()

    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mended", action="store_true", help="run without the fault")
    main(parser.parse_args().mended)
