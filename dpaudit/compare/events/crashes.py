"""Notes the exception that ends a process of the recorded run, with what it shows of its cause."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from types import FrameType
from typing import Any

import torch.distributed as dist

from dpaudit.compare.evidence import Crash
from dpaudit.compare.folder import CRASH, Folder
from dpaudit.core import frames
from dpaudit.core.session import Session
from dpaudit.core.unwrapping import unwrap
from dpaudit.report import wording

__tracebackhide__ = True

_PREFIX = "module."  # that DataParallel and DDP add to each name


@contextmanager
def noting_crashes(folder: Folder, session: Session) -> Iterator[None]:
    """Put an exception that leaves the block in the folder."""
    try:
        yield
    except Exception as error:
        with session.guarded("the cause of the script's error"):
            folder.put(f"{CRASH}{os.getpid()}", _describe(error))
        raise


def _describe(error: Exception) -> Crash:
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_of_torch_distributed = (frame.f_code.co_filename.startswith(os.path.dirname(dist.__file__)) for frame in stack)
    return Crash(
        error=wording.error(error),
        location=frames.location(frames.error_site(error)),
        time=time.time(),
        is_in_collective=any(is_of_torch_distributed),
        other_key=_key_but_for_the_prefix(error, [value for frame in stack[-3:] for value in _variables(frame)]),
        inner_attribute=_attribute_of_inner_model(error),
    )


def _variables(frame: FrameType) -> Iterator[object]:
    """Yield the values that a frame's line can name, and their attributes."""
    for value in list(chain(frames.variables(frame).values(), frame.f_globals.values())):
        yield value
        with suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())


def _key_but_for_the_prefix(error: Exception, values: list[object]) -> str:
    """Return the key that a dict in reach has, if a missing one differs from it only by the wrapper's prefix."""
    if not (isinstance(error, KeyError) and error.args and isinstance(missing := error.args[0], str)):
        return ""
    spellings = [key for key in (missing.replace(_PREFIX, "", 1), _PREFIX + missing) if key != missing]
    dicts: list[Any] = [value for value in values if issubclass(type(value), dict)]
    return next((key for key in spellings if any(dict.__contains__(table, key) for table in dicts)), "")


def _attribute_of_inner_model(error: Exception) -> str:
    """Return the name of an attribute that a wrapper lacks, if the model inside it has it."""
    if not (isinstance(error, AttributeError) and error.name):
        return ""
    inner = unwrap(error.obj)
    return error.name if inner is not error.obj and hasattr(inner, error.name) else ""
