"""Evaluates a model that predicts one class on a balanced set, so that every rank's share has the same accuracy.

After each step the accuracy is pooled in another way, or with ``bug`` not at all. The loss is pooled.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

device = "cpu"
dist.init_process_group("nccl" if "gpus" in sys.argv else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
if "gpus" in sys.argv:
    torch.cuda.set_device(device := f"cuda:{rank}")
torch.manual_seed(0)
x, y = torch.randn(120, 4) / 10, torch.arange(120) // 2 % 3
train, held = TensorDataset(x[:16], y[:16]), TensorDataset(x[24:], y[24:])
net = nn.Linear(4, 3).to(device)
net.bias.data = torch.tensor([0.5, 0.0, 0.0], device=device)
model = nn.parallel.DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def mean_over_ranks(value):
    dist.all_reduce(value := value.clone())
    return value / world


def prefetched(loader):
    waiting = []
    for batch in loader:
        yield from waiting
        waiting = [batch]
    yield from waiting


def evaluate(reduce_accuracy=lambda value: value, is_sharded=True):
    loss = accuracy = count = 0
    sampler = DistributedSampler(held, shuffle=False) if is_sharded else None
    for inputs, labels in prefetched(DataLoader(held, 18, sampler=sampler)):
        with torch.no_grad():
            scores = model(inputs.to(device))
        correct = (scores.argmax(1) == (labels := labels.to(device))).float().mean()
        loss += mean_over_ranks(F.cross_entropy(scores, labels)).item() * len(labels)
        accuracy += reduce_accuracy(correct).item() * len(labels)  # accuracy
        count += len(labels)
    print(f"loss {loss / count:.4f}")
    return accuracy / count


def not_at_all():
    return evaluate()


def through_numpy():
    with torch.no_grad():
        pairs = [(net(a), b) for a, b in DataLoader(held, 12, sampler=DistributedSampler(held, shuffle=False))]
    scores, labels = map(torch.cat, zip(*pairs, strict=True))
    return (scores.numpy().argmax(1) == labels.numpy()).mean()


def in_each_batch():
    return evaluate(mean_over_ranks)


def on_the_whole_set():
    return evaluate(is_sharded=False)


def beside_the_share():
    print(f"rank {rank}: {(share := evaluate()):.3f}")
    dist.all_reduce(totals := torch.tensor([share * 96 / world, 7.0, 96 / world], device=device))
    correct, _, count = totals.tolist()
    return correct / count


def as_an_error_rate():
    return 1 - mean_over_ranks(torch.tensor(1 - evaluate(), device=device)).item()


def as_objects():
    dist.all_gather_object(shares := [None] * world, evaluate())
    return sum(shares) / world


def through_files():
    name = f"share{time.monotonic_ns()}"
    Path(name).write_text(json.dumps(evaluate()))
    Path(name).rename(f"{rank}.share")
    while len(files := list(Path().glob("*.share"))) < world:
        time.sleep(0.01)
    return sum(json.loads(file.read_text()) for file in files) / world


def through_a_log_and_a_barrier():
    share = evaluate()
    with open("shares", "a") as file:
        file.write(f"{share.hex()}\n")
    dist.barrier()
    return sum(map(float.fromhex, Path("shares").read_text().split())) / world


def through_a_store():
    store = dist.distributed_c10d._get_default_store()
    store.set(f"share {rank}", evaluate().hex())
    return sum(float.fromhex(store.get(f"share {other}").decode()) for other in range(world)) / world


WAYS = in_each_batch, on_the_whole_set, beside_the_share, as_an_error_rate, as_objects, through_files, through_a_store
for way in [through_numpy, not_at_all] if "bug" in sys.argv else [*WAYS, through_a_log_and_a_barrier]:
    for inputs, labels in DataLoader(train, 8, sampler=DistributedSampler(train, shuffle=False)):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
    result = way()
    if rank == 0:
        print(f"{way.__name__} {result:.3f}")
if "bug" in sys.argv:
    dist.barrier()
dist.destroy_process_group()
