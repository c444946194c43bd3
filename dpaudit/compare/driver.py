"""Starts the recorded run and the reference side by side, and makes one report of them. Does not import torch."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.compare import capacity, entry_points, rerun_driver
from dpaudit.compare.evidence import Evidence, Unequal
from dpaudit.compare.folder import (
    EVIDENCE,
    FOLLOWED,
    OTHER_RANKS,
    PIPELINED,
    RANKS_ENDED,
    RECORDED,
    REFERENCE_ENDED,
    STATUS,
    Folder,
    Status,
)
from dpaudit.compare.rules import doubts, schedules, widened
from dpaudit.compare.rules.causes import Causes, Check
from dpaudit.compare.rules.coverage import Ending
from dpaudit.compare.rules.reruns import Reruns, judge_all
from dpaudit.compare.solo import counts as solo_counts
from dpaudit.compare.solo import crashes as solo_crashes
from dpaudit.compare.solo import metrics as solo_metrics
from dpaudit.compare.solo import schedules as solo_schedules
from dpaudit.compare.solo.runs import SoloRuns
from dpaudit.isolation.cleanup import removed_afterwards
from dpaudit.isolation.run import IsolatedRun, IsolationOptions, isolated_run
from dpaudit.processes import signals
from dpaudit.processes.plan import Extra, Jumps, Plan, Script
from dpaudit.processes.supervisor import Outcome, run_job
from dpaudit.report import skip_codes
from dpaudit.report.records import NotChecked
from dpaudit.report.redaction import redact, redact_results
from dpaudit.report.report import Report

POLL = 0.2  # seconds
# Seconds for which a reference that was to have other ranks may stand still: in training, and after its last step.
STALLED, STALLED_AT_END = 60.0, 2.0

_CUT_SHORT = skip_codes.SCRIPT_CUT_SHORT, skip_codes.PROCESS_CUT_SHORT
_SILENT: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# Compiled code draws its random numbers out of sight.
_NO_COMPILE = {"TORCH_COMPILE_DISABLE": "1"}
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}  # cuBLAS and cuDNN put this above the script's settings


@dataclass(frozen=True)
class Comparison:
    """One ``dpaudit compare`` command: the script, the devices to run it on, and where progress goes."""

    script: Script
    plan: Plan
    ranks: int | None = None  # None: the script is started once, and may start ranks itself
    one_device_arguments: tuple[str, ...] = ()  # added to the reference's command line
    flags: Sequence[str] = ()  # the interpreter's options
    on_progress: Callable[[Outcome], None] | None = None
    on_steps: Callable[[int, int], None] | None = None  # gets the step counts of the ranks and the reference
    isolation: IsolationOptions = field(default_factory=IsolationOptions)
    seed: int = 0  # for what the script leaves unseeded
    on_wait: Callable[[str], None] = lambda sentence: None  # gets the reason for each further run of the script

    def run(self) -> Outcome:
        """Run the script on several devices and on one, and return the outcome with the judged report."""
        if not isinstance(self.plan.quick, Jumps):
            return self._compare(self)
        with removed_afterwards(tempfile.mkdtemp(prefix="dpaudit-")) as path:
            jumps = replace(self.plan.quick, folder=os.path.realpath(path))
            return self._with_jumps(replace(jumps, leads=False))._compare(self._with_jumps(jumps))

    def _with_jumps(self, jumps: Jumps) -> "Comparison":
        return replace(self, plan=replace(self.plan, quick=jumps))

    def _shared(self, folder: str | Path) -> list[str | Path]:
        """Return the real folders that a run needs: this one, and under ``--quick`` the one with the jumps."""
        jumps = self.plan.quick
        return [folder, jumps.folder] if isinstance(jumps, Jumps) and jumps.folder else [folder]

    def _compare(self, first: "Comparison") -> Outcome:
        """Make the attempt of ``first``, whose recorded run decides on the jumps of ``--quick``, and any others."""
        began = time.monotonic()
        outcome, evidence, ending = first._attempt()
        if any(skip.code in (skip_codes.FULL_DISK, skip_codes.TOO_LARGE) for skip in outcome.report.not_checked):
            return outcome  # the runs were cut off for lack of disk or memory, and the rules would blame the script
        shares_draws = False
        if (
            Unequal.RANDOM_DRAWS in evidence.unequal
            and evidence.ranks > 1
            and not (outcome.failed or outcome.interrupted)
        ):
            # One device has one mixup ratio where each rank has its own. The first run has given the audit's findings.
            self.on_wait("repeating both runs, with one random draw for all ranks where each made its own")
            second_outcome, second_evidence, second_ending = self._quiet._attempt(shares_draws=True, **_SILENT)
            if not second_outcome.failed:
                evidence, ending = replace(second_evidence, shared_draws=evidence.shared_draws), second_ending
                shares_draws = True
            outcome = replace(outcome, interrupted=second_outcome.interrupted, failed=second_outcome.interrupted)
        reruns = Reruns()
        if not (outcome.failed or outcome.interrupted):
            try:
                if doubts.needs_reruns(evidence, ending):
                    reruns = self._quiet._reruns(evidence, ending)
                elif not Causes(outcome.report, has_replicas=False).may_explain(Check.GRADIENT):
                    reruns = Reruns(widened=self._quiet._widened(evidence, shares_draws))
            except rerun_driver.Interrupted:
                outcome = replace(outcome, interrupted=True, failed=True)
        if not outcome.interrupted:
            script = replace(self.script, arguments=self._all_arguments)
            env = _NO_COMPILE | _hash_seed()
            settings = script, self.plan, bool(self.ranks), self.seed, self._offline, env, self.flags
            solo = SoloRuns(*settings, time.monotonic() - began, self.on_wait)
            evidence, reruns = self._with_solo_runs(solo, outcome, evidence, reruns)
            if solo.interrupted.is_set():
                outcome = replace(outcome, interrupted=True, failed=True)
            ending = replace(ending, is_solo_interrupted=solo.interrupted.is_set(), is_out_of_time=solo.is_out_of_time)
        report = judge_all(outcome.report, evidence, ending, reruns, self.plan.ignore, self.seed)
        report = replace(report, isolation=outcome.report.isolation)
        return replace(outcome, report=redact_results(report, self._all_arguments))

    @property
    def _quiet(self) -> "Comparison":
        """This comparison for a further attempt, which shows and sends nothing. Only ``--steps`` needs the audit."""
        plan = replace(self.plan, audits=bool(self.plan.steps))
        return replace(self, plan=plan, on_progress=None, isolation=self._offline)

    def _reruns(self, evidence: Evidence, ending: Ending) -> Reruns:
        """Make the comparisons that change no shape."""
        self.on_wait("one device could not decide; running the script again with each batch divided in two ways")
        reshuffle = rerun_driver.reshuffle(self._launch, self.seed, ending.is_pipelined)
        if len(reshuffle.original) < 2 or not doubts.may_follow_same_batch(evidence, ending):
            return Reruns(reshuffle)
        self.on_wait("repeating both runs, with the same batch on all ranks")
        as_the_ranks = replace(self, one_device_arguments=())
        outcome, evidence, ending = as_the_ranks._attempt(copied=reshuffle.original[0].trained_datasets, **_SILENT)
        if outcome.interrupted:
            raise rerun_driver.Interrupted
        has_followed = ending.reference_finished and not (outcome.failed or evidence.skips or evidence.is_split_by_hand)
        return Reruns(reshuffle, evidence if has_followed else None)

    def _widened(self, evidence: Evidence, shares_draws: bool) -> Evidence | None:
        """Return the evidence of the first steps with half precision computed in float32, or None if none is needed."""
        if not (steps := widened.last_step(evidence)):
            return None
        self.on_wait("the gradients differ a little; repeating the first steps of both runs in float32")
        outcome, evidence, _ = self._attempt(shares_draws, widened_steps=steps, **_SILENT)
        if outcome.interrupted:
            raise rerun_driver.Interrupted
        return evidence

    def _with_solo_runs(
        self, solo: SoloRuns, outcome: Outcome, evidence: Evidence, reruns: Reruns
    ) -> tuple[Evidence, Reruns]:
        """Return the evidence with what takes a solo run: a crash, a divisor, a schedule, and what may be metrics."""
        if not Causes(outcome.report, has_replicas=False).may_explain(Check.CRASH):
            devices = max(self.ranks or 1, self.plan.gpus or 1, evidence.ranks * evidence.replicas)
            evidence = solo_crashes.settled(evidence, devices, solo)
        evidence = solo_counts.settled(evidence, solo)
        if schedules.may_be_by_samples(evidence):
            evidence = solo_schedules.settled(evidence, solo)
        has_time_to_spare = 2 * solo.seconds < solo.budget
        if reruns.same_batch:
            reruns = replace(reruns, same_batch=solo_metrics.settled(reruns.same_batch, solo, has_time_to_spare))
        return solo_metrics.settled(evidence, solo, has_time_to_spare), reruns

    def _launch(self, extra: Extra, shared: Path, stop: threading.Event) -> Outcome:
        """Run the script on several devices in silence, until it ends or ``stop`` is set."""
        with isolated_run(self.isolation, self._shared(shared)) as run:
            return self._on_several_devices(extra, run, _NO_COMPILE, stop=stop, stdin=subprocess.DEVNULL, **_SILENT)

    def _on_several_devices(self, extra: Extra, run: IsolatedRun, env: dict[str, str], **options: Any) -> Outcome:
        return run_job(
            self.script,
            replace(self.plan, extras=(extra,)),
            ranks=self.ranks,
            isolated=run,
            env=env if self.ranks else env | _hash_seed(),
            flags=self.flags,
            on_progress=self.on_progress,
            **options,
        )

    @property
    def _offline(self) -> IsolationOptions:
        """The isolation of every run but the first on several devices. So nothing is sent twice."""
        return replace(self.isolation, allow_network=False)

    @property
    def _all_arguments(self) -> tuple[str, ...]:
        return (*self.script.arguments, *self.one_device_arguments)

    def _attempt(
        self,
        shares_draws: bool = False,
        copied: frozenset[Hashable] | None = None,
        widened_steps: int = 0,
        **streams: Any,
    ) -> tuple[Outcome, Evidence, Ending]:
        """Start both runs once. Return the recorded run's outcome, the evidence, and how the runs ended."""
        stop, stop_ranks = threading.Event(), threading.Event()
        with (
            removed_afterwards(tempfile.mkdtemp(prefix="dpaudit-")) as path,
            isolated_run(self.isolation, self._shared(path)) as recorded_run,
            ThreadPoolExecutor(4) as threads,
        ):
            folder = Folder(Path(path).resolve(), self.seed, shares_draws, copied, widened_steps)
            reference = threads.submit(self._run_reference, folder, recorded_run, stop)
            if widened_steps:
                reference.add_done_callback(lambda _: stop_ranks.set())
            threads.submit(self._show_steps, folder, stop)
            threads.submit(_stop_if_stalled, folder, stop)
            shortage = threads.submit(_stop_if_too_large, folder, stop, stop_ranks)
            try:
                extra = partial(entry_points.in_recorded_process, folder)
                outcome = self._on_several_devices(extra, recorded_run, _variables(folder), stop=stop_ranks, **streams)
                if widened_steps and stop_ranks.is_set():
                    outcome = replace(outcome, interrupted=False)
                folder.put(RANKS_ENDED)
                was_recorded = folder.has("rank-0") or folder.has(REFERENCE_ENDED)
                with signals.forwarded(tuple) as received:
                    while was_recorded and not (reference.done() or outcome.interrupted or received):
                        wait([reference], POLL)
                failure = reference.result() if reference.done() else ""
                if received:
                    outcome = replace(outcome, failed=True, interrupted=True)
            finally:
                folder.put(RANKS_ENDED)
                stop.set()
            if entry := shortage.result():
                outcome = Outcome(Report(not_checked=(entry,), isolation=outcome.report.isolation))
            is_cut = outcome.failed or any(skip.code in _CUT_SHORT for skip in outcome.report.not_checked)
            has_finished = folder.get(STATUS) is Status.FINISHED
            ending = Ending(is_cut, failure, was_recorded, self.plan.gpus, folder.has(PIPELINED), has_finished)
            return outcome, replace(folder.evidence(), crash=folder.crash() if outcome.failed else None), ending

    def _run_reference(self, folder: Folder, recorded_run: IsolatedRun, stop: threading.Event) -> str:
        """Run the script on one device, again if it turns out to accumulate. Return its error, or ""."""
        script, quick = replace(self.script, arguments=self._all_arguments), self.plan.quick
        try:
            if self.isolation.allow_network:
                _wait_for_downloads(recorded_run, folder)
            for accumulates in (False, True):
                folder.put(EVIDENCE, None)
                folder.put(STATUS, None)
                extra = partial(entry_points.in_reference_process, folder, accumulates)
                log = folder.path / "reference-stderr"
                with isolated_run(self._offline, self._shared(folder.path)) as reference_run, open(log, "wb") as errors:
                    outcome = run_job(
                        script,
                        Plan(
                            1 if self.plan.gpus else self.plan.gpus,
                            audits=False,
                            extras=(extra,),
                            quick=replace(quick, leads=False) if isinstance(quick, Jumps) else quick,
                            is_paced=True,
                        ),
                        ranks=1 if self.ranks else None,
                        isolated=reference_run,
                        env=_variables(folder) | _hash_seed(),
                        flags=self.flags,
                        stop=stop,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        stderr=errors,
                    )
                if (refusal := outcome.fatal_refusal) and not (refusal.is_final and folder.count(FOLLOWED)):
                    return refusal.reason
                if stop.is_set() or folder.get(STATUS) is not Status.NEEDS_ACCUMULATION:
                    break
            if stop.is_set() and folder.has(OTHER_RANKS):
                return "" if folder.get(STATUS) is Status.FINISHED else "it waited for its other processes"
            return _why_failed(outcome, log, self._all_arguments) if outcome.failed else ""
        finally:
            folder.put(REFERENCE_ENDED)

    def _show_steps(self, folder: Folder, stop: threading.Event) -> None:
        while self.on_steps and not stop.wait(POLL):
            self.on_steps(folder.count(RECORDED), folder.count(FOLLOWED))


def _wait_for_downloads(recorded_run: IsolatedRun, folder: Folder) -> None:
    """Wait until the recorded run trains, and keep its downloads. The reference has no network, and reads those."""
    folder.wait(lambda: recorded_run.has_begun_training or folder.has(RECORDED), unless=RANKS_ENDED)
    recorded_run.keep_downloads()


def _stop_if_stalled(folder: Folder, stop: threading.Event) -> None:
    """End a reference whose other ranks were ended, once it stands still: it may be waiting for them on a queue."""
    followed, since = 0, time.monotonic()
    while not stop.wait(POLL) and not folder.has(REFERENCE_ENDED):
        has_finished = folder.get(STATUS) is Status.FINISHED
        has_work = has_finished or folder.has(RANKS_ENDED) or folder.count(RECORDED) > followed
        if not (has_work and folder.has(OTHER_RANKS)) or folder.count(FOLLOWED) != followed:
            followed, since = folder.count(FOLLOWED), time.monotonic()
        elif time.monotonic() > since + (STALLED_AT_END if has_finished else STALLED):
            stop.set()


def _stop_if_too_large(folder: Folder, stop: threading.Event, stop_ranks: threading.Event) -> NotChecked | None:
    """End both runs as soon as they cannot fit in this machine's memory, and return the report's entry for that."""
    memory = capacity.machine_memory()
    while not stop.wait(POLL):
        if entry := capacity.shortage(folder, memory):
            stop.set()
            stop_ranks.set()
            return entry
    return None


def _variables(folder: Folder) -> dict[str, str]:
    """Return the environment variables for both runs of an attempt."""
    return _NO_COMPILE | _NO_TF32 if folder.widened_steps else _NO_COMPILE


def _hash_seed() -> dict[str, str]:
    """Return rank 0's PYTHONHASHSEED as an environment variable, so that sets have the same order in both runs."""
    return {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}


def _why_failed(outcome: Outcome, log: Path, script_arguments: Sequence[str]) -> str:
    """Return the reference's error. One that was killed has left none, and its last words are no cause."""
    if outcome.status in (-signals.KILL, 128 + signals.KILL):  # the launcher of --ranks passes it on as a shell does
        return "it was killed, as the system does when memory runs out"
    return _last_error(log, script_arguments) or "it failed"


def _last_error(log: Path, script_arguments: Sequence[str]) -> str:
    """Return the exception at the end of the log's last traceback, with the user's line."""
    text = redact(log.read_text(errors="replace"), script_arguments)
    lines = [line.removeprefix("[rank0]: ") for line in text.splitlines()]
    starts = [index for index, line in enumerate(lines) if line.startswith("Traceback (most recent call last)")]
    if not starts:
        return next((line for line in reversed(lines) if line.strip()), "")[:300]
    lines = lines[starts[-1] + 1 :]
    end = next((index for index, line in enumerate(lines) if not line.startswith(" ")), len(lines))
    places = [line.strip() for line in lines[:end] if line.startswith("  File ")]
    users_places = [
        place for place in places if "site-packages" not in place and f"{os.sep}dpaudit{os.sep}" not in place
    ]
    return f"{''.join(lines[end : end + 1]):.300} ({(users_places or places or ['no line'])[-1]})"
