"""Finds the user's line, and the module that is running, in a stack or a traceback.

Does not import torch.
"""

import dis
import inspect
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import CodeType, FrameType
from typing import Any, TypeVar

from dpaudit.report.records import Location

Site = tuple[CodeType, int]  # cheap to take; `location` makes it readable

Owner = TypeVar("Owner")

USER, LIBRARY, TORCH, PLUMBING = range(4)  # the lower, the better a place to point at

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMMANDS = os.path.realpath(sysconfig.get_path("scripts")) + os.sep
_STDLIB = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep  # Homebrew names it through a link


@dataclass(frozen=True)
class Spot:
    """A place in a model: the source line, the module's name and the operation."""

    location: Location | None = None
    module: str | None = None
    operation: str = ""


class _LibrarySite(tuple[CodeType, int]):
    """A site in a library, which also knows the line of the model's forward that led there."""

    reached_from: Site


@cache
def code_owner(file: str) -> int:
    """Return whose code a file holds: USER, LIBRARY, TORCH, or PLUMBING for ours and the standard library's."""
    torch_spec = find_spec("torch")
    if torch_spec and torch_spec.origin and file.startswith(os.path.dirname(torch_spec.origin) + os.sep):
        # These lines only pass a call on to the function mode.
        return PLUMBING if os.path.basename(file) in ("overrides.py", "functional.py", "_tensor.py") else TORCH
    if file.startswith((_OURS, "<frozen")):
        return PLUMBING
    real_path = os.path.realpath(file) if os.path.isabs(file) else file
    if real_path.startswith(_COMMANDS):
        return PLUMBING
    if "site-packages" in file or "dist-packages" in file:
        return LIBRARY
    return PLUMBING if real_path.startswith(_STDLIB) else USER


def is_dpaudit_code(file: str) -> bool:
    """Return whether this is a source file of dpaudit itself."""
    return file.startswith(_OURS)


def user_frame(frame: FrameType, stop: FrameType | None = None) -> FrameType:
    """Return the innermost frame of the user's code below ``stop``; failing that a library's, then torch's."""
    best, best_owner = frame, PLUMBING
    current: FrameType | None = frame
    while current is not None and current is not stop and best_owner != USER:
        if (owner := code_owner(current.f_code.co_filename)) < best_owner:
            best, best_owner = current, owner
        current = current.f_back
    return best


def current_site(stop: FrameType | None = None) -> Site:
    """Return the code object and line number that the user's code is at."""
    return site_of(user_frame(sys._getframe(1), stop), stop)


def site_of(frame: FrameType, stop: FrameType | None = None) -> Site:
    """Return a frame's site. The model's line that led to a library's is looked for below ``stop``."""
    site = frame.f_code, frame.f_lineno
    if code_owner(frame.f_code.co_filename) != LIBRARY:
        return site
    forwards = [(outer.f_code, outer.f_lineno) for outer in outwards(frame, stop) if outer.f_code.co_name == "forward"]
    return _with_models_line(site, reversed(forwards))


def _with_models_line(site: Site, outermost_first: Iterable[Site]) -> Site:
    """Return a library's site together with the line of the outermost ``forward`` that is not torch's."""
    forwards = (outer for outer in outermost_first if outer[0].co_name == "forward")
    models_line = next((outer for outer in forwards if code_owner(outer[0].co_filename) < TORCH), site)
    if models_line == site or code_owner(site[0].co_filename) != LIBRARY:
        return site
    library_site = _LibrarySite(site)
    library_site.reached_from = models_line
    return library_site


def error_site(error: BaseException) -> Site | None:
    """Return the innermost line of the user's code that an exception passed through."""
    stack = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    site = _best_site(stack)
    return site and _with_models_line(site, stack)


def _best_site(outermost_first: Iterable[Site]) -> Site | None:
    return min(reversed(list(outermost_first)), key=lambda site: code_owner(site[0].co_filename), default=None)


def location(site: Site | None) -> Location | None:
    """Return a site with its file name and source text, or None if it is only plumbing."""
    if site is None or code_owner(site[0].co_filename) == PLUMBING:
        return None
    code, line = site
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    outer = location(getattr(site, "reached_from", None))
    reached_from = "" if outer is None else f"{outer}: {outer.source}".removesuffix(": ")
    file = os.path.normpath(code.co_filename)  # Python keeps the dots of `python ./train.py`
    return Location(file, line, function, linecache.getline(code.co_filename, line).strip(), reached_from)


def here() -> Location | None:
    """Return the line that the user's code is at."""
    return location(current_site())


def outwards(start: FrameType | None = None, stop: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames from ``start``, by default the caller's, up to but not including ``stop``."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def caller() -> FrameType:
    """Return the frame that called into dpaudit."""
    return next(frame for frame in outwards() if not frame.f_code.co_filename.startswith(_OURS))


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a function's local variables, or else the module's global ones.

    A module's ``f_locals`` is left alone. With a comprehension in the module, Python 3.12 may give a copy, and under a
    trace function it then overwrites the comprehension's variable with the global of that name (CPython issue 130809).
    """
    return frame.f_locals if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_globals


def is_in_for_statement() -> bool:
    """Return whether a ``for`` statement is waiting for the item that is now being made, and not a call of ``next``.

    Generators and iterators that only pass the item on are looked past.
    """
    for frame in outwards():
        code = frame.f_code
        passes_on = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"
        if code_owner(code.co_filename) <= LIBRARY and not passes_on:
            # A frame that has entered a generator may stand in the cache that follows its instruction.
            names = (dis.opname[opcode] for opcode in code.co_code[frame.f_lasti :: -2])
            return next(name for name in names if name != "CACHE") == "FOR_ITER"
    return False


def methods(stack: Iterable[FrameType], cls: type[Owner]) -> Iterator[tuple[Owner, FrameType]]:
    """Yield (instance, frame) for the frames that run a method, other than ``__init__``, of a ``cls``."""
    for frame in stack:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and code.co_name != "__init__" and not code.co_filename.startswith(_OURS):
            owner: Any = frame.f_locals.get("self")
            if issubclass(type(owner), cls):
                yield owner, frame


def sites(frame: FrameType | None, worst: int = USER) -> tuple[Site, ...]:
    """Return the user's lines in a stack, innermost first; failing any, a library's."""
    stack = outwards(frame) if frame else ()
    stack_sites = tuple(
        (outer.f_code, outer.f_lineno) for outer in stack if code_owner(outer.f_code.co_filename) <= worst
    )
    return stack_sites if stack_sites or worst != USER else sites(frame, LIBRARY)


def stack_of(thread: int) -> tuple[Site, ...]:
    """Return the user's lines in a thread's stack.

    On a GPU, hooks run in autograd's own threads while the user's thread waits in backward.
    """
    return sites(sys._getframe(1) if thread == threading.get_ident() else sys._current_frames().get(thread))


def locations(stack: tuple[Site, ...]) -> tuple[Location, ...]:
    """Return the readable locations of a stack's sites."""
    return tuple(filter(None, map(location, stack)))
