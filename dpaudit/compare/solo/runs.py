"""Starts solo runs, each in an isolation of its own. Does not import torch."""

import math
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dpaudit.compare.folder import Folder
from dpaudit.compare.solo.task import BEGUN, OBSERVED, RATES, READINGS, Observed, Readings, SoloRates, Task
from dpaudit.core.session import Session
from dpaudit.isolation.cleanup import removed_afterwards
from dpaudit.isolation.run import IsolationOptions, isolated_run
from dpaudit.processes import signals
from dpaudit.processes.plan import DEFAULT_SECONDS, Jumps, Plan, Script
from dpaudit.processes.supervisor import run_job

POLL = 0.05  # seconds
# A solo run may wait for processes that it does not have. It gets this many times what the comparison took, and more.
PATIENCE, SPARE_SECONDS = 4, 30.0


class SoloOutcome(NamedTuple):
    """How a solo run went."""

    has_failed: bool  # or was stopped
    readings: Readings
    observed: Observed = Observed()
    rates: Sequence[Sequence[SoloRates]] = ()  # for each optimizer, in the order of their first steps


def _in_process(folder: Folder, task: Task, session: Session) -> AbstractContextManager[None]:
    from dpaudit.compare.solo.process import carrying_out  # it imports torch

    return carrying_out(folder, task, session)


def _own_jumps(jumps: Jumps, task: Task) -> Jumps:
    """Return how ``--quick`` shortens a solo run. The ranks' jumps do not fit epochs of N times the steps.

    A run that pauses is to repeat an earlier one, so it follows that one's jumps, whatever the clock says this time.
    """
    if not (task.keys and jumps.folder):
        return replace(jumps, folder=None, leads=True)
    (folder := Path(jumps.folder, f"solo-{task.noise_seed}-{task.quiet_steps}")).mkdir(exist_ok=True)
    return replace(jumps, folder=str(folder), leads=not task.pauses)


def _purpose(task: Task) -> str:
    """Return what the user is waiting for during this task."""
    if task.count:
        return "to see whether the loss's divisor is the number of processes"
    if task.reads_rates:
        return "to see its learning rates with its own batch size"
    if task.pauses:
        return "to tell metrics from timings and memory figures"
    return "to see which reported numbers are metrics" if task.keys else "to see whether it crashes there too"


@dataclass
class SoloRuns:
    """The script as it is started on one device, with the settings of the comparison."""

    script: Script
    plan: Plan  # of the recorded run
    as_rank: bool  # it expects torchrun's variables
    seed: int
    isolation: IsolationOptions
    env: Mapping[str, str]
    flags: Sequence[str]
    seconds: float  # that the comparison took
    on_wait: Callable[[str], None]  # gets a sentence on the runs that begin
    interrupted: threading.Event = field(default_factory=threading.Event)  # set once a signal has come
    trained_seconds: float = 0.0  # of all runs so far, each from its first model call; side by side they count once

    @property
    def budget(self) -> float:
        """The seconds for which all runs together may train. A slow script gets what its comparison took."""
        quick = self.plan.quick
        return math.inf if quick is None else quick.seconds or max(DEFAULT_SECONDS, self.seconds)

    @property
    def is_out_of_time(self) -> bool:
        """Whether ``--quick``'s time budget is spent."""
        return self.trained_seconds > self.budget

    def __call__(self, *tasks: Task) -> list[SoloOutcome]:
        """Carry out the tasks side by side, and return their outcomes.

        A signal ends them and all later ones, and so does the end of the time budget.
        """
        if self.interrupted.is_set() or self.is_out_of_time:
            return [SoloOutcome(True, {}) for _ in tasks]
        self.on_wait(f"running the script again on one device, {_purpose(tasks[0])}")
        stop, deadline = threading.Event(), time.monotonic() + PATIENCE * self.seconds + SPARE_SECONDS
        workers = len(tasks) if self.isolation.enabled else 1  # or else they would write to the same files
        with ExitStack() as stack, ThreadPoolExecutor(workers) as threads, signals.forwarded(tuple) as received:
            paths = (stack.enter_context(removed_afterwards(tempfile.mkdtemp(prefix="dpaudit-"))) for _ in tasks)
            folders = [Folder(Path(path).resolve(), self.seed) for path in paths]
            runs = [threads.submit(self._run, *pair, stop) for pair in zip(tasks, folders, strict=True)]
            polled_at = time.monotonic()
            while wait(runs, POLL).not_done:
                before, polled_at = polled_at, time.monotonic()
                if any(folder.has(BEGUN) and not run.done() for folder, run in zip(folders, runs, strict=True)):
                    self.trained_seconds += polled_at - before
                if received:
                    self.interrupted.set()
                if received or polled_at > deadline or self.is_out_of_time:
                    stop.set()
            return [run.result() for run in runs]

    def _run(self, task: Task, folder: Folder, stop: threading.Event) -> SoloOutcome:
        if stop.is_set():
            return SoloOutcome(True, {})
        quick = _own_jumps(self.plan.quick, task) if self.plan.quick and task.is_shortened else None
        shared = [quick.folder] if isinstance(quick, Jumps) and quick.folder else []
        with isolated_run(replace(self.isolation, allow_network=False), [folder.path, *shared]) as isolated:
            extra = partial(_in_process, folder, task)
            outcome = run_job(
                self.script,
                Plan(self.plan.gpus and 1, audits=False, extras=(extra,), quick=quick, is_paced=True),
                ranks=1 if self.as_rank else None,
                isolated=isolated,
                env=self.env,
                flags=self.flags,
                stop=stop,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            has_failed = outcome.failed or outcome.fatal_refusal is not None
            observed = folder.get(OBSERVED, Observed())
            return SoloOutcome(has_failed, folder.get(READINGS, {}), observed, folder.get(RATES, ()))
