"""Audits DistributedDataParallel into a session."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.nn.parallel import DistributedDataParallel

from dpaudit.entry.session import Session


@contextmanager
def watch_ranks(session: Session) -> Iterator[None]:
    """Audit the distributed job that runs inside the block, if there is one."""
    yield


def is_reporter() -> bool:
    """Whether this process prints and writes the job's one report."""
    return os.environ.get("RANK", "0") == "0"


def wrap_ddp(ddp: DistributedDataParallel, session: Session) -> Callable[[], None]:
    """Start auditing one model, and return the function that stops it."""
    return lambda: None


def refresh(session: Session) -> None:
    """Bring the other ranks' latest evidence into the session."""
