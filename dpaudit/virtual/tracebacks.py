"""Keeps dpaudit's frames out of tracebacks and warnings. The function mode stands between the user's line and torch."""

import logging
import sys
import warnings
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, TypeVar

from dpaudit.core import frames
from dpaudit.core.guard import logger
from dpaudit.core.patches import Patch

Error = TypeVar("Error", bound=BaseException)


def chain(error: BaseException | None, context: bool = True) -> Iterator[BaseException]:
    """Yield an exception, then its causes, and with ``context`` those that were being handled meanwhile."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if context else None)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def package_of(frame: FrameType) -> str:
    """Return the top-level package whose code a frame runs."""
    return _module(frame).partition(".")[0]


def is_dpaudits(frame: FrameType) -> bool:
    """Return whether a frame runs dpaudit's code."""
    return package_of(frame) == "dpaudit"


def _is_detour(frame: FrameType) -> bool:
    """Return whether a frame is on the stack only because dpaudit intercepted the call."""
    return is_dpaudits(frame) or _module(frame) == "torch.overrides"


def hide_our_frames(error: Error) -> Error:
    """Remove dpaudit's frames from an error's tracebacks, and return it. They stay if the logger is set to DEBUG."""
    if logger.isEnabledFor(logging.DEBUG):
        return error
    for link in chain(error):
        kept: list[TracebackType] = []
        trace = link.__traceback__
        while trace is not None:
            if _module(trace.tb_frame) == "torch.overrides" and kept:
                kept.pop()  # the function that handed itself to the mode, which then called it again
            if not _is_detour(trace.tb_frame):
                kept.append(trace)
            trace = trace.tb_next
        for entry in reversed(kept):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        link.__traceback__ = trace
    return error


def _at_the_users_line(show: Any) -> Any:
    """Return a replacement for showing warnings, which moves one from dpaudit's line to the user's."""

    def show_warning(warning: Any) -> None:
        place = warning.filename, warning.lineno
        blamed = next(
            (frame for frame in frames.outwards() if (frame.f_code.co_filename, frame.f_lineno) == place), None
        )
        if blamed is None or not _is_detour(blamed) or _is_detour(user := frames.user_frame(sys._getframe())):
            show(warning)
            return
        # Python shows a warning once for each line, and every operation passes through the same line of ours.
        blamed.f_globals.pop("__warningregistry__", None)
        registry = user.f_globals.setdefault("__warningregistry__", {})
        file, line = user.f_code.co_filename, user.f_lineno
        warnings.warn_explicit(warning.message, warning.category, file, line, _module(user), registry)

    return show_warning


def patches() -> Iterator[Patch]:
    """Yield the patch that relocates warnings."""
    yield Patch(warnings, "_showwarnmsg", _at_the_users_line)  # both showing and recording go through it
