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

WIDTH, LAYERS = 512, 8
WEIGHTS = 4 * LAYERS * WIDTH * (WIDTH + 1)  # bytes

SCRIPT = f"""
import sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(64 * 50, {WIDTH})
layers = (part for _ in range({LAYERS}) for part in (nn.Linear({WIDTH}, {WIDTH}), nn.Tanh(), nn.Dropout(0.1)))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
torch.manual_seed(dist.get_rank())
loader = DataLoader(data, 64 // dist.get_world_size(), sampler=DistributedSampler(data))
for epoch in range(int(sys.argv[1]) // 50):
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


def measure(command: str, ranks: int, steps: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        words = [sys.executable, "-m", "dpaudit", command, f"--ranks={ranks}", str(script), str(steps)]
        before, began, memory, disk = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0, 0
        with psutil.Popen(words, env={**os.environ, "TMPDIR": folder}, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                memory, disk = max(memory, _memory(job)), max(disk, _size(folder))
                time.sleep(0.25)
        if job.returncode:
            raise RuntimeError(f"dpaudit {command} ended with status {job.returncode}")
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        return Cost(time.perf_counter() - began, cpu, memory, disk)


def main(*lengths: str) -> None:
    alone = measure("run", 1, 50)
    print("steps  time/run  CPU time/run  memory beyond two runs  disk   (the last two in copies of the weights)")
    for steps in map(int, lengths or ("100", "1000")):
        run, compare = measure("run", 2, steps), measure("compare", 2, steps)
        memory = (compare.memory - run.memory - alone.memory) / WEIGHTS
        times = f"{compare.seconds / run.seconds:8.2f}  {compare.cpu_seconds / run.cpu_seconds:12.2f}"
        print(f"{steps:5}  {times}  {memory:22.1f}  {compare.disk / WEIGHTS:4.1f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
