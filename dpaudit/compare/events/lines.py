"""Finds the line of the script that is running."""

import functools

from dpaudit.core import frames
from dpaudit.report.records import Location

_location = functools.lru_cache(4096)(frames.location)


def here() -> Location | None:
    """Return the innermost line of the user's code on the stack. It is cached, as it is asked for each operation."""
    return _location(frames.current_site())


def calling_owner() -> int:
    """Return whose code has made the running call: ``frames.USER``, ``LIBRARY`` or ``TORCH``; else ``PLUMBING``."""
    owners = (frames.code_owner(frame.f_code.co_filename) for frame in frames.outwards())
    return next((owner for owner in owners if owner != frames.PLUMBING), frames.PLUMBING)


def calling_module() -> str:
    """Return the name of the Python module whose code has made the running call."""
    callers = (frame for frame in frames.outwards() if frames.code_owner(frame.f_code.co_filename) != frames.PLUMBING)
    return next((frame.f_globals.get("__name__", "") for frame in callers), "")


def calling_line() -> Location | None:
    """Return the line that calls a model now, also if it is a library's.

    Under a trainer, a teacher and an evaluated model have the same line of the user's.
    """
    sites = frames.sites(frames.caller(), frames.LIBRARY)
    return frames.location(sites[0]) if sites else None
