"""The cost of ``dpaudit fit`` on large models, and its errors beside those of torch's MemTracker."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import dpaudit
from scripts.benchmarks import fit_jobs

SIZES = (("7b", 2), ("7b", 8), ("7b", 64), ("70b", 64))


def cost(model: str, ranks: int) -> tuple[float, float, int]:
    """Return the seconds, the CPU seconds and the peak memory of all the command's processes, shared pages once."""
    words = [sys.executable, "-m", "dpaudit", "fit", "--ranks", str(ranks), fit_jobs.__file__, model]
    before, began, peak = sum(os.times()[2:4]), time.perf_counter(), 0
    with psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as command:
        while command.poll() is None:
            with suppress(psutil.Error):
                processes = [command, *command.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in processes))
            time.sleep(0.5)
        if command.returncode:
            raise RuntimeError(command.stderr.read().decode())
    return time.perf_counter() - began, sum(os.times()[2:4]) - before, peak


def tracked_peak(job: fit_jobs.Job) -> int:
    """Return MemTracker's peak for a job that is rewritten for fake CPU tensors, as it must be without a GPU."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, tracker = job.model(), MemTracker()
        fused = job.optimizer is fit_jobs.FUSED
        optimizer = job.optimizer(model.parameters(), foreach=not fused)
        tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(2):
                fit_jobs.train(model, optimizer, job, "cpu", steps=1)
                tracker.reset_mod_stats()
    return max(sizes["Total"] for sizes in tracker.get_tracker_snapshot("peak").values())


def print_errors() -> None:
    print("| Job | On an H100 | `fit` | MemTracker |\n| --- | --- | --- | --- |")
    for name, (job, truth) in fit_jobs.RECORDED.items():
        forecast = dpaudit.fit_script(fit_jobs.__file__, [name], card="h100").memory[0].allocated
        errors = f"{forecast / truth - 1:+.2%} | {tracked_peak(job) / truth - 1:+.0%}"
        print(f"| {name} | {truth / 2**30:.1f} GiB | {errors} |", flush=True)


def print_costs() -> None:
    print("| Llama | Ranks | Seconds | CPU seconds | Memory |\n| --- | --- | --- | --- | --- |")
    for model, ranks in SIZES:
        seconds, cpu_seconds, peak = cost(model, ranks)
        print(f"| {model} | {ranks} | {seconds:.0f} | {cpu_seconds:.0f} | {peak / 1e9:.2f} GB |", flush=True)


if __name__ == "__main__":
    print_costs()
    print_errors()
