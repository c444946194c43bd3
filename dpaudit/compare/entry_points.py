"""The context managers that each process of the two runs enters. They import torch only once they are called."""

from contextlib import AbstractContextManager

from dpaudit.compare.folder import Folder, Strategy
from dpaudit.core.session import Session


def in_recorded_process(folder: Folder, session: Session) -> AbstractContextManager[None]:
    """Record what this process does on the tape."""
    from dpaudit.compare.record.recorder import recording

    return recording(folder, session)


def in_reference_process(folder: Folder, strategy: Strategy, session: Session) -> AbstractContextManager[None]:
    """Make this process follow the tape on one device."""
    from dpaudit.compare.reference_run import following

    return following(folder, strategy, session)
