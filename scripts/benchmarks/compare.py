"""The cost of `dpaudit compare` against `dpaudit run`: time, and memory and disk in copies of the weights.

Memory is the sum over the job's processes of their proportional set sizes, so this needs Linux.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

LAYERS = 8
CASES = [(1024, 20), (128, 100), (128, 1000)]  # the layers' width, and the steps

SCRIPT = f"""
import sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0)
width, steps = map(int, sys.argv[1:])
data = torch.randn(64 * 20, width)
layers = (part for _ in range({LAYERS}) for part in (nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
torch.manual_seed(dist.get_rank())
loader = DataLoader(data, 64 // dist.get_world_size(), sampler=DistributedSampler(data))
for epoch in range(steps // 20):
    loader.sampler.set_epoch(epoch)
    for x in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int
    disk: int


def _size(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def _memory(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for child in process.children(recursive=True):
            total += child.memory_full_info().pss
    return total


def measure(command: str, ranks: int, width: int, steps: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        words = [sys.executable, "-m", "dpaudit", command, f"--ranks={ranks}", str(script), str(width), str(steps)]
        before, began, memory, disk = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0, 0
        with psutil.Popen(words, env={**os.environ, "TMPDIR": folder}, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                memory, disk = max(memory, _memory(job)), max(disk, _size(folder))
                time.sleep(0.25)
        if job.returncode:
            raise RuntimeError(f"dpaudit {command} ended with status {job.returncode}")
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        return Cost(time.perf_counter() - began, cpu, memory, disk)


def main() -> None:
    print("weights MB  steps  time/run  CPU time/run  MB of memory beyond two runs  MB of disk")
    alone = {width: measure("run", 1, width, 20) for width in dict(CASES)}
    for width, steps in CASES:
        run, compare = measure("run", 2, width, steps), measure("compare", 2, width, steps)
        weights, memory = 4 * LAYERS * width * (width + 1), compare.memory - run.memory - alone[width].memory
        times = f"{compare.seconds / run.seconds:8.2f}  {compare.cpu_seconds / run.cpu_seconds:12.2f}"
        print(
            f"{weights / 1e6:10.1f}  {steps:5}  {times}  {memory / 1e6:28.0f}  {compare.disk / 1e6:10.1f}", flush=True
        )


if __name__ == "__main__":
    main()
