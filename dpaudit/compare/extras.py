"""What the processes of the two runs enter. The command imports this without torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dpaudit.api.session import Session
from dpaudit.compare.files import private_view
from dpaudit.compare.folder import Folder

__tracebackhide__ = True


@contextmanager
def on_many(folder: Folder, view: Path, shared: tuple[str, ...], session: Session) -> Iterator[None]:
    from dpaudit.compare.recorder import recording

    def let_run(command: str) -> bool:
        session.skip(f"what `{command:.80}` does to files", "another program sees, and may change, the real ones")
        return True

    with private_view(view, shared, let_run), recording(folder, session):
        yield


@contextmanager
def on_one(folder: Folder, view: Path, shared: tuple[str, ...], deals: bool, session: Session) -> Iterator[None]:
    from dpaudit.compare.reference import following

    with private_view(view, shared, lambda command: False), following(folder, deals, session):
        yield
