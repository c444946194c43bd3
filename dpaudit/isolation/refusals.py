"""Records of what a barrier stopped, and of the exceptions that ended the run's processes.

Any process writes them to the run's folder, one file each, and the supervisor reads them.
"""

import json
import os
import sys
import time
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from dpaudit.isolation.settings import FAILURES, REFUSALS, Settings

# "stale-read": another program was given a file of which it cannot see the private copy.
Action = Literal["connection", "write", "stale-read", "full-disk"]
Frame = tuple[str, int]  # a file and a line
MOST_REFUSALS = 200  # `rm -r` of a large folder is refused once for each file


class Refusal(NamedTuple):
    """One thing that the run tried and could not do."""

    action: Action
    target: str  # a host and port, or a path
    stack: list[Frame]  # of the Python process that tried it, or that started the program; innermost first
    program: str = ""  # the name of that other program


class Failure(NamedTuple):
    """An exception that ended a process of the run."""

    stack: list[Frame]  # innermost first
    cuts_off_model_code: bool  # what would have run next may train or evaluate


def current_stack() -> list[Frame]:
    """Return the caller's stack, innermost first."""
    import traceback  # slow to import, and every process of a run imports this module

    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1))]


def count_refusals(settings: Settings) -> int:
    """Return how many refusals the run has recorded so far."""
    return len(os.listdir(settings.path(REFUSALS)))


def has_room(settings: Settings) -> bool:
    """Return whether a further refusal would be recorded."""
    return count_refusals(settings) < MOST_REFUSALS


def record_refusal(settings: Settings, refusal: Refusal) -> None:
    """Save a refusal in the run's folder, from any of its processes."""
    with suppress(OSError):  # the run is over, or the disk is full
        if has_room(settings):
            _write(settings.path(REFUSALS), refusal)


def record_failure(settings: Settings, failure: Failure) -> None:
    """Save the error that ended a process of the run."""
    with suppress(OSError):
        _write(settings.path(FAILURES), failure)


def read_refusals(settings: Settings) -> list[Refusal]:
    """Return the refusals so far, oldest first."""
    return [Refusal(*fields) for fields in _read_all(settings.path(REFUSALS))]


def read_failures(settings: Settings) -> list[Failure]:
    """Return the failures so far, oldest first."""
    return [Failure(*fields) for fields in _read_all(settings.path(FAILURES))]


def _write(folder: str, value: object) -> None:
    path = os.path.join(folder, f"{time.time_ns()}-{os.getpid()}")
    with open(path, "w", encoding="utf-8") as file:
        json.dump(value, file)


def _read_all(folder: str) -> list[Any]:
    values = []
    with suppress(FileNotFoundError):
        for name in sorted(os.listdir(folder)):
            # A record that is still being written is no JSON yet.
            with open(os.path.join(folder, name), encoding="utf-8") as file, suppress(ValueError):
                values.append(json.load(file))
    return values
