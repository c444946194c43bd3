"""Finds the user's line in a stack or a traceback. Does not import torch."""

import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from types import CodeType, FrameType

from dpaudit.report.records import Location

Site = tuple[CodeType, int]  # cheap to take; `location` makes it readable

USER, LIBRARY, TORCH, PLUMBING = range(4)  # the lower, the better a place to point at

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMMANDS = sysconfig.get_path("scripts") + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


@cache
def code_owner(file: str) -> int:
    torch_spec = find_spec("torch")
    if torch_spec and torch_spec.origin and file.startswith(os.path.dirname(torch_spec.origin) + os.sep):
        # These lines only pass a call on to the function mode.
        return PLUMBING if os.path.basename(file) in ("overrides.py", "functional.py", "_tensor.py") else TORCH
    if file.startswith((_OURS, _COMMANDS, "<frozen")):
        return PLUMBING
    if "site-packages" in file or "dist-packages" in file:
        return LIBRARY
    return PLUMBING if file.startswith(_STDLIB) else USER


def user_frame(frame: FrameType, stop: FrameType | None = None) -> FrameType:
    """The innermost frame of the user's code below ``stop``; failing that a library's, then torch's."""
    best, best_owner = frame, PLUMBING
    current: FrameType | None = frame
    while current is not None and current is not stop and best_owner != USER:
        if (found := code_owner(current.f_code.co_filename)) < best_owner:
            best, best_owner = current, found
        current = current.f_back
    return best


def current_site(stop: FrameType | None = None) -> Site:
    frame = user_frame(sys._getframe(1), stop)
    return frame.f_code, frame.f_lineno


def error_site(error: BaseException) -> Site | None:
    """The innermost line of the user's code that an exception passed through."""
    return _best_site((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))


def _best_site(outermost_first: Iterable[Site]) -> Site | None:
    return min(reversed(list(outermost_first)), key=lambda site: code_owner(site[0].co_filename), default=None)


def location(site: Site | None) -> Location | None:
    if site is None or code_owner(site[0].co_filename) == PLUMBING:
        return None
    code, line = site
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return Location(code.co_filename, line, function, linecache.getline(code.co_filename, line).strip())


def here() -> Location | None:
    return location(current_site())
