"""One process's part in a job: it keeps its report in the job's folder up to date, however it ends."""

import os
import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dpaudit.core.session import Session
from dpaudit.distributed import job
from dpaudit.processes import signals
from dpaudit.processes.folder import JobFolder, State, Wait
from dpaudit.processes.merging import REST
from dpaudit.processes.watchdog import Vigil
from dpaudit.report import wording
from dpaudit.report.records import NotChecked, Results
from dpaudit.virtual.machine import REFUSAL

PAUSE = 2.0  # seconds of standing still that are worth telling


class Member:
    """A forked child, most often a loader's worker, costs nothing and writes nothing until it takes part."""

    def __init__(self, folder: JobFolder, session: Session, steps: int | None, contexts: ExitStack) -> None:
        self.folder, self.session, self.contexts = folder, session, contexts
        self.vigil: Vigil | None = None
        self._state = State(f"{time.time_ns()}-{os.getpid()}", os.getpid(), os.getppid())
        self._written: State | None = None
        self._writing = threading.RLock()
        self._thread = threading.get_ident()
        self._steps, self._calls = steps, 0
        self._is_supervised = folder.is_supervised
        self._group: tuple[int, int] | None = None  # this process's rank, and the world size
        self._is_leaving = False
        session.on_change.append(self.take_part)
        session.on_call.append(self._count_call)
        job.keep_to_reporter(session)

    def appear(self, group: tuple[int, int] | None = None) -> None:
        self._group = group or self._group
        with self._writing:
            if self.vigil is None:
                self.folder.enrol(self._state.name)
                self.vigil = Vigil(self._tick, self._signalled)
        self._save()

    def take_part(self, group: tuple[int, int] | None = None) -> None:
        was_active, self._state = self._state.is_active, replace(self._state, is_active=True)
        self.appear(group)
        if self.vigil and not was_active:
            self.vigil.hold_signals()

    def hand_on(self) -> "Member":
        """In a forked child: its own member, with nothing of the parent's results."""
        if self.vigil:
            self.vigil.release_signals()
        self.session.on_change.remove(self.take_part)
        self.session.on_call.remove(self._count_call)
        return Member(self.folder, self.session, self._steps, self.contexts)

    def leave(self, error: BaseException | None) -> None:
        if self._is_leaving or self._state.has_ended or not (self.vigil or self._results().not_checked):
            return
        self._is_leaving = True
        if self._steps and self._calls >= self._steps:
            error = job.StepLimit()
        if isinstance(error, SystemExit):
            self._state = self._state.exited((error.code or 0) if isinstance(error.code, int | None) else 1)
        self._save(failure=self._state.failure or _failure(error))
        try:
            with self.session.guarded("the end of a process"):
                job.conclude(error)
                if threading.get_ident() == self._thread:  # torch's modes belong to a thread
                    self.contexts.__exit__(
                        *((type(error), error, error.__traceback__) if error else (None, None, None))
                    )
        finally:
            self._save(has_ended=True, needs_real_gpu=isinstance(getattr(error, REFUSAL, None), NotChecked))
            if self._is_supervised and not self.folder.has_living_supervisor:
                self.folder.remove()

    def _count_call(self) -> None:
        self._calls += 1
        if self._calls == 1:
            self.take_part()
        if self._calls == self._steps:
            self.session.skip(REST, f"--steps ended it after {wording.count(self._calls, 'audited call')}")
            raise job.StepLimit
        if self._steps and self._calls > self._steps and not self._is_leaving:  # the script caught that and went on
            self.leave(None)
            os._exit(0)

    def _tick(self, wait: Wait | None) -> None:
        if self._is_supervised:
            if self._state.is_active and not self.folder.has_living_supervisor:  # killed, as this was meant to be
                self.folder.remove()
                signals.send([os.getpid()], signals.KILL)
            if wait and wait.seconds == PAUSE:
                job.hurry()
        self._save(wait=wait if self._is_supervised and wait and wait.seconds >= PAUSE else None)

    def _signalled(self, number: signal.Signals) -> None:
        if not self._is_leaving:
            self._save(failure=f"it received {number.name}", was_signalled=True)
        self._is_leaving = True
        job.cut_short()
        self._save(has_ended=True)

    def _results(self) -> Results:
        report = self.session.report()
        return replace(report, calls=tuple(call for call in report.calls if call.count))  # the others are a parent's

    def _save(self, **news: Any) -> None:
        with self._writing:
            rank, world = self._group or (_declared("RANK", "LOCAL_RANK"), _declared("WORLD_SIZE") or 1)
            news |= {"rank": rank, "world": world, "reports": job.is_reporter(), "results": self._results()}
            self._state = replace(self._state, **news)
            if self._state != self._written:
                self.folder.write(self._state)
                self._written = self._state


def _declared(*variables: str) -> int | None:
    return next((int(os.environ[name]) for name in variables if os.environ.get(name, "").isdecimal()), None)


def _failure(error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted"
    return f"it raised {type(error).__name__}" if error and not isinstance(error, SystemExit) else ""
