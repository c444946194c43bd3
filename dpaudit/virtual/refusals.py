"""Records the errors that virtual GPUs raise. One counts against the script unless it catches it and computes on."""

import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch

from dpaudit.core import frames
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import data_parallel as private_data_parallel
from dpaudit.report.records import Finding, Location, NotChecked
from dpaudit.virtual import tracebacks
from dpaudit.virtual.machine import REFUSAL, EmulatedCall

__tracebackhide__ = True

Refusal = Finding | NotChecked  # what CUDA refuses, or what the virtual GPUs cannot emulate

_THIS_FOLDER = os.path.dirname(__file__) + os.sep


class Recorder(Protocol):
    """The part of a session that takes refusals."""

    def record(self, findings: list[Finding]) -> object: ...

    def note(self, *skips: NotChecked) -> None: ...

    def withdraw(self, *refusals: Refusal) -> None: ...


class Refusals:
    """The refusals of one thread. Each is recorded at once, since the process may die, and downgraded if handled."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.pending: list[Refusal] = []
        self._caught: set[tuple[Location | None, str]] = set()  # by line and message
        self._until_backward: list[Finding] | None = []  # those that count unless one comes; None once one has

    def raised(self, error: BaseException, refusal: Refusal, is_often_caught: bool = False) -> None:
        """Attach a refusal to the error that is about to be raised. One that ``is_often_caught`` waits to escape."""
        setattr(error, REFUSAL, refusal)
        if not is_often_caught:
            self.pending.append(refusal)
            self._record(refusal)

    def script_continued(self) -> None:
        """Downgrade the pending refusals, because the script has run another operation since."""
        if _is_dpaudits_operation():
            return
        while self.pending:
            refusal = self.pending.pop()
            if self._is_only_skipped(refusal):
                self._restore(refusal)
            else:
                self._downgrade(refusal)

    def backward_ended(self) -> None:
        """Downgrade the refusals that seemed to keep the script from training."""
        refusals, self._until_backward = self._until_backward or [], None
        for refusal in refusals:
            self._downgrade(refusal)

    def _downgrade(self, refusal: Refusal) -> None:
        self.recorder.withdraw(refusal)
        self._record(_as_handled(refusal))

    def _restore(self, refusal: Refusal) -> None:
        self.recorder.withdraw(_as_handled(refusal))
        self._record(refusal)

    def _is_only_skipped(self, refusal: Refusal) -> bool:
        """Return whether the script only skips the work that was refused, which is no way of handling it.

        A loop that drops the batch on any RuntimeError is refused again, and its handler computes nothing. A missing
        kernel may also have its fallback after the handler, so that counts only in a script that gets to no backward.
        """
        if not isinstance(refusal, Finding):
            return False
        is_repeated = (key := (refusal.location, refusal.message)) in self._caught
        self._caught.add(key)
        if not is_repeated or hasattr(sys.exc_info()[1], REFUSAL):
            return False
        if refusal.rule == "foreign-tensor":
            return True
        may_train = torch.is_grad_enabled() and threading.current_thread() is threading.main_thread()
        if self._until_backward is None or not may_train:
            return False
        self._until_backward += [] if refusal in self._until_backward else [refusal]
        return True

    def escaped(self, error: BaseException | None) -> None:
        """Restore the refusal behind an error that was not handled after all, though cleanup code ran meanwhile."""
        if refusal := behind(error):
            setattr(error, REFUSAL, refusal)  # it may be on a cause
            self._restore(refusal)

    def _record(self, refusal: Refusal) -> None:
        if isinstance(refusal, Finding):
            self.recorder.record([refusal])
        else:
            self.recorder.note(refusal)


def _is_dpaudits_operation() -> bool:
    """Return whether dpaudit's own code, such as a check, called the running operation, and not the script."""
    for frame in frames.outwards():
        is_passing_on = frame.f_code.co_filename.startswith(_THIS_FOLDER) or tracebacks.package_of(frame) == "torch"
        if not is_passing_on:
            return tracebacks.is_dpaudits(frame)
    return False


def _as_handled(refusal: Refusal) -> Refusal:
    """Return the form that a refusal takes in the report if the script caught the error and went on."""
    if isinstance(refusal, NotChecked):
        return replace(refusal, reason="virtual GPUs cannot emulate it, and the script went on without", kind="limit")
    return replace(refusal, severity="info", notes=(*refusal.notes, "the script caught the error and went on"))


def behind(error: BaseException | None) -> Refusal | None:
    """Return the refusal that is attached to an error or to one of its causes, or None."""
    return next(
        (vars(cause)[REFUSAL] for cause in tracebacks.chain(error, context=False) if REFUSAL in vars(cause)), None
    )


def _wrap(gpus: Any, original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Initialize an ``ExceptionWrapper`` and keep the refusal on it.

    torch brings an exception out of a replica or a loader's worker as text.
    """
    if (error := sys.exc_info()[1]) is not None and gpus.is_strict:
        gpus.explain(error)
        setattr(wrapper, REFUSAL, behind(error))
        if not args and "exc_info" not in kwargs:
            kwargs["exc_info"] = type(error), error, tracebacks.hide_our_frames(error).__traceback__
    original(wrapper, *args, **kwargs)


def _reraise(gpus: Any, original: Any, wrapper: Any) -> None:
    """Raise a wrapped exception again with its refusal attached, at the caller's line if it had none of the user's."""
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
    """Return whether a finding points outside torch. In a thread that runs only torch's layers it does not."""
    return finding.location is not None and frames.code_owner(finding.location.file) < frames.TORCH


def _run_backward(gpus: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if gpus.is_strict:
        gpus.refusals.backward_ended()
    return result


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the emulations that carry a refusal out of a replica or a DataLoader worker, and that see a backward."""
    yield *private_autograd.RUN_BACKWARD, _run_backward
    yield private_data_parallel.ExceptionWrapper, "__init__", _wrap
    yield private_data_parallel.ExceptionWrapper, "reraise", _reraise
