"""What the processes of the two runs enter. The command imports this without torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dpaudit.compare.folder import Folder, Way
from dpaudit.core.session import Session
from dpaudit.processes.isolation.private_view import private_view
from dpaudit.processes.isolation.shell import let_run

__tracebackhide__ = True


@contextmanager
def on_many(folder: Folder, view: Path, shared: tuple[str, ...], session: Session) -> Iterator[None]:
    from dpaudit.compare.record.recorder import recording

    with private_view(view, shared, partial(let_run, session)), recording(folder, session):
        yield


@contextmanager
def on_one(folder: Folder, view: Path, shared: tuple[str, ...], way: Way, session: Session) -> Iterator[None]:
    from dpaudit.compare.reference_run import following

    with private_view(view, shared, lambda command: False), following(folder, way, session):
        yield
