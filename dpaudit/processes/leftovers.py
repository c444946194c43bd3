"""Decides how long to wait for the processes that a script has left running. Does not import torch.

A script may start its workers and exit, but it may also leave a logger or a server that never ends. They are told
apart by what they do, since a busy machine can take any time to start a worker: a process that computes, reads the
disk or queues for a CPU is waited for, and only the time in which all of them sleep counts against them.
"""

import os
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dpaudit.processes.folder import JOBS

# In seconds.
SLEEP_BEFORE_TORCH, SLEEP_AFTER_TORCH = 1.0, 3.0  # for which the processes may sleep, before and after importing torch
LONGEST_START = 60.0  # for which busy processes are waited for if none of them imports torch
_CPU_NOISE = 0.001  # of CPU time between two looks


@dataclass(frozen=True)
class Activity:
    """What the system says about one process."""

    cpu_time: float
    is_runnable: bool = False  # it has or wants a CPU, or waits for the disk; only Linux tells


def activities(folder: Path, known_pids: Collection[int]) -> dict[int, Activity]:
    """Return, by pid, the activity of the known processes and of all that have inherited this job's environment.

    The environment names the job from a process's first instant, even after its parent has gone.
    """
    supervisor_start, activity_by_pid = psutil.Process().create_time(), {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # it has ended, or is another user's
            process = psutil.Process(pid)
            is_in_job = pid in known_pids or (
                process.create_time() >= supervisor_start
                and str(folder) in process.environ().get(JOBS, "").split(os.pathsep)
            )
            if is_in_job and (status := process.status()) != psutil.STATUS_ZOMBIE:
                is_runnable = sys.platform == "linux" and status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                activity_by_pid[pid] = Activity(sum(process.cpu_times()[:2]), is_runnable)
    return activity_by_pid


class Patience:
    """Follows the processes that are left from one look to the next, and says when to stop waiting for them."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = self._last_look = clock()
        self._slept = 0.0
        self._previous: dict[int, Activity] = {}
        self._had_torch: set[int] = set()
        self._was_empty = False

    def is_over(self, current: dict[int, Activity], with_torch: Collection[int]) -> bool:
        """Return whether to stop waiting. ``with_torch`` are the processes that import torch or have done so."""
        now = self._clock()
        if not self._had_torch.issuperset(with_torch):
            self._had_torch.update(with_torch)
            self._slept = 0.0
        busy = {pid for pid, activity in current.items() if self._is_busy(pid, activity)}
        if now - self._began > LONGEST_START:
            busy &= self._had_torch
        if not busy:
            self._slept += now - self._last_look
        # One look can miss a process that starts a child and exits meanwhile.
        was_empty, self._was_empty = self._was_empty, not current
        self._previous, self._last_look = current, now
        if not current:
            return was_empty
        return not busy and self._slept >= (SLEEP_AFTER_TORCH if with_torch else SLEEP_BEFORE_TORCH)

    def _is_busy(self, pid: int, activity: Activity) -> bool:
        previous = self._previous.get(pid)
        return previous is None or activity.is_runnable or activity.cpu_time - previous.cpu_time > _CPU_NOISE
