"""The cost of `dpaudit compare`: against the script's plain runs for a large model, and against `run` for tiny steps.

Memory is the anonymous and shared memory of all the job's processes, as /proc has it, so this needs Linux. Pages of
files, which the system takes back when it needs them, count as disk.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

LARGE, TINY = (3536, 3), (128, 1000)  # the layers' width, and the steps; 8 layers of 3,536 are 100M parameters

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0)
width, steps = map(int, sys.argv[1:])
data = torch.randn(64 * min(steps, 20), width)
layers = (part for _ in range(8) for part in (nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
torch.manual_seed(dist.get_rank())
loader = DataLoader(data, 64 // dist.get_world_size(), sampler=DistributedSampler(data))
for epoch in range(steps // len(loader)):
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


def _memory(job: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error, OSError):
        for process in (job, *job.children(recursive=True)):
            counts = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
            total += 1024 * sum(map(int, counts))
    return total


def measure(command: list[str], sizes: tuple[int, int]) -> Cost:
    """Return the cost of ``python -m COMMAND train.py SIZES``."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        words = [sys.executable, "-m", *command, str(script), *map(str, sizes)]
        before, began, memory, disk = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0, 0
        with psutil.Popen(words, env={**os.environ, "TMPDIR": folder}, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                memory, disk = max(memory, _memory(job)), max(disk, _size(folder))
                time.sleep(0.1)
        if job.returncode:
            raise RuntimeError(f"{' '.join(command)} ended with status {job.returncode}")
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        return Cost(time.perf_counter() - began, cpu, memory, disk)


def torchrun(ranks: int) -> list[str]:
    return ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def main() -> None:
    print("| Job | Against | Time | CPU time | Memory | Disk |\n| --- | --- | --- | --- | --- | --- |")
    for name, sizes, against, commands in (
        ("100M parameters, 3 steps", LARGE, "torchrun on 2 ranks and on 1", [torchrun(2), torchrun(1)]),
        ("0.1M parameters, 1,000 steps", TINY, "`run --ranks 2`", [["dpaudit", "run", "--ranks=2"]]),
    ):
        plain = [sum(column) for column in zip(*(measure(command, sizes) for command in commands), strict=True)]
        cost = measure(["dpaudit", "compare", "--ranks=2"], sizes)
        cells = [
            f"{cost.seconds / plain[0]:.2f} ({cost.seconds:.0f} s)",
            f"{cost.cpu_seconds / plain[1]:.2f} ({cost.cpu_seconds:.0f} s)",
            f"{cost.memory / plain[2]:.2f} ({cost.memory / 1e9:.1f} GB)",
            f"{cost.disk / 1e6:,.0f} MB",
        ]
        print(f"| {name} | {against} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
