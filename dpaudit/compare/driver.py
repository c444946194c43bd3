"""Starts the two runs side by side, and makes one report of them. Does not import torch."""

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
from dpaudit.compare.evidence import CHANCE, Evidence
from dpaudit.compare.folder import EVIDENCE, FOLLOWED, PIPELINED, RANKS_ENDED, RECORDED, REFERENCE_ENDED, Folder, Way
from dpaudit.compare.rules.verdict import Ending, judge
from dpaudit.processes import signals
from dpaudit.processes.isolation import private_view
from dpaudit.processes.plan import Plan, Script
from dpaudit.processes.supervisor import Outcome, run_job

POLL = 0.2  # seconds

_CLEANER = """
import shutil, sys, time
sys.stdin.read()
for _ in range(30):  # a process that is still ending may make it again
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    time.sleep(1)
"""
_SILENT: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# Compiled code draws its random numbers out of sight.
_BOTH = {"TORCH_COMPILE_DISABLE": "1"}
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
    script: Script
    plan: Plan
    ranks: int | None = None
    one_device_arguments: tuple[str, ...] = ()
    flags: Sequence[str] = ()  # Python's
    on_progress: Callable[[Outcome], None] | None = None
    on_steps: Callable[[int, int], None] | None = None  # how far the two runs are

    def run(self) -> Outcome:
        seed = secrets.randbits(31)
        outcome, evidence, ending = self._attempt(seed, shares_chance=False)
        if CHANCE in evidence.unequal and evidence.ranks > 1 and not (outcome.failed or outcome.interrupted):
            # One device has one mixup ratio where each rank has its own. The first run has given the audit's findings.
            quiet = replace(self, plan=replace(self.plan, audits=bool(self.plan.steps)), on_progress=None)
            again, shared, its_ending = quiet._attempt(seed, shares_chance=True, **_SILENT)
            if not again.failed:
                evidence, ending = replace(shared, shared_draws=evidence.shared_draws), its_ending
            outcome = replace(outcome, interrupted=again.interrupted, failed=again.interrupted)
        return replace(outcome, report=judge(outcome.report, evidence, ending, self.plan.ignore))

    def _attempt(self, seed: int, shares_chance: bool, **streams: Any) -> tuple[Outcome, Evidence, Ending]:
        stop = threading.Event()
        with _temporary_folder() as path, ThreadPoolExecutor(2) as threads:
            folder = Folder(Path(path), seed, shares_chance)
            reference = threads.submit(self._reference, folder, stop)
            threads.submit(self._show_steps, folder, stop)
            try:
                view, environment = _private(folder, "many")
                extra = partial(entry_points.on_many, folder, view, private_view.shared_places(folder.path))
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
            ending = Ending(is_cut, failure, was_recorded, self.plan.gpus, folder.has(PIPELINED))
            return outcome, folder.evidence(), ending

    def _reference(self, folder: Folder, stop: threading.Event) -> str:
        """Why it failed, if it did."""
        script = replace(self.script, arguments=(*self.script.arguments, *self.one_device_arguments))
        try:
            ways = [Way()]
            for attempt, way in enumerate(ways):
                folder.put(EVIDENCE, None)
                view, environment = _private(folder, f"one-{attempt}")
                extra = partial(entry_points.on_one, folder, view, private_view.shared_places(folder.path), way)
                environment |= _NO_TRACKERS | _hash_seed() | {"MLFLOW_TRACKING_URI": f"sqlite:///{view}/mlflow.db"}
                with open(log := view / "errors", "wb") as errors:
                    outcome = run_job(
                        script,
                        Plan(self.plan.gpus and 1, audits=False, extras=(extra,), quick=self.plan.quick, is_paced=True),
                        ranks=self.ranks and 1,
                        env=environment,
                        flags=self.flags,
                        stop=stop,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        stderr=errors,
                    )
                evidence = folder.evidence()
                if stop.is_set() or folder.get(FOLLOWED):
                    break
                if evidence.must_deal and not way.deals:
                    ways[attempt + 1 :] = [replace(way, deals=True, batch_sizes=())]
                elif evidence.finished:
                    break
                elif outcome.failed and way == Way() and evidence.enlarged and len(evidence.batch_sizes) > 1:
                    ways.append(Way(batch_sizes=evidence.batch_sizes))
                elif way == Way() and not (evidence.batch_sizes or folder.has(PIPELINED)):
                    ways += self._pretences()
            return _last_error(log) or "it failed" if outcome.failed else ""
        finally:
            folder.put(REFERENCE_ENDED)

    def _pretences(self) -> list[Way]:
        """The smaller first: a script that is told of several ranks may also divide by their number."""
        gpus, ranks = self.plan.gpus or 0, self.ranks or 0
        return [Way(gpus=gpus)] * (gpus > 1) + [Way(gpus=gpus or ranks, ranks=ranks)] * (ranks > 1)

    def _show_steps(self, folder: Folder, stop: threading.Event) -> None:
        while self.on_steps and not stop.wait(POLL):
            self.on_steps(folder.get(RECORDED, 0), folder.get(FOLLOWED, 0))


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """It holds the user's data. If this process is killed, another sees its pipe close, and removes the folder."""
    with tempfile.TemporaryDirectory(prefix="dpaudit-", ignore_cleanup_errors=True) as path:
        command = [sys.executable, "-I", "-S", "-c", _CLEANER, path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **_SILENT) as cleaner:
            try:
                yield path
            finally:
                cleaner.kill()


def _private(folder: Folder, name: str) -> tuple[Path, dict[str, str]]:
    (view := folder.path / name).mkdir()
    return view, _BOTH | {"TMPDIR": str(view)}


def _hash_seed() -> dict[str, str]:
    """The first rank's, so that sets are in the same order."""
    return {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}


def _last_error(log: Path) -> str:
    """The exception at the end of the last traceback, with its line."""
    lines = [line.removeprefix("[rank0]: ") for line in log.read_text(errors="replace").splitlines()]
    starts = [at for at, line in enumerate(lines) if line.startswith("Traceback (most recent call last)")]
    if not starts:
        return next((line for line in reversed(lines) if line.strip()), "")[:300]
    lines = lines[starts[-1] + 1 :]
    end = next((at for at, line in enumerate(lines) if not line.startswith(" ")), len(lines))
    places = [line.strip() for line in lines[:end] if line.startswith("  File ")]
    own = [place for place in places if "site-packages" not in place and f"{os.sep}dpaudit{os.sep}" not in place]
    return f"{''.join(lines[end : end + 1]):.300} ({(own or places or ['no line'])[-1]})"
