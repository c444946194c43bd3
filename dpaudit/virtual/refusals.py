"""What becomes of a refusal: it counts against the script, unless the script catches it and computes on."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

from dpaudit.core import frames
from dpaudit.core.torch_private import data_parallel as private_data_parallel
from dpaudit.report.records import Finding, Location, NotChecked
from dpaudit.virtual import tracebacks
from dpaudit.virtual.machine import REFUSAL, Entry

__tracebackhide__ = True

Refusal = Finding | NotChecked  # what CUDA refuses, or what the virtual GPUs cannot emulate


class Recorder(Protocol):
    """The part of a session that takes refusals."""

    def record(self, findings: list[Finding]) -> object: ...

    def note(self, *skips: NotChecked) -> None: ...

    def withdraw(self, *entries: Refusal) -> None: ...


class Refusals:
    """One thread's. Each is recorded at once, as the process may not live to say more."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.open: list[Refusal] = []
        self._handled_mixes: set[Location | None] = set()

    def raised(self, error: BaseException, refusal: Refusal, is_often_caught: bool = False) -> None:
        setattr(error, REFUSAL, refusal)
        if not is_often_caught:
            self.open.append(refusal)
            self._record(refusal)

    def went_on(self) -> None:
        """An operation has run. dpaudit's own say nothing about the script."""
        modules = (frame.f_globals.get("__name__", "") for frame in frames.outwards())
        caller = next((name for name in modules if not name.startswith(("dpaudit.virtual.", "torch."))), "")
        while self.open and not caller.startswith("dpaudit."):
            refusal = self.open.pop()
            if self._is_only_skipped(refusal):
                self.recorder.withdraw(_as_handled(refusal))
            else:
                self.recorder.withdraw(refusal)
                self._record(_as_handled(refusal))

    def _is_only_skipped(self, refusal: Refusal) -> bool:
        """A loop that drops the batch on any RuntimeError mixes devices again, and its handler computes nothing."""
        if not isinstance(refusal, Finding) or refusal.rule != "foreign-tensor":
            return False
        is_repeated = refusal.location in self._handled_mixes
        self._handled_mixes.add(refusal.location)
        return is_repeated and not hasattr(sys.exc_info()[1], REFUSAL)

    def escaped(self, error: BaseException | None) -> None:
        """It was not handled after all, though some cleaning up may have run on its way out."""
        if refusal := _behind(error):
            self.recorder.withdraw(_as_handled(refusal))
            self._record(refusal)

    def _record(self, refusal: Refusal) -> None:
        if isinstance(refusal, Finding):
            self.recorder.record([refusal])
        else:
            self.recorder.note(refusal)


def _as_handled(refusal: Refusal) -> Refusal:
    if isinstance(refusal, NotChecked):
        return replace(refusal, reason="virtual GPUs cannot emulate it, and the script went on without", kind="limit")
    return replace(refusal, severity="info", notes=(*refusal.notes, "the script caught the error and went on"))


def _behind(error: BaseException | None) -> Refusal | None:
    return next((vars(one)[REFUSAL] for one in tracebacks.chain(error, context=False) if REFUSAL in vars(one)), None)


def _wrap(gpus: Any, original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """torch brings an exception out of a replica or a loader's worker as text."""
    if (error := sys.exc_info()[1]) is not None and gpus.is_strict:
        setattr(wrapper, REFUSAL, _behind(error))
        if not args and "exc_info" not in kwargs:
            kwargs["exc_info"] = type(error), error, tracebacks.hide_our_frames(error).__traceback__
    original(wrapper, *args, **kwargs)


def _reraise(gpus: Any, original: Any, wrapper: Any) -> None:
    try:
        original(wrapper)
    except Exception as error:
        if gpus.is_strict and (refusal := getattr(wrapper, REFUSAL, None)):
            if isinstance(refusal, Finding) and not _is_the_users(refusal):
                gpus.refusals.recorder.withdraw(refusal)
                refusal = replace(refusal, location=frames.here())
            gpus.refusals.raised(error, refusal)
        raise


def _is_the_users(finding: Finding) -> bool:
    """A thread that runs only torch's own layers has no line of the user's."""
    return finding.location is not None and frames.code_owner(finding.location.file) < frames.TORCH


def entries() -> Iterator[Entry]:
    yield private_data_parallel.ExceptionWrapper, "__init__", _wrap
    yield private_data_parallel.ExceptionWrapper, "reraise", _reraise
