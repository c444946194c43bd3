"""Observes the files that a script creates or overwrites."""

import builtins
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from dpaudit.core import frames, old_pathlib
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched

__tracebackhide__ = True


def _is_torchs_own() -> bool:
    """Return whether torch itself, and not the script or a library, is opening the file."""
    owners = (frames.code_owner(frame.f_code.co_filename) for frame in frames.outwards())
    return next((owner for owner in owners if owner != frames.PLUMBING), None) == frames.TORCH


def _reaching_pathlib(function_name: str) -> list[Patch]:
    """Return the patch, if one is needed, by which pathlib calls the patched function of this name."""
    lookups = (lookup for lookup in old_pathlib.late_lookups() if lookup[1] == function_name)
    return [Patch(owner, name, lambda _, late=late: late) for owner, name, late in lookups]  # type: ignore[misc]


def observing_files(listener: Callable[[str, object], object]) -> patched:
    """Tell ``listener`` the path of each file that ``open(..., "w")`` or ``torch.save`` creates or overwrites.

    It also gets the object that ``torch.save`` wrote, or else None.
    """

    def tell(file: Any, saved: object = None) -> None:
        if isinstance(file, str | bytes | os.PathLike) and not torch.compiler.is_compiling():
            listener(os.fsdecode(file), saved)

    def opening(original: Any) -> Any:
        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            stream = original(file, mode, *args, **kwargs)
            if "w" in mode and not _is_torchs_own():
                tell(file)
            return stream

        return open_file

    def saving(original: Any) -> Any:
        def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            original(obj, f, *args, **kwargs)
            tell(f, obj)

        return save

    patches = [Patch(builtins, "open", opening), Patch(io, "open", opening), Patch(torch, "save", saving)]
    return patched([*patches, *_reaching_pathlib("open")])


def observing_locked_removals(listener: Callable[[str], object]) -> patched:
    """Tell ``listener`` the path of each file that this process removes while it holds an exclusive file lock."""
    if sys.platform == "win32":
        return patched([])
    import fcntl

    locks: dict[int, os.stat_result] = {}  # by descriptor

    def locked(result: Any, file: Any, operation: int, *unused: Any) -> None:
        descriptor = file if isinstance(file, int) else file.fileno()
        locks.pop(descriptor, None)
        if operation & fcntl.LOCK_EX:
            locks[descriptor] = os.fstat(descriptor)

    def is_held(descriptor: int, status: os.stat_result) -> bool:
        with suppress(OSError):  # closing the descriptor gives up the lock
            return os.path.samestat(os.fstat(descriptor), status)
        return False

    def removed(result: Any, path: Any, *unused: Any, **options: Any) -> None:
        if options.get("dir_fd") is None and any(is_held(*lock) for lock in list(locks.items())):
            listener(os.fsdecode(path))

    patches = [Patch(fcntl, name, notifying(after=locked)) for name in ("flock", "lockf")]
    patches += (Patch(os, name, notifying(after=removed)) for name in ("remove", "unlink"))
    return patched([*patches, *_reaching_pathlib("unlink")])
