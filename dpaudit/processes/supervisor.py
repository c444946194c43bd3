"""Runs a script as a job of child processes, and outlives them to make its report. Does not import torch."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from dpaudit.core.session import Session
from dpaudit.isolation.messages import FatalRefusal
from dpaudit.isolation.run import IsolatedRun
from dpaudit.processes import deadlocks, isolated_job, leftovers, merging, signals, systems
from dpaudit.processes.folder import JobFolder, ProcessState, variables_for_commands, variables_to_join
from dpaudit.processes.merging import script_cut_short
from dpaudit.processes.plan import Plan, Script
from dpaudit.report import skip_codes
from dpaudit.report.records import NotChecked
from dpaudit.report.redaction import redact_results
from dpaudit.report.report import Report

POLL = 0.05  # seconds


@dataclass(frozen=True)
class Outcome:
    """A job's merged report, and how the job ended."""

    report: Report
    failed: bool = False  # the script failed, or a signal ended it
    interrupted: bool = False  # by a signal to this process
    reports: bool = True  # False where the reporting rank is another machine's or another launcher's
    fatal_refusal: FatalRefusal | None = None  # isolation ended the script, which then has not failed
    status: int = 0  # the script's exit status; minus the signal's number if one ended it


def run_job(
    script: Script,
    plan: Plan,
    *,
    ranks: int | None = None,
    isolated: IsolatedRun | None = None,
    env: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    on_progress: Callable[[Outcome], None] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Outcome:
    """Run a script in a child process, or as ``ranks`` ranks, and return its outcome however it ends.

    With ``isolated``, the job runs inside that run. ``env`` adds to this process's environment, ``flags`` are Python's,
    and ``options`` go to ``Popen``. ``on_progress`` is called whenever the report changes.

    Signals are passed on to the job only from the main thread. From another, set ``stop`` to end it as SIGTERM would.
    """
    environment = {**os.environ, **(env or {})}
    plan = replace(plan, is_rehearsal=bool(plan.is_rehearsal or ranks or plan.gpus))
    if plan.is_rehearsal and (ranks or "WORLD_SIZE" not in environment):
        environment = {**systems.gloo_on_loopback(), **environment}
    within = str(isolated.folder) if isolated else None  # the one place that is the same inside and outside
    with JobFolder.create(plan, supervised=True, within=within) as folder, ExitStack() as stack:
        python = [sys.executable, *flags]
        if script.is_command:
            environment |= variables_for_commands(environment)
        if ranks:
            environment = {**({"OMP_NUM_THREADS": "1"} if ranks > 1 else {}), **environment}  # torchrun's default
            command = [*python, "-u", "-m", "dpaudit.processes.ranks", str(folder.path), str(ranks), *script.words]
        elif plan.extras and not script.is_command:  # they begin before the script's first line, not at its imports
            command = [*python, "-m", "dpaudit.processes.ranks", str(folder.path), "0", *script.words]
        else:
            environment |= variables_to_join(environment, [folder])
            command = script.command(python)
        if isolated:
            # Every Python process must run sitecustomize, also one that joins the job in another way.
            command, environment = isolated.wrap(command, environment | variables_to_join(environment, []))
        if environment.get("TMPDIR") != os.environ.get("TMPDIR"):  # ours, which is longer than the user's
            environment["TMPDIR"] = stack.enter_context(systems.short_enough_for_sockets(environment["TMPDIR"]))
        job = _Job(folder, plan, script.arguments, isolated, on_progress, stop or threading.Event())
        # The script may have been given a descriptor, as by the shell's <(command).
        return job.run(command, env=environment, close_fds=False, **options)


class _Job:
    """A running job, as its supervisor sees it. A deadlock ends it only if it is a rehearsal."""

    def __init__(
        self,
        folder: JobFolder,
        plan: Plan,
        script_arguments: Sequence[str],
        isolated: IsolatedRun | None,
        on_progress: Callable[[Outcome], None] | None,
        stop: threading.Event,
    ) -> None:
        self._folder, self._plan = folder, plan
        self._script_arguments, self._isolated = script_arguments, isolated
        self._on_progress, self._stop = on_progress, stop
        self._states: list[ProcessState] = []
        self._results: object = None
        self._report = Report()
        self._signals: list[signal.Signals] = []
        self._end_reason: NotChecked | None = None  # why dpaudit ends the job, if it does
        self._shown_places: list[str] = []
        self._stalled_at: list[str] = []  # as last seen, since a signal may end a rank before we look again

    def run(self, command: list[str], **options: Any) -> Outcome:
        """Start the command, wait for the job, end what remains of it, and return the outcome."""
        self._refresh()  # so that a killed job never leaves an earlier run's report
        self._script = subprocess.Popen(command, **options)  # as a block, it would wait for ever
        with signals.forwarded(self._script_if_running) as self._signals:
            try:
                self._follow_script()
                if not (self._script.returncode or self._signals or self._end_reason):
                    self._follow_children()
            finally:
                if not self._stalled_at and self._is_stalled(deadlocks.EXPLAINED):
                    self._stalled_at = deadlocks.places(self._living)
                self._end_all()
        return self._outcome()

    def _script_if_running(self) -> list[int]:
        return [self._script.pid] if self._script.poll() is None else []

    @property
    def _living(self) -> list[ProcessState]:
        return [state for state in self._states if state.is_alive]

    def _refresh(self) -> None:
        """Read the processes' states again, and call ``on_progress`` if the report has changed."""
        if self._isolated and not self._plan.is_paced:  # the job that paces this one meets the same refusals
            isolated_job.show_new_refusals(self._isolated, self._script_arguments)
        self._states = self._folder.states()
        results = [(state.results, state.is_reporter, state.has_ended) for state in self._states]
        if results != self._results:
            self._results, self._report = results, self._merged().report()
            if self._on_progress:
                running = script_cut_short("it was still running when this was written", "inconclusive")
                report = replace(self._report, not_checked=(*self._report.not_checked, running))
                self._on_progress(Outcome(redact_results(report, self._script_arguments), reports=self._is_reporter()))

    def _merged(self) -> Session:
        session = Session()
        session.ignore = self._plan.ignore
        merging.merge_states(session, self._states)
        return session

    def _is_reporter(self) -> bool:
        """Return whether the rank that prints the job's report is among this supervisor's processes."""
        active = [state.is_reporter for state in self._states if state.is_active]
        return any(active) if active else "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"

    def _follow_script(self) -> None:
        while self._script.poll() is None and not self._must_end():
            time.sleep(POLL)
            self._refresh()

    def _follow_children(self) -> None:
        """Wait for the workers that the script started and did not wait for itself."""
        patience = leftovers.Patience()
        while not self._signals and not self._must_end():
            importing = self._folder.still_importing()  # asked first, as a process leaves this list when it joins
            self._refresh()
            if self._participants():
                patience = leftovers.Patience()
            else:
                with_torch = {*importing, *(state.pid for state in self._living)}
                is_over = patience.is_over(leftovers.activities(self._folder.path, with_torch), with_torch)
                if is_over and not importing:
                    return
            time.sleep(POLL)

    def _participants(self) -> list[int]:
        """Return the pids of the living processes that are active, or are ranks."""
        ranks = {state.pid for state in deadlocks.ranks_among(self._states)}
        return [state.pid for state in self._living if state.is_active or state.pid in ranks]

    def _must_end(self) -> bool:
        """Return whether to end the job now, for a signal or a deadlock."""
        if self._stop.is_set():
            self._signals.append(signal.SIGTERM)
            signals.send(self._script_if_running(), signal.SIGTERM)
            return True
        is_cut_short = any(skip.code == skip_codes.SCRIPT_CUT_SHORT for skip in self._report.not_checked)
        if is_cut_short and self._is_stalled(deadlocks.UNEXPLAINED):
            # As a pool does, whose worker has left in the middle of a task.
            self._end_reason = script_cut_short("it was waiting for a process that dpaudit had ended early")
            return True
        if not self._plan.is_rehearsal:
            return False
        if set(self._signals) - {signal.SIGINT}:
            return True
        if self._is_stalled(deadlocks.EXPLAINED):
            self._judge_stall()
        else:
            self._stalled_at = []
        return self._end_reason is not None

    def _judge_stall(self) -> None:
        """Set the reason for ending a stalled job if it cannot go on, or else show once where it waits."""
        living = self._living
        self._stalled_at = places = deadlocks.places(living)
        # A rank in a collective does not notice Ctrl-C, nor the death of one that never joined it.
        is_broken = self._signals or any(state.failure and state.rank is not None for state in self._states)
        patience = deadlocks.EXPLAINED if is_broken else deadlocks.UNEXPLAINED
        if deadlocks.is_diagnosed(living, self._report):
            self._end_reason = script_cut_short("dpaudit ended the job, which was deadlocked", "inconclusive")
        elif deadlocks.has_all_ranks(self._states) and deadlocks.is_hopeless(living, patience):
            reason = f"dpaudit ended the job, as no rank could go on; look at {'; '.join(places)}"
            self._end_reason = script_cut_short(reason, "inconclusive")
        elif (
            deadlocks.all_stalled(living, deadlocks.WORTH_SHOWING)
            and self._participants()
            and places != self._shown_places
        ):
            self._shown_places = places
            print("dpaudit: the job is waiting; Ctrl-C prints the report", *places, sep="\n  ", file=sys.stderr)

    def _is_stalled(self, seconds: float) -> bool:
        return deadlocks.all_stalled(self._living, seconds) and not self._folder.still_importing()

    def _end_all(self) -> None:
        """Send SIGTERM to the script and the participants, and later SIGKILL. Other children are left alone."""
        terminated = set(self._script_if_running() if set(self._signals) - {signal.SIGINT} else ())
        signals.send(set(self._folder.still_importing()) - {self._script.pid}, signal.SIGTERM)
        deadline = time.monotonic() + signals.GRACE
        # Some outlast a kill: another user's process, one in a hung driver, or one that a launcher keeps restarting.
        while time.monotonic() < deadline + signals.GRACE:
            self._refresh()
            if not (remaining := {*self._participants(), *self._script_if_running()}):
                break
            signals.send(remaining - terminated, signal.SIGTERM)
            terminated |= remaining
            if time.monotonic() > deadline:
                signals.send(remaining, signals.KILL)
            time.sleep(POLL)
        self._refresh()

    def _outcome(self) -> Outcome:
        """Return the merged report, with an entry for the script and for each process that ended early."""
        session, pid = self._merged(), self._script.pid
        children = [state for state in self._states if state.pid != pid]
        if any(state.needs_real_gpu for state in self._states):  # that explains every early end
            children = []
        elif self._end_reason or self._signals:  # and these explain why the children got signals
            children = [state for state in children if state.failure and not state.was_signalled]
        session.note(*merging.early_ends(children, self._folder.join_errors(), session.report()))
        failure = next(self._failures(), "")
        may_leave_out = self._plan.quick and self._plan.audits  # `fit` has no such option
        if failure and may_leave_out and not self._signals and session.report().verdict != "failed":
            failure += "; if it needs every batch and every epoch, leave out --quick"
        if self._signals and self._stalled_at:
            failure += f"; it stood still at {'; '.join(self._stalled_at)}"
        if failure:
            session.note(script_cut_short(failure, "inconclusive"))
        if self._end_reason:
            session.note(self._end_reason)
        report, refusal = session.report(), None
        if self._isolated:
            if failure and not self._signals:
                refusal = self._isolated.explain_failure()
            self._isolated.keep_downloads()
            report = isolated_job.with_isolation(report, self._isolated, refusal)
        report = redact_results(report, self._script_arguments)
        return Outcome(
            report,
            bool(failure) and not refusal,
            bool(self._signals),
            self._is_reporter(),
            refusal,
            self._script.returncode or 0,
        )

    def _failures(self) -> Iterator[str]:
        """Yield the reasons why the script failed, the best explanation first."""
        status = self._script.returncode
        for number in self._signals:
            yield "it was interrupted" if number == signal.SIGINT else f"it received {number.name}"
        if any(state.needs_real_gpu for state in self._states):
            return
        if self._end_reason:
            ranks = (state for state in self._states if state.rank is not None and not state.was_signalled)
            yield from (f"rank {state.rank} failed: {state.failure}" for state in ranks if state.failure)
        elif status:
            yield from (state.failure for state in self._states if state.pid == self._script.pid and state.failure)
            with suppress(ValueError):
                yield f"it was killed by {signal.Signals(-status).name}"
            yield f"it exited with status {status}"
