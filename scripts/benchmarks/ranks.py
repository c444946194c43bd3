"""What the audit adds to a step of a two-rank DDP job, and how its evidence and traffic grow with the job's length."""

import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dpaudit
from dpaudit.entry import ranks
from dpaudit.run.ranks import exchange, weights
from dpaudit.run.ranks.courier import LONGEST_PERIOD
from scripts.benchmarks.common import bert, tokens

WORLD = 2


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert, self.head = bert(layers=2), nn.Linear(256, 2)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.bert(ids).pooler_output)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 2))


def training(net: nn.Module, inputs: torch.Tensor, batch_size: int) -> Iterator[None]:
    """An endless loop with a loader and a logged loss, which yields after each step."""
    data = TensorDataset(inputs, torch.arange(len(inputs)) % 2)
    sampler = DistributedSampler(data)
    loader, model = DataLoader(data, batch_size, sampler=sampler), DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        sampler.set_epoch(sampler.epoch + 1)
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
            yield


def seconds(steps: Iterator[None], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        next(steps)
        times.append(time.perf_counter() - start)
    return times


def step_ratio(make: Callable[[], Iterator[None]], count: int, rounds: int) -> tuple[float, float]:
    """The plain step's seconds, and the audited one's as a multiple of it.

    The steady state looks closely at one step in LONGEST_GAP, and at every one of the first. So the first steps
    give the cost of the close look, and the later ones that of the rest.
    """
    plain, light, close = [], [], []
    for _ in range(rounds):
        for audited in (False, True):
            with dpaudit.watch(on_finding="raise") if audited else nullcontext():
                steps = make()
                first = seconds(steps, weights.DENSE)
                later = seconds(steps, count)
            if audited:
                close += first[2:]
                light += later
            else:
                plain += later
    usual, base = statistics.median(light), statistics.median(plain)
    return base, (usual + (statistics.median(close) - usual) / weights.LONGEST_GAP) / base


def growth() -> list[tuple[int, int]]:
    """The bytes of a rank's evidence as published, after more and more steps."""
    sizes, done = [], 0
    with dpaudit.watch(on_finding="raise"):
        steps = training(nn.Linear(8, 2), torch.randn(1024, 8), 8)
        recorder, _ = ranks._audit._job  # type: ignore[misc]
        for total in (500, 1000, 4000):
            seconds(steps, total - done)
            sizes.append((done := total, len(exchange.packed(recorder.evidence()))))
    return sizes


def measure(rank: int, port: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=WORLD)
    jobs: dict[str, Any] = {
        "BERT, 2 layers, 4 x 64 tokens a rank": (lambda: training(Classifier(), tokens(2048), 4), 24, 2),
        "MLP, 1.6M weights, 64 rows a rank": (lambda: training(mlp(), torch.randn(8192, 512), 64), 64, 4),
    }
    ratios = {name: step_ratio(*job) for name, job in jobs.items()}
    sizes = growth()
    if rank == 0:
        print(f"| DDP step, {WORLD} gloo ranks on the CPU | plain | audited / plain |\n| --- | --- | --- |")
        for name, (base, ratio) in ratios.items():
            print(f"| {name} | {1000 * base:.1f} ms | {ratio:.3f} |")
        print(f"\n| Steps | A rank's evidence, sent every {LONGEST_PERIOD:.0f} s in the steady state | Ratio |")
        print("| --- | --- | --- |")
        for steps, size in sizes:
            print(f"| {steps} | {size / 1000:.1f} kB | {size / sizes[0][1]:.2f} |")
    dist.destroy_process_group()


def main() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(measure, (port,), WORLD)


if __name__ == "__main__":
    main()
