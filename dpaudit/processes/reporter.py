"""Keeps one process's findings up to date in the job's folder, however the process ends."""

import os
import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dpaudit.core.session import Session
from dpaudit.distributed import job
from dpaudit.isolation.inside import milestones
from dpaudit.processes import signals
from dpaudit.processes.folder import JobFolder, ProcessState, Stall
from dpaudit.processes.merging import script_cut_short
from dpaudit.processes.watchdog import Watchdog
from dpaudit.report import wording
from dpaudit.report.records import NotChecked, Results
from dpaudit.virtual.machine import REFUSAL

MIN_STALL = 2.0  # seconds; a shorter stall is not written to the folder


class ProcessReporter:
    """Writes this process's ``ProcessState`` whenever it changes, and enforces ``--steps``.

    A forked child, most often a DataLoader's worker, starts no thread and writes nothing until it is active.
    """

    def __init__(self, folder: JobFolder, session: Session, steps: int | None, contexts: ExitStack) -> None:
        self.folder, self.session, self.contexts = folder, session, contexts
        self.watchdog: Watchdog | None = None
        self._state = ProcessState(f"{time.time_ns()}-{os.getpid()}", os.getpid(), os.getppid())
        self._written: ProcessState | None = None
        self._writing = threading.RLock()
        self._thread = threading.get_ident()
        self._steps, self._calls = steps, 0
        self._is_supervised = folder.is_supervised
        self._group: tuple[int, int] | None = None  # this process's rank, and the world size
        self._is_leaving = False
        session.on_change.append(self.mark_active)
        session.on_call.append(self._count_call)
        job.keep_to_reporter(session)

    def register(self, group: tuple[int, int] | None = None) -> None:
        """Make the process known to the job, and start its watchdog. ``group`` is its rank and the world size."""
        self._group = group or self._group
        with self._writing:
            if self.watchdog is None:
                self.folder.mark_alive(self._state.name)
                self.watchdog = Watchdog(self._on_tick, self._on_signal)
        self._save()

    def mark_active(self, group: tuple[int, int] | None = None) -> None:
        """Save the state of a process that has audited something or made a process group."""
        was_active, self._state = self._state.is_active, replace(self._state, is_active=True)
        self.register(group)
        if self.watchdog and not was_active:
            self.watchdog.delay_signals()

    def for_forked_child(self) -> "ProcessReporter":
        """Detach this reporter in a forked child, and return a new one with none of the parent's results."""
        if self.watchdog:
            self.watchdog.release_signals()
        self.session.on_change.remove(self.mark_active)
        self.session.on_call.remove(self._count_call)
        return ProcessReporter(self.folder, self.session, self._steps, self.contexts)

    def leave(self, error: BaseException | None) -> None:
        """Conclude the audit as the process ends, and save its last state. ``error`` is what ended it, if anything."""
        if self._is_leaving or self._state.has_ended or not (self.watchdog or self._results().not_checked):
            return
        self._is_leaving = True
        if self._steps and self._calls >= self._steps:
            error = job.StepLimit()
        if isinstance(error, SystemExit):
            self._state = self._state.with_exit_status((error.code or 0) if isinstance(error.code, int | None) else 1)
        elif isinstance(error, Exception):
            milestones.note_failure(error)
        self._save(failure=self._state.failure or _failure(error))
        try:
            with self.session.guarded("the end of a process"):
                job.conclude(error)
                if threading.get_ident() == self._thread:  # torch's modes belong to a thread
                    exc_info = (type(error), error, error.__traceback__) if error else (None, None, None)
                    self.contexts.__exit__(*exc_info)
        finally:
            self._save(has_ended=True, needs_real_gpu=isinstance(getattr(error, REFUSAL, None), NotChecked))
            if self._is_supervised and not self.folder.has_living_supervisor:
                self.folder.remove()

    def _count_call(self) -> None:
        """Count an audited call, and end the script at the limit of ``--steps``."""
        self._calls += 1
        if self._calls == 1:
            milestones.note_training_began()
            self.mark_active()
        if self._calls == self._steps:
            self.session.note(script_cut_short(f"--steps ended it after {wording.count(self._calls, 'audited call')}"))
            raise job.StepLimit
        if self._steps and self._calls > self._steps and not self._is_leaving:  # the script caught that and went on
            self.leave(None)
            os._exit(0)

    def _on_tick(self, stall: Stall | None) -> None:
        """Save the stall, if any. End the process if its supervisor has been killed."""
        if self._is_supervised:
            if self._state.is_active and not self.folder.has_living_supervisor:  # the user killed the job
                self.folder.remove()
                signals.send([os.getpid()], signals.KILL)
            if stall and stall.seconds == MIN_STALL:
                job.hurry()
        self._save(stall=stall if self._is_supervised and stall and stall.seconds >= MIN_STALL else None)

    def _on_signal(self, number: signal.Signals) -> None:
        if not self._is_leaving:
            self._save(failure=f"it received {number.name}", was_signalled=True)
        self._is_leaving = True
        job.cut_short()
        self._save(has_ended=True)

    def _results(self) -> Results:
        report = self.session.report()
        return replace(report, calls=tuple(call for call in report.calls if call.count))  # the others are a parent's

    def _save(self, **changes: Any) -> None:
        """Apply the changes to the state, and write it if it differs from what was last written."""
        with self._writing:
            rank, world_size = self._group or (
                _int_from_environment("RANK", "LOCAL_RANK"),
                _int_from_environment("WORLD_SIZE") or 1,
            )
            changes |= {
                "rank": rank,
                "world_size": world_size,
                "is_reporter": job.is_reporter(),
                "results": self._results(),
            }
            self._state = replace(self._state, **changes)
            if self._state != self._written:
                self.folder.write(self._state)
                self._written = self._state


def _int_from_environment(*variables: str) -> int | None:
    """Return the value of the first of these variables that holds a number, or None."""
    return next((int(os.environ[name]) for name in variables if os.environ.get(name, "").isdecimal()), None)


def _failure(error: BaseException | None) -> str:
    """Return the reason that the report gives for this exception, or nothing for a normal exit."""
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted"
    return f"it raised {type(error).__name__}" if error and not isinstance(error, SystemExit) else ""
