"""What the audit adds to a step of a DDP or FSDP job, and how its evidence and traffic grow with the job's length."""

import argparse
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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dpaudit
from dpaudit.distributed import exchange
from dpaudit.distributed import job as job_audit
from dpaudit.observe.collectives import observing_collectives
from scripts.benchmarks.common import bert, tokens

WARM_UP = 65  # the audit looks into the first 64 batches
STEPS = 128  # so that those it looks at closely come at least as often as in a long job
REPEATS = 5  # pairs of jobs, as two equal processes can differ in speed by more than the audit costs


class Classifier(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.bert, self.head = bert(layers), nn.Linear(256, 2)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.bert(ids).pooler_output)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 2))


def sharded(net: Any) -> Any:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*net.bert.encoder.layer, net):
        fully_shard(part, mesh=mesh)
    return net


def training(
    net: nn.Module, inputs: torch.Tensor, batch_size: int, wrap: Any = DistributedDataParallel
) -> Iterator[None]:
    """An endless loop with a loader and a logged loss, which yields after each step."""
    data = TensorDataset(inputs, torch.arange(len(inputs)) % 2)
    sampler = DistributedSampler(data)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    loader, model = DataLoader(data, batch_size, sampler=sampler), wrap(net.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        sampler.set_epoch(sampler.epoch + 1)
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
            loss.item()
            yield


# For each backend, the number of ranks and the jobs.
JOBS: dict[str, tuple[int, dict[str, Callable[[], Iterator[None]]]]] = {
    "gloo": (
        2,
        {
            "2 gloo ranks, CPU: BERT, 1 layer, 2 x 64 tokens": lambda: training(Classifier(1), tokens(1024), 2),
            "2 gloo ranks, CPU: MLP, 1.6M weights, 64 rows": lambda: training(mlp(), torch.randn(32768, 512), 64),
            "2 gloo ranks, CPU, FSDP2: BERT, 2 layers, 2 x 64 tokens": lambda: training(
                Classifier(2), tokens(1024), 2, sharded
            ),
        },
    ),
    "nccl": (
        1,
        {
            "1 NCCL rank, GPU: BERT, 4 layers, 32 x 64 tokens": lambda: training(Classifier(4), tokens(8192), 32),
            "1 NCCL rank, GPU: BERT, 12 layers, 32 x 64 tokens": lambda: training(Classifier(12), tokens(8192), 32),
        },
    ),
}


def timed(steps: Iterator[None], audited: bool, turns: Any) -> tuple[float, float]:
    """The median seconds of a step, and the mean processor time of all threads. The two jobs take turns."""
    for _ in range(WARM_UP):
        next(steps)
    times, began = [], time.process_time()
    for turn in range(2 * STEPS):
        turns.wait()
        if turn % 2 == audited:
            start = time.perf_counter()
            next(steps)
            times.append(time.perf_counter() - start)
    return statistics.median(times), (time.process_time() - began) / STEPS


def growth() -> dict[int, int]:
    """The bytes that a rank publishes, after more and more steps."""
    steps, sizes = training(nn.Linear(8, 2), torch.randn(128, 8), 8), {}
    recorder, _ = job_audit._audit._job  # type: ignore[misc]
    for step in range(1, 1001):
        next(steps)
        if step in (100, 300, 1000):
            sizes[step] = len(exchange.packed(recorder.evidence()))
    return sizes


def work(process: int, backend: str, args: argparse.Namespace, ports: list[int], turns: Any, results: Any) -> None:
    world, jobs = JOBS[backend]
    audited, rank = divmod(process, world)
    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, f"tcp://127.0.0.1:{ports[audited]}", rank=rank, world_size=world)
    measured: dict[str, Any] = {}
    for name, job in jobs.items():
        if args.job in name:
            observer = observing_collectives(lambda call: None) if args.floor else dpaudit.watch(on_finding="raise")
            with observer if audited else nullcontext():
                measured[name] = timed(job(), bool(audited), turns)
    if audited and world > 1 and not args.job:
        with dpaudit.watch(on_finding="raise"):
            measured["sizes"] = growth()
    if rank == 0:  # the reporter, which has the most to do
        results.put((audited, measured))
    dist.destroy_process_group()


def compare(backend: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    """The figures of a plain job and of an audited one."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [one.getsockname()[1], other.getsockname()[1]]
    context, processes = torch.multiprocessing.get_context("spawn"), 2 * JOBS[backend][0]
    results = context.SimpleQueue()
    torch.multiprocessing.spawn(work, (backend, args, ports, context.Barrier(processes), results), processes)
    return [measured for _, measured in sorted([results.get(), results.get()])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", default="", help="time only the jobs with this in their names, such as MLP")
    parser.add_argument("--floor", action="store_true", help="only pass collectives through Python, and record nothing")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    args = parser.parse_args()
    backends = [backend for backend in JOBS if backend == "gloo" or torch.cuda.is_available()]
    runs = [[compare(backend, args) for _ in range(args.repeats)] for backend in backends]
    print("| Step, with each rank's batch | Plain | Audited | Least and most | Audited, processor time |")
    print("|" + " --- |" * 5)
    for pairs in runs:
        for name, (seconds, _) in pairs[0][0].items():
            wall, processor = ([audited[name][at] / plain[name][at] for plain, audited in pairs] for at in (0, 1))
            print(
                f"| {name} | {1000 * seconds:.1f} ms | {statistics.median(wall):.3f}x "
                f"| {min(wall):.2f} to {max(wall):.2f} | {statistics.median(processor):.3f}x |"
            )
    if args.job:
        return
    print("\n| Steps | A rank's evidence, as sent | Growth |\n| --- | --- | --- |")
    sizes = runs[0][0][1]["sizes"]
    for steps, size in sizes.items():
        print(f"| {steps} | {size / 1000:.1f} kB | {size / sizes[100]:.2f}x |")


if __name__ == "__main__":
    main()
