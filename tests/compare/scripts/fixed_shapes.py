"""Scripts that one device cannot run with the global batch. The first argument names one; further words are faults."""

import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

has = set(sys.argv[2:]).__contains__
torch.manual_seed(0)
X = torch.randn(48, 6) + torch.randn(48, 1)
Y = (X @ torch.randn(6, 3)).argmax(1)


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 3))


def batches(start=0, end=24):
    data = TensorDataset(X[start:end], Y[start:end])
    return DataLoader(data, 4, sampler=DistributedSampler(data))


def train(model, source, world):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in source:
        scores = model(x.view(4, 6)).view(4, 3)
        if has("statistic"):
            scores = scores - scores.mean(0)  # statistic
        if has("position"):
            scores = scores * torch.arange(1.0, 5.0)[:, None]
        loss = F.cross_entropy(scores, y)
        if has("factor"):
            loss = loss / world  # factor
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def from_a_loader():
    dist.init_process_group("gloo")
    model = DDP(nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Linear(8, 3)))
    torch.manual_seed(dist.get_rank())
    train(model, batches(), dist.get_world_size())
    with torch.no_grad():
        total = sum(F.cross_entropy(model.eval()(x.view(4, 6)), y, reduction="sum") for x, y in batches(24, 48))
    if not has("metric"):
        dist.all_reduce(total)
    print(f"val loss {total.item() / 24:.4f}")


def by_hand():
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    rows = torch.arange(24).view(-1, world, 4)[:3, rank]
    train(DDP(network()), ((X[chosen], Y[chosen]) for chosen in rows), world)


def refuses_one_rank():
    dist.init_process_group("gloo")
    assert dist.get_world_size() > 1, "this needs several GPUs"
    torch.manual_seed(dist.get_rank())
    train(model := DDP(network()), batches(), dist.get_world_size())
    if has("evaluation"):
        with torch.no_grad():
            print(f"val loss {F.cross_entropy(model.eval()(X[24:]), Y[24:]):.4f}")


def accumulates_on_several_ranks():
    dist.init_process_group("gloo")
    world = dist.get_world_size()
    assert world > 1
    model = DDP(nn.Linear(6, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number, (x, y) in enumerate(batches(0, 48), 1):
        loss = F.cross_entropy(model(x), y) / 2
        (loss / world if has("factor") else loss).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


def _rank(rank, many, results):
    dist.init_process_group("gloo", f"file://{tempfile.gettempdir()}/store", rank=rank, world_size=many)
    model = nn.Linear(6, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if has("sum") else dist.get_world_size()  # sum
        optimizer.step()
    results.put(rank)


def started_one_by_one():
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    processes = [context.Process(target=_rank, args=(rank, 2, results)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        results.get(), process.join()


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    assert dist.get_world_size() == 2
    part = (nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 3))[rank]
    optimizer = torch.optim.SGD(part.parameters(), 0.1)

    def objective(scores, y):
        return F.cross_entropy(scores - scores.mean(0) if has("statistic") else scores, y)

    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, objective)
    for x, y in zip(X[:24].split(8), Y[:24].split(8), strict=True):
        optimizer.zero_grad()
        schedule.step(x) if rank == 0 else schedule.step(target=y)
        optimizer.step()


def killed():
    model = nn.DataParallel(nn.Linear(6, 3).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    print("loading the data", file=sys.stderr)
    for x, y in zip(X[:24].split(8), Y[:24].split(8), strict=True):
        if torch.cuda.device_count() == 1:
            os.kill(os.getpid(), 9)
        optimizer.zero_grad()
        F.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()


globals()[sys.argv[1]]()
