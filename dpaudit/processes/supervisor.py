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
from dataclasses import dataclass, replace
from typing import Any

from dpaudit.core.session import Session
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
    reports: bool = True  # False where the reporting rank is another machine's or another launcher's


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
    is_rehearsal = bool(ranks or plan.gpus)
    if is_rehearsal and (ranks or "WORLD_SIZE" not in environment):
        environment = {**_on_loopback(), **environment}
    with JobFolder.made_for(plan, supervised=True, within=(env or {}).get("TMPDIR")) as folder:
        if plan.private_files:  # temporary files stay real, as compiled code opens many of them
            (temporary := folder.path / "tmp").mkdir()
            environment["TMPDIR"] = str(temporary)
        if ranks:
            environment = {**({"OMP_NUM_THREADS": "1"} if ranks > 1 else {}), **environment}  # torchrun's default
            words = ["-u", "-m", "dpaudit.processes.ranks", str(folder.path), str(ranks), *script.words]
        elif plan.private_files or plan.extras:  # the script may write before it imports torch
            words = ["-m", "dpaudit.processes.ranks", str(folder.path), "0", *script.words]
        else:
            environment |= carrying(environment, [folder])
            words = script.words
        job = _Job(folder, plan, is_rehearsal, on_progress, stop or threading.Event())
        # The script may have been given a descriptor, as by the shell's <(command).
        return job.run([sys.executable, *flags, *words], env=environment, close_fds=False, **options)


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
        on_progress: Callable[[Outcome], None] | None,
        stop: threading.Event,
    ) -> None:
        """Only a rehearsal, with virtual GPUs or our own ranks, is ever ended by us."""
        self._folder, self._plan, self._is_rehearsal = folder, plan, is_rehearsal
        self._on_progress, self._stop = on_progress, stop
        self._states: list[State] = []
        self._results: object = None
        self._report = Report()
        self._received: list[signal.Signals] = []
        self._reason: NotChecked | None = None  # for which we end the job
        self._shown: list[str] = []
        self._waited_at: list[str] = []  # as last seen, since a signal may end a rank before we look again

    def run(self, command: list[str], **options: Any) -> Outcome:
        self._look()  # so that a killed job never leaves an earlier run's report
        self._script = subprocess.Popen(command, **options)  # as a block, it would wait for ever
        with signals.forwarded(self._script_if_running) as self._received:
            try:
                self._follow_script()
                if not (self._script.returncode or self._received or self._reason):
                    self._follow_children()
            finally:
                if not self._waited_at and self._stands_still(deadlocks.EXPLAINED):
                    self._waited_at = deadlocks.places(self._living)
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
                running = NotChecked(REST, "it was still running when this was written", "inconclusive")
                report = replace(self._report, not_checked=(*self._report.not_checked, running))
                self._on_progress(Outcome(report, reports=self._reports()))

    def _merged(self) -> Session:
        session = Session()
        session.ignore = self._plan.ignore
        merging.merge_states(session, self._states)
        return session

    def _reports(self) -> bool:
        active = [state.reports for state in self._states if state.is_active]
        return any(active) if active else "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"

    def _follow_script(self) -> None:
        while self._script.poll() is None and not self._must_end():
            time.sleep(POLL)
            self._look()

    def _follow_children(self) -> None:
        """A script may start its workers and leave."""
        since = time.monotonic()
        while not self._received and not self._must_end():
            if self._folder.newcomers():
                since = time.monotonic()
            self._look()
            has_audited = any(state.is_active for state in self._states)
            patience = LATE_WORK if self._living else 0.0 if has_audited else LATE_START
            if not self._taking_part() and time.monotonic() - since >= patience + POLL:
                return
            time.sleep(POLL)

    def _taking_part(self) -> list[int]:
        """A rank does from its start."""
        ranks = {state.pid for state in deadlocks.ranks_among(self._states)}
        return [state.pid for state in self._living if state.is_active or state.pid in ranks]

    def _must_end(self) -> bool:
        if self._stop.is_set():
            self._received.append(signal.SIGTERM)
            signals.send(self._script_if_running(), signal.SIGTERM)
            return True
        if any(skip.what == REST for skip in self._report.not_checked) and self._stands_still(deadlocks.UNEXPLAINED):
            # As a pool does, whose worker has left in the middle of a task.
            self._reason = NotChecked(REST, "it was waiting for a process that --steps or --quick had ended")
            return True
        if not self._is_rehearsal:
            return False
        if set(self._received) - {signal.SIGINT}:
            return True
        if self._stands_still(deadlocks.EXPLAINED):
            self._judge_standstill()
        else:
            self._waited_at = []
        return self._reason is not None

    def _judge_standstill(self) -> None:
        living = self._living
        self._waited_at = places = deadlocks.places(living)
        # A rank in a collective does not notice Ctrl-C, nor the death of one that never joined it.
        is_broken = self._received or any(state.failure and state.rank is not None for state in self._states)
        patience = deadlocks.EXPLAINED if is_broken else deadlocks.UNEXPLAINED
        if deadlocks.is_diagnosed(living, self._report):
            self._reason = NotChecked(REST, "dpaudit ended the job, which was deadlocked", "inconclusive")
        elif deadlocks.has_all_ranks(self._states) and deadlocks.is_hopeless(living, patience):
            reason = f"dpaudit ended the job, as no rank could go on; look at {'; '.join(places)}"
            self._reason = NotChecked(REST, reason, "inconclusive")
        elif deadlocks.stand_still(living, deadlocks.WORTH_SHOWING) and self._taking_part() and places != self._shown:
            self._shown = places
            print("dpaudit: the job is waiting; Ctrl-C prints the report", *places, sep="\n  ", file=sys.stderr)

    def _stands_still(self, seconds: float) -> bool:
        return deadlocks.stand_still(self._living, seconds) and not self._folder.newcomers()

    def _end_all(self) -> None:
        """A child that has taken no part in the job is left alone."""
        asked = set(self._script_if_running() if set(self._received) - {signal.SIGINT} else ())
        signals.send(set(self._folder.newcomers()) - {self._script.pid}, signal.SIGTERM)
        deadline = time.monotonic() + signals.GRACE
        # Some outlast a kill: another user's process, one in a hung driver, or one that a launcher keeps restarting.
        while time.monotonic() < deadline + signals.GRACE:
            self._look()
            if not (left := {*self._taking_part(), *self._script_if_running()}):
                break
            signals.send(left - asked, signal.SIGTERM)
            asked |= left
            if time.monotonic() > deadline:
                signals.send(left, signals.KILL)
            time.sleep(POLL)
        self._look()

    def _outcome(self) -> Outcome:
        session, pid = self._merged(), self._script.pid
        children = [state for state in self._states if state.pid != pid]
        if any(state.needs_real_gpu for state in self._states):  # that explains every early end
            children = []
        elif self._reason or self._received:  # and this the signals
            children = [state for state in children if state.failure and not state.was_signalled]
        session.note(*merging.early_ends(children, self._folder.refusals(), session.report()))
        failure = next(self._failures(), "")
        if failure and self._plan.quick and not self._received and session.report().verdict != "failed":
            failure += "; if it needs every batch of a pass, leave out --quick"
        if self._received and self._waited_at:
            failure += f"; it stood still at {'; '.join(self._waited_at)}"
        if failure:
            session.skip(REST, failure, "inconclusive")
        if self._reason:
            session.note(self._reason)
        return Outcome(session.report(), bool(failure), bool(self._received), self._reports())

    def _failures(self) -> Iterator[str]:
        """Why the script failed, the best explanation first."""
        status = self._script.returncode
        for number in self._received:
            yield "it was interrupted" if number == signal.SIGINT else f"it received {number.name}"
        if any(state.needs_real_gpu for state in self._states):
            return
        if self._reason:
            own = (state for state in self._states if state.rank is not None and not state.was_signalled)
            yield from (f"rank {state.rank} failed: {state.failure}" for state in own if state.failure)
        elif status:
            yield from (state.failure for state in self._states if state.pid == self._script.pid and state.failure)
            with suppress(ValueError):
                yield f"it was killed by {signal.Signals(-status).name}"
            yield f"it exited with status {status}"
