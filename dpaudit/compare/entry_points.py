"""The context managers that each process of the two runs enters. They import torch only once they are entered."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dpaudit.compare.folder import Folder, Strategy
from dpaudit.core.session import Session
from dpaudit.processes.isolation.private_view import private_view
from dpaudit.processes.isolation.shell import let_run

__tracebackhide__ = True


@contextmanager
def in_recorded_process(folder: Folder, view: Path, shared: tuple[str, ...], session: Session) -> Iterator[None]:
    """Keep this process's writes in ``view``, and record what it does on the tape."""
    from dpaudit.compare.record.recorder import recording

    with private_view(view, shared, partial(let_run, session)), recording(folder, session):
        yield


@contextmanager
def in_reference_process(
    folder: Folder, view: Path, shared: tuple[str, ...], strategy: Strategy, session: Session
) -> Iterator[None]:
    """Keep this process's writes in ``view``, and make it follow the tape on one device."""
    from dpaudit.compare.reference_run import following

    with private_view(view, shared, lambda command: False), following(folder, strategy, session):
        yield
