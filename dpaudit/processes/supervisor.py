"""Runs a script as a job of child processes, and outlives them to make its report. Does not import torch."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dpaudit.api.session import Session
from dpaudit.processes import deadlocks, merging, signals
from dpaudit.processes.folder import JobFolder, State, carrying
from dpaudit.processes.merging import REST
from dpaudit.processes.plan import Plan, Script
from dpaudit.report.records import NotChecked
from dpaudit.report.report import Report

# In seconds.
POLL = 0.05
LATE_START, LATE_WORK = 1.0, 3.0  # that a child gets, after the script's end, to import torch and then to use it


@dataclass(frozen=True)
class Outcome:
    report: Report
    failed: bool = False  # the script did, or a signal ended it
    interrupted: bool = False  # by a signal to this process
    reports: bool = True  # False where this is one rank under another launcher, and the report is another's to give


def run_job(
    script: Script,
    plan: Plan,
    *,
    ranks: int | None = None,
    env: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    on_progress: Callable[[Outcome], None] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Outcome:
    """``env`` adds to this process's environment, ``flags`` are Python's, and ``options`` go to ``Popen``.

    Signals are passed on to the job only from the main thread. From another, set ``stop`` to end it as SIGTERM would.
    """
    environment = {**os.environ, **(env or {})}
    is_rank = not ranks and environment.get("WORLD_SIZE", "1") != "1" and "RANK" in environment
    is_rehearsal = bool(ranks or plan.gpus)
    if is_rehearsal and not is_rank:
        environment = {**_on_loopback(), **environment}
    with JobFolder.made_for(plan, supervised=True) as folder:
        if ranks:
            environment = {**({"OMP_NUM_THREADS": "1"} if ranks > 1 else {}), **environment}  # torchrun's default
            words = ["-u", "-m", "dpaudit.processes.ranks", str(folder.path), str(ranks), *script.words]
        else:
            environment |= carrying(environment, [folder])
            words = script.words
        job = _Job(folder, plan, is_rehearsal, int(environment["RANK"]) if is_rank else None, on_progress)
        return job.run([sys.executable, *flags, *words], stop or threading.Event(), env=environment, **options)


def _on_loopback() -> dict[str, str]:
    """Otherwise gloo listens on the address of the host's name."""
    interface = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), None)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


class _Job:
    def __init__(
        self,
        folder: JobFolder,
        plan: Plan,
        is_rehearsal: bool,
        rank: int | None,
        on_progress: Callable[[Outcome], None] | None,
    ) -> None:
        """Only a rehearsal, with virtual GPUs or our own ranks, is ever ended by us. ``rank`` is another launcher's."""
        self._folder, self._plan, self._is_rehearsal, self._rank = folder, plan, is_rehearsal, rank
        self._on_progress = on_progress
        self._states: list[State] = []
        self._results: object = None
        self._report = Report()
        self._received: list[signal.Signals] = []
        self._deadlock: NotChecked | None = None
        self._shown: list[str] = []

    def run(self, command: list[str], stop: threading.Event, **options: Any) -> Outcome:
        self._stop = stop
        self._look()  # so that a killed job never leaves an earlier run's report
        with (
            subprocess.Popen(command, **options) as self._script,
            signals.forwarded(self._script_if_running) as self._received,
        ):
            try:
                self._follow_script()
                if not (self._script.returncode or self._received or self._deadlock):
                    self._follow_children()
            finally:
                self._end_all()
        return self._outcome()

    def _script_if_running(self) -> list[int]:
        return [self._script.pid] if self._script.poll() is None else []

    @property
    def _living(self) -> list[State]:
        return [state for state in self._states if state.is_alive]

    def _look(self) -> None:
        self._states = self._folder.states()
        results = [(state.results, state.reports, state.has_ended) for state in self._states]
        if results != self._results:
            self._results, self._report = results, self._merged().report()
            if self._on_progress:
                session = self._merged()
                session.skip(REST, "it was still running when this was written", "inconclusive")
                self._on_progress(Outcome(session.report(), reports=self._reports()))

    def _merged(self) -> Session:
        session = Session()
        session.ignore = self._plan.ignore
        merging.merge_states(session, self._states)
        return session

    def _reports(self) -> bool:
        active = [state.reports for state in self._states if state.is_active]
        return self._rank is None or (any(active) if active else self._rank == 0)

    def _follow_script(self) -> None:
        while self._script.poll() is None and not self._must_end():
            time.sleep(POLL)
            self._look()

    def _follow_children(self) -> None:
        """A script may start its workers and leave."""
        since = time.monotonic()
        while not self._received and not self._must_end():
            if self._folder.has_newcomer():
                since = time.monotonic()
            self._look()
            has_audited = any(state.is_active for state in self._states)
            patience = LATE_WORK if self._living else 0.0 if has_audited else LATE_START
            if not self._taking_part() and time.monotonic() - since >= patience + POLL:
                return
            time.sleep(POLL)

    def _taking_part(self) -> list[int]:
        """A rank does from its start, unlike a helper that has merely inherited its parent's rank."""
        ranks = {state.pid: state.rank for state in self._states}
        return [s.pid for s in self._living if s.is_active or s.rank not in (None, ranks.get(s.parent))]

    def _must_end(self) -> bool:
        if self._stop.is_set():
            self._received.append(signal.SIGTERM)
            signals.send(self._script_if_running(), signal.SIGTERM)
            return True
        if not self._is_rehearsal:
            return False
        if set(self._received) - {signal.SIGINT}:
            return True
        living = self._living
        if not deadlocks.stand_still(living, deadlocks.EXPLAINED) or self._folder.has_newcomer():
            return False
        places = deadlocks.places(living)
        # A rank in a collective does not notice Ctrl-C, nor the death of one that never joined it.
        is_broken = self._received or any(state.failure and state.rank is not None for state in self._states)
        patience = deadlocks.EXPLAINED if is_broken else deadlocks.UNEXPLAINED
        if deadlocks.is_diagnosed(living, self._report):
            self._deadlock = NotChecked(REST, "dpaudit ended the job, which was deadlocked", "inconclusive")
        elif self._rank is None and deadlocks.is_hopeless(living, patience):
            reason = f"dpaudit ended the job, as no rank could go on; look at {'; '.join(places)}"
            self._deadlock = NotChecked(REST, reason, "inconclusive")
        elif deadlocks.stand_still(living, deadlocks.UNEXPLAINED) and places != self._shown:
            self._shown = places
            print("dpaudit: the job is waiting; Ctrl-C prints the report", *places, sep="\n  ", file=sys.stderr)
        return self._deadlock is not None

    def _end_all(self) -> None:
        """A child that has taken no part in the job is left alone."""
        asked = set(self._script_if_running() if set(self._received) - {signal.SIGINT} else ())
        deadline = time.monotonic() + signals.GRACE
        while True:
            self._look()
            if not (left := {*self._taking_part(), *self._script_if_running()}):
                return self._look()
            signals.send(left - asked, signal.SIGTERM)
            asked |= left
            if time.monotonic() > deadline:
                signals.send(left, signals.KILL)
            time.sleep(POLL)

    def _outcome(self) -> Outcome:
        session, pid = self._merged(), self._script.pid
        children = [state for state in self._states if state.pid != pid]
        if self._deadlock or self._received:  # that explains the signals
            children = [state for state in children if state.failure and not state.was_signalled]
        session.note(*merging.early_ends(children, self._folder.refusals(), session.report()))
        failure = next(self._failures(), "")
        if failure:
            session.skip(REST, failure, "inconclusive")
        if self._deadlock:
            session.note(self._deadlock)
        return Outcome(session.report(), bool(failure), bool(self._received), self._reports())

    def _failures(self) -> Iterator[str]:
        """Why the script failed, the best explanation first."""
        status = self._script.returncode
        for number in self._received:
            yield "it was interrupted" if number == signal.SIGINT else f"it received {number.name}"
        if self._deadlock:
            own = (state for state in self._states if state.rank is not None and not state.was_signalled)
            yield from (f"rank {state.rank} failed: {state.failure}" for state in own if state.failure)
        elif status:
            yield from (state.failure for state in self._states if state.pid == self._script.pid and state.failure)
            with suppress(ValueError):
                yield f"it was killed by {signal.Signals(-status).name}"
            yield f"it exited with status {status}"
