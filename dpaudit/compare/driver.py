"""Starts the recorded run and the reference side by side, and makes one report of them. Does not import torch."""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.compare import entry_points
from dpaudit.compare.evidence import Evidence, Unequal
from dpaudit.compare.folder import (
    EVIDENCE,
    FOLLOWED,
    PIPELINED,
    RANKS_ENDED,
    RECORDED,
    REFERENCE_ENDED,
    STATUS,
    Folder,
    Status,
    Strategy,
)
from dpaudit.compare.rules.verdict import Ending, judge
from dpaudit.processes import signals
from dpaudit.processes.isolation import private_view
from dpaudit.processes.plan import Plan, Script
from dpaudit.processes.supervisor import Outcome, run_job
from dpaudit.report import skip_codes

POLL = 0.2  # seconds

_CLEANER = """
import shutil, sys, time
sys.stdin.read()
for _ in range(30):  # a process that is still ending may make it again
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    time.sleep(1)
"""
_CUT_SHORT = skip_codes.SCRIPT_CUT_SHORT, skip_codes.PROCESS_CUT_SHORT
_SILENT: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# Compiled code draws its random numbers out of sight.
_NO_COMPILE = {"TORCH_COMPILE_DISABLE": "1"}
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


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

    def run(self) -> Outcome:
        """Run the script on several devices and on one, and return the outcome with the judged report."""
        seed = secrets.randbits(31)
        outcome, evidence, ending = self._attempt(seed, shares_draws=False)
        if (
            Unequal.RANDOM_DRAWS in evidence.unequal
            and evidence.ranks > 1
            and not (outcome.failed or outcome.interrupted)
        ):
            # One device has one mixup ratio where each rank has its own. The first run has given the audit's findings.
            quiet = replace(self, plan=replace(self.plan, audits=bool(self.plan.steps)), on_progress=None)
            second_outcome, second_evidence, second_ending = quiet._attempt(seed, shares_draws=True, **_SILENT)
            if not second_outcome.failed:
                evidence, ending = replace(second_evidence, shared_draws=evidence.shared_draws), second_ending
            outcome = replace(outcome, interrupted=second_outcome.interrupted, failed=second_outcome.interrupted)
        return replace(outcome, report=judge(outcome.report, evidence, ending, self.plan.ignore))

    def _attempt(self, seed: int, shares_draws: bool, **streams: Any) -> tuple[Outcome, Evidence, Ending]:
        """Start both runs once. Return the recorded run's outcome, the evidence, and how the runs ended."""
        stop = threading.Event()
        with _temporary_folder() as path, ThreadPoolExecutor(2) as threads:
            folder = Folder(Path(path), seed, shares_draws)
            reference = threads.submit(self._run_reference, folder, stop)
            threads.submit(self._show_steps, folder, stop)
            try:
                view, environment = _private_folder(folder, "many")
                extra = partial(entry_points.in_recorded_process, folder, view, private_view.shared_places(folder.path))
                if not self.ranks:
                    environment |= _hash_seed()
                outcome = run_job(
                    self.script,
                    replace(self.plan, extras=(extra,)),
                    ranks=self.ranks,
                    env=environment,
                    flags=self.flags,
                    on_progress=self.on_progress,
                    **streams,
                )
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
            is_cut = outcome.failed or any(skip.what.startswith("the rest of") for skip in outcome.report.not_checked)
            has_finished = folder.get(STATUS) is Status.FINISHED
            ending = Ending(is_cut, failure, was_recorded, self.plan.gpus, folder.has(PIPELINED), has_finished)
            return outcome, folder.evidence(), ending

    def _run_reference(self, folder: Folder, stop: threading.Event) -> str:
        """Run the script on one device, again with another strategy if need be. Return its error, or ""."""
        script = replace(self.script, arguments=(*self.script.arguments, *self.one_device_arguments))
        try:
            strategies = [Strategy()]
            for attempt, strategy in enumerate(strategies):
                folder.put(EVIDENCE, None)
                folder.put(STATUS, None)
                view, environment = _private_folder(folder, f"one-{attempt}")
                extra = partial(
                    entry_points.in_reference_process, folder, view, private_view.shared_places(folder.path), strategy
                )
                environment |= _NO_TRACKERS | _hash_seed() | {"MLFLOW_TRACKING_URI": f"sqlite:///{view}/mlflow.db"}
                with open(log := view / "errors", "wb") as errors:
                    outcome = run_job(
                        script,
                        Plan(
                            1 if self.plan.gpus else self.plan.gpus,
                            audits=False,
                            extras=(extra,),
                            quick=self.plan.quick,
                            is_paced=True,
                        ),
                        ranks=1 if self.ranks else None,
                        env=environment,
                        flags=self.flags,
                        stop=stop,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        stderr=errors,
                    )
                evidence, status = folder.evidence(), folder.get(STATUS)
                if stop.is_set() or folder.get(FOLLOWED):
                    break
                if status is Status.NEEDS_ACCUMULATION:
                    strategies[attempt + 1 :] = [replace(strategy, accumulates=True, batch_sizes=())]
                elif status is Status.FINISHED:
                    break
                elif outcome.failed and strategy == Strategy() and evidence.enlarged and len(evidence.batch_sizes) > 1:
                    strategies.append(Strategy(batch_sizes=evidence.batch_sizes))
                elif strategy == Strategy() and not (evidence.batch_sizes or folder.has(PIPELINED)):
                    strategies += self._fake_counts()
            return (_last_error(log) or "it failed") if outcome.failed else ""
        finally:
            folder.put(REFERENCE_ENDED)

    def _fake_counts(self) -> list[Strategy]:
        """Return the strategies for a script that refuses to run on one device.

        The smaller lie comes first: a script that is told of several ranks may also divide by their number.
        """
        gpus, ranks = self.plan.gpus or 0, self.ranks or 0
        strategies = []
        if gpus > 1:
            strategies.append(Strategy(gpus=gpus))
        if ranks > 1:
            strategies.append(Strategy(gpus=gpus or ranks, ranks=ranks))
        return strategies

    def _show_steps(self, folder: Folder, stop: threading.Event) -> None:
        while self.on_steps and not stop.wait(POLL):
            self.on_steps(folder.get(RECORDED, 0), folder.get(FOLLOWED, 0))


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """Make a folder that is removed even if this process is killed, since it holds the user's data.

    A helper process sees its pipe close, and removes it.
    """
    with tempfile.TemporaryDirectory(prefix="dpaudit-", ignore_cleanup_errors=True) as path:
        command = [sys.executable, "-I", "-S", "-c", _CLEANER, path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **_SILENT) as cleaner:
            try:
                yield path
            finally:
                cleaner.kill()


def _private_folder(folder: Folder, name: str) -> tuple[Path, dict[str, str]]:
    """Make the folder that takes one run's writes. Return it, and that run's environment variables."""
    (view := folder.path / name).mkdir()
    return view, _NO_COMPILE | {"TMPDIR": str(view)}


def _hash_seed() -> dict[str, str]:
    """Return rank 0's PYTHONHASHSEED as an environment variable, so that sets have the same order in both runs."""
    return {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}


def _last_error(log: Path) -> str:
    """Return the exception at the end of the log's last traceback, with the user's line."""
    lines = [line.removeprefix("[rank0]: ") for line in log.read_text(errors="replace").splitlines()]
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
