"""Holds ``dpaudit fit`` to a real GPU. Each job is forecast first, and then run with the allocator capped.

A cap at the upper end of the band must not raise, and one at the lower end must. The true need is found by bisection.
"""

import gc
import json
import multiprocessing
import sys
from typing import Any

import torch

import dpaudit
from scripts.benchmarks import fit_jobs

SIDE_BY_SIDE = 9


def runs_within(name: str, limit: float) -> bool:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(limit / torch.cuda.mem_get_info()[1], 1.0))
    try:
        fit_jobs.run(name)
    except RuntimeError:  # out of memory, or cuDNN's word for it
        return False
    return True


def measure(name: str) -> dict[str, Any]:
    report = dpaudit.fit_script(fit_jobs.__file__, [name], card="h100", isolation=False)
    if not report.memory or report.undecided:
        return {"job": name, "error": str(report)}
    (gpu,) = report.memory
    row: dict[str, Any] = {"job": name, "card": torch.cuda.get_device_name(), "ran": runs_within(name, float("inf"))}
    row["allocated"] = gpu.allocated, torch.cuda.max_memory_allocated()
    row["reserved"] = gpu.reserved, torch.cuda.max_memory_reserved()
    row["fits_is_right"] = runs_within(name, gpu.most - gpu.overhead)
    failing, passing = 0.6 * row["allocated"][1], row["reserved"][1]
    while passing > 1.015 * failing:
        middle = (failing + passing) / 2
        failing, passing = (failing, middle) if runs_within(name, middle) else (middle, passing)
    row["needed"] = gpu.needed - gpu.overhead, int(passing)
    row["does_not_fit_is_right"] = not runs_within(name, gpu.least - gpu.overhead)
    return row


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(SIDE_BY_SIDE, maxtasksperchild=1) as pool:
        for row in pool.imap_unordered(measure, sys.argv[1:] or fit_jobs.JOBS):
            print(json.dumps(row), flush=True)  # each pair is the forecast, then the truth


if __name__ == "__main__":
    main()
