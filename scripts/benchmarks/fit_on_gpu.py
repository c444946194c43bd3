"""Holds ``dpaudit fit`` to a real GPU, by running each job with the allocator capped.

    python -m scripts.benchmarks.fit_on_gpu --forecast   # on any machine; writes fit_forecasts.jsonl
    python -m scripts.benchmarks.fit_on_gpu FOLDER       # on a GPU; prints a row for each result as it comes

A cap at the upper end of the band must not raise, and one at the lower end must. When all jobs are checked so, the
true need is found by bisection, while there is time. Sizes are the allocator's, without overhead, and each pair is the
forecast and then the truth. FOLDER gets each job's allocations, to compare with the forecast's.
"""

import argparse
import gc
import gzip
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import dpaudit
from dpaudit.core import tolerances
from scripts.benchmarks import fit_jobs

FORECASTS = Path(__file__).with_name("fit_forecasts.jsonl")
PRECISION = 1.01  # of the bisection
Row = dict[str, Any]


def forecast(name: str) -> Row:
    """Return a job's forecast. The band's allowances for the overhead are taken out, since a cap has none."""
    report = dpaudit.fit_script(fit_jobs.__file__, [name], card="h100", isolation=False)
    if not report.memory or report.undecided:
        raise RuntimeError(str(report))
    (gpu,) = report.memory
    return {
        **{"job": name, "allocated": gpu.allocated, "reserved": gpu.reserved, "needed": gpu.needed - gpu.overhead},
        "least": gpu.least - gpu.overhead + tolerances.OVERHEAD_BELOW,
        "most": gpu.most - gpu.overhead - tolerances.OVERHEAD_ABOVE,
    }


def failure_within(name: str, cap: int | None) -> str:
    """Run a job with an empty allocator, and return its error or "". cuDNN has its own words for a lack of memory."""
    torch.cuda.init()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(1.0 if cap is None else min(cap / torch.cuda.mem_get_info()[1], 1.0))
    try:
        fit_jobs.run(name)
    except RuntimeError as error:
        if cap is None:
            raise
        return f"{type(error).__name__}: {error!s:.60}"
    finally:
        torch.cuda.synchronize()
    return ""


def check_verdicts(expected: Row, folder: Path) -> Row:
    name = expected["job"]
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(context=None, max_entries=10**6, clear_history=True)
    failure_within(name, None)
    row = {
        "card": torch.cuda.get_device_name(),
        "allocated": (expected["allocated"], torch.cuda.max_memory_allocated()),
        "reserved": (expected["reserved"], torch.cuda.max_memory_reserved()),
    }
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    trace = [[event["action"], event.get("addr"), event["size"], event["stream"]] for event in events]
    (folder / f"{name}.trace.gz").write_bytes(gzip.compress(json.dumps(trace).encode()))
    at_most, at_least = failure_within(name, expected["most"]), failure_within(name, expected["least"])
    verdicts = {"fits_is_right": not at_most, "does_not_fit_is_right": bool(at_least)}
    return {**row, **verdicts, "errors": (at_most, at_least)}


def find_need(expected: Row, folder: Path) -> Row:
    """Bisect for the least cap under which a job runs. Steps from the forecast double until they enclose it."""
    failing, passing, cap, step, runs = 0, 0, expected["needed"], 1.02, []
    while not (failing and passing and passing <= PRECISION * failing) and len(runs) < 12:
        runs.append((cap, not failure_within(expected["job"], cap)))
        failing, passing = (failing, cap) if runs[-1][1] else (cap, passing)
        cap = (failing + passing) // 2 if failing and passing else int(cap / step if passing else cap * step)
        step *= step
    return {"needed": (expected["needed"], passing), "runs": runs}


def forecast_here(expected: Row, folder: Path) -> Row:
    """Forecast again, to show that a real GPU in the machine changes nothing."""
    return {"saved": expected, "here": forecast(expected["job"])}


def print_row(task: tuple[Callable[[Row, Path], Row], Row, Path]) -> None:
    measure, expected, folder = task
    began = time.monotonic()
    try:
        row = measure(expected, folder)
    except Exception:
        row = {"error": traceback.format_exc()[-1500:]}
    row = {"job": expected["job"], "check": measure.__name__, **row, "seconds": round(time.monotonic() - began, 1)}
    os.write(1, f"{json.dumps(row)}\n".encode())
    if "error" in row and torch.cuda.is_initialized():
        os._exit(1)  # a CUDA error may spoil the process for every later job; the pool starts another


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    way = parser.add_mutually_exclusive_group(required=True)
    way.add_argument("folder", nargs="?", type=Path)
    way.add_argument("--forecast", action="store_true")
    parser.add_argument("--seconds", type=float, default=220, help="after which it stops")
    parser.add_argument("--processes", type=int, default=4)
    options, began = parser.parse_args(), time.monotonic()
    if options.forecast:
        FORECASTS.write_text("".join(f"{json.dumps(forecast(name))}\n" for name in fit_jobs.JOBS))
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = [json.loads(line) for line in FORECASTS.read_text().splitlines()]
    tasks = [(forecast_here, rows[0]), *((measure, row) for measure in (check_verdicts, find_need) for row in rows)]

    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        results = pool.map_async(print_row, [(*task, options.folder) for task in tasks], chunksize=1)
        results.wait(options.seconds - (time.monotonic() - began))


if __name__ == "__main__":
    main()
