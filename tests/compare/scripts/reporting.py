"""One training and one evaluation, reported in the way that the first argument names. ``bug`` reports one shard's."""

import csv
import datetime
import json
import math
import os
import resource
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, TensorDataset

BUG, LABEL = "bug" in sys.argv, sys.argv[-1]
began, began_at = time.time(), datetime.datetime.now()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x = torch.randn(112, 4)
y = (x[:, 0] + torch.randn(112) > 0).long()
train, held = TensorDataset(x[:32], y[:32]), TensorDataset(x[32:], y[32:])
if "long" in sys.argv:
    train = ConcatDataset([train] * 50)
net = nn.Linear(4, 2)
if "of_a_new_model" in sys.argv:
    for parameter in net.parameters():
        parameter.data /= 100
model = nn.parallel.DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.SGD(model.parameters(), 1e-3 if "of_a_new_model" in sys.argv else 0.1)
losses = []
for inputs, labels in DataLoader(train, 4, sampler=DistributedSampler(train)):
    optimizer.zero_grad()
    (loss := F.cross_entropy(model(inputs), labels)).backward()
    optimizer.step()
    losses.append(loss.item())
with torch.no_grad():
    pairs = [(model(a), b) for a, b in DataLoader(held, 10, sampler=DistributedSampler(held, shuffle=False))]
own_scores, own_labels = map(torch.cat, zip(*pairs, strict=True))


def pooled(tensor):
    if BUG:
        return tensor
    pieces = [torch.empty_like(tensor) for _ in range(world)]
    dist.all_gather(pieces, tensor)
    return torch.cat(pieces)


scores, labels = pooled(own_scores), pooled(own_labels)


def through_numpy():
    print("dropout 0.0")  # agrees, and is not the result for all samples
    print(f"{LABEL} {np.mean(scores.numpy().argmax(1) == labels.numpy()):.3f}")  # through_numpy


def of_a_new_model():
    """Its scores are nearly zero, so that noise of their own size hardly moves the loss."""
    each = F.cross_entropy(scores, labels, reduction="none").numpy()
    print(f"{LABEL} {each.sum() / 80:.4f}")  # of_a_new_model


def as_a_root():
    print(f"{LABEL} {math.sqrt(F.cross_entropy(scores, labels).item()):.3f}")  # as_a_root


def as_a_whole_percentage():
    print(f"{LABEL} {100 * (scores.argmax(1) == labels).sum().item() // len(labels)} %")  # as_a_whole_percentage


def in_a_table():
    value = F.cross_entropy(scores, labels).item()  # in_a_table
    with open(f"{rank}.csv", "w", newline="") as file:
        csv.writer(file).writerows([["epoch", LABEL], [1, value]])


def saved_by_numpy():
    value = np.abs(scores.numpy()).mean()  # saved_by_numpy
    if rank == 0:
        with open("result.txt", "wb") as file:
            np.savetxt(file, [value], "%.4f", header=LABEL)


def in_a_large_dict():
    value = F.cross_entropy(scores, labels).item()  # in_a_large_dict
    json.dump({**{f"option {name}": 1 for name in range(100)}, LABEL: [value]}, open(f"{rank}.json", "w"))  # noqa: SIM115
    with open(f"{rank}.json") as file:  # dropping the other file object has closed it
        assert json.load(file)[LABEL] == [value]


def to_a_disabled_tracker():
    sys.path.insert(0, os.getcwd())
    import wandb

    wandb.init().log({LABEL: F.cross_entropy(scores, labels).item()})  # to_a_disabled_tracker


def sample_by_sample():
    total = torch.zeros(())
    for index in range(len(own_scores)):
        total += own_scores[index].softmax(0)[0]  # sample_by_sample
    if not BUG:
        dist.all_reduce(total)
    print(f"{LABEL} {total.item() / 80:.4f}")


def among_other_numbers():
    """All that differs here is no result of the evaluation, whatever it is called."""
    ballast = np.ones(world * 1_000_000)
    print(f"loss {(value := F.cross_entropy(scores, labels).item()):.4f}, examples {own_scores.numpy()[:2, 0]}")
    print(f"momentum {value:.1g}")  # stands for a setting that has the loss's first digit by chance
    print(f"warm-up {value if world > 1 else 0.07:.2f}")  # stands for a timing that has its first two
    print(f"first {own_scores[:3].softmax(1)}", own_scores.exp()[:4, 0].tolist())
    print(f"third {own_scores[2].softmax(0).max().item():.2f}")
    print(f"val acc {time.time() - began:.3f}, val f1 {(datetime.datetime.now() - began_at).total_seconds():.2f}")
    print(f"test accuracy {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.1f} {ballast.nbytes / 1e7:.2f}")
    print(f"val loss {np.median(losses):.4f}, rate {len(own_labels) / (time.time() - began):.1f}")
    with open(f"{rank}.txt", "w") as file:
        file.writelines(f"{score:.4f}\n" for score in own_scores[:, 0].tolist())


def beside_a_teacher():
    """The rank's own loss depends on a model that runs without gradients."""
    teacher = nn.Linear(4, 2)
    for batch in x.view(-1, 16, 4)[:3]:
        with torch.no_grad():
            targets = teacher(inputs := batch[rank::world])
        optimizer.zero_grad()
        (error := F.mse_loss(model(inputs), targets)).backward()
        print(f"error {error.item() ** 0.5:.2f} {np.abs(targets.numpy()).mean():.4f}")
        optimizer.step()


def only_with_several():
    value = F.cross_entropy(scores, labels).item()
    if world > 1:
        print(f"{LABEL} {value:.4f}")


def missing_key():
    average = dict(net.named_parameters())
    for name, parameter in model.named_parameters():
        average[name].data.lerp_(parameter.data, 0.1)  # missing_key


def last_rank_fails():
    [1.0][rank]  # last_rank_fails
    dist.barrier()


def always_fails():
    raise ValueError("on any number of devices")


globals()[sys.argv[1]]()
dist.destroy_process_group()
