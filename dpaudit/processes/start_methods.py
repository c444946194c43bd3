"""Rehearses a script with the start method that multiprocessing has on Linux, where the GPUs will be.

Up to Python 3.13 that is fork, so a script may hand a lambda to a DataLoader's workers, and need no guard around its
main code. macOS has fork too, though its default is spawn. Where the script does not get fork, as on Windows or from
Python 3.14 on, the report says what to change.
"""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from typing import Any

from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session

__tracebackhide__ = True

LINUX_DEFAULT = "fork" if sys.version_info < (3, 14) else "forkserver"


@contextmanager
def default_as_on_linux() -> Iterator[None]:
    """Make Linux's start method the default inside the block. The script can still call ``set_start_method``."""
    context: Any = multiprocessing.get_start_method.__self__  # type: ignore[attr-defined]
    previous = context._default_context
    if LINUX_DEFAULT in multiprocessing.get_all_start_methods():
        context._default_context = multiprocessing.get_context(LINUX_DEFAULT)
    try:
        yield
    finally:
        context._default_context = previous


def explaining_failures(session: Session) -> patched:
    """Return a block in which a child that cannot start for want of fork gets advice in the report."""
    return patched(
        [
            Patch(BaseProcess, "start", partial(_start_that_explains, session)),
            Patch(reduction, "dump", partial(_dump_that_explains, session)),
        ]
    )


def note_if_rerunning_main(session: Session) -> None:
    """Report a child that has reached the script's main code while it only meant to import the script."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        _advise(session, "runs the script's top level again", 'put the main code under if __name__ == "__main__":')


def _start_that_explains(session: Session, original: Any) -> Any:
    def start(process: BaseProcess) -> None:
        note_if_rerunning_main(session)
        original(process)

    return start


def _dump_that_explains(session: Session, original: Any) -> Any:
    """Wrap the function that pickles a new process's target and arguments, which fork never calls."""

    def dump(value: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(value, *args, **kwargs)
        except Exception:
            fix = "use functions and classes from a module's top level in place of lambdas and local ones"
            _advise(session, "needs its dataset, collate_fn and other arguments pickled, which failed", fix)
            raise

    return dump


def _advise(session: Session, problem: str, fix: str) -> None:
    session.skip(
        "a worker process",
        f"it was not started by fork (the default only on Linux, up to Python 3.13), so it {problem}; {fix}, "
        "or audit it with num_workers=0",
    )
