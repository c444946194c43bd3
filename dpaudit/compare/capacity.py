"""Decides whether the processes of a comparison can fit in this machine's memory. Does not import torch.

Each process leaves a *claim* in the folder: the least memory in which it can train the parameters that it has so far.
"""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from dpaudit.compare.folder import Folder
from dpaudit.report import skip_codes, wording
from dpaudit.report.records import NotChecked

_CLAIM = "memory-"  # followed by the process id
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def claim(folder: Folder, number_of_bytes: int) -> None:
    """Replace this process's claim."""
    folder.put(f"{_CLAIM}{os.getpid()}", number_of_bytes)


def machine_memory() -> int:
    """Return the bytes of memory and swap that this machine, or this container, has."""
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(Path(file).read_text()))
    return min(limits) + psutil.swap_memory().total


def shortage(folder: Folder, memory: int) -> NotChecked | None:
    """Return the report's entry if the living processes claim more than this many bytes."""
    needed = sum(claimed for pid, claimed in folder.with_prefix(_CLAIM).items() if psutil.pid_exists(int(pid)))
    if needed <= memory:
        return None
    reason = (
        f"the model does not fit in this machine's {wording.size(memory)} of memory: the ranks and the run on one "
        f"device need at least {wording.size(needed)} together, so they were stopped. Compare the script with a "
        "smaller model, and use dpaudit fit for its shapes and memory at full size"
    )
    return NotChecked("the comparison with one device", reason, "inconclusive", skip_codes.TOO_LARGE)
