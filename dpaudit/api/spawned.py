"""Carries a watch into the processes that ``torch.multiprocessing.spawn`` starts, and their reports back."""

import functools
import importlib
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.multiprocessing

from dpaudit.api.options import Ignore
from dpaudit.api.session import Session
from dpaudit.core.patches import Patch, patched
from dpaudit.distributed.job import is_reporter
from dpaudit.report.records import Finding
from dpaudit.report.report import Report

Watch = Callable[[Session], AbstractContextManager[Any]]  # must pickle

_spawn_module = importlib.import_module("torch.multiprocessing.spawn")  # hidden behind the function of that name


@contextmanager
def watch_spawned(session: Session, watch: Watch, steps: int | None) -> Iterator[None]:
    folders: list[Path] = []

    def collect() -> list[Finding]:
        return [new for folder in folders for file in sorted(folder.glob("*.json")) for new in _merge(file, session)]

    def watching(original: Any) -> Any:
        @functools.wraps(original)
        def start_processes(fn: Any, *args: Any, **kwargs: Any) -> Any:
            folders.append(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dpaudit-"))))
            child = functools.partial(_child, fn, watch, session.ignore, steps, folders[-1])
            context = original(child, *args, **kwargs)
            session.announce(collect())
            return context

        return start_processes

    with ExitStack() as stack:
        owners = (torch.multiprocessing, _spawn_module)
        stack.enter_context(patched(Patch(owner, "start_processes", watching) for owner in owners))
        try:
            yield
        finally:
            collect()


def _merge(file: Path, session: Session) -> list[Finding]:
    report = Report.from_json(file.read_bytes())
    for position, call in enumerate(report.calls):
        session.put_call((file, position), call)
    session.note(*report.not_checked)
    return session.record(report.findings)


def _child(fn: Any, watch: Watch, ignore: Ignore, steps: int | None, folder: Path, *args: Any) -> Any:
    session, saving, calls = Session(), threading.RLock(), itertools.count(1)
    session.ignore = ignore

    def save() -> None:
        if is_reporter():
            with saving:
                draft = folder / f"{os.getpid()}.tmp"
                draft.write_text(session.report().to_json(), encoding="utf-8")
                draft.replace(draft.with_suffix(".json"))

    def count_call() -> None:
        if steps and next(calls) >= steps:
            raise SystemExit

    session.on_call.append(count_call)
    session.on_change.append(save)  # torch kills the other processes when one fails
    try:
        with watch(session):
            return fn(*args)
    finally:
        save()
