"""Stops a repeated forward before it reaches a collective, which the other ranks would not be expecting."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch.distributed as dist

from dpaudit.observe.collectives import observing_collectives


class CollectiveCalled(BaseException):
    """Raised in place of a collective. It is no Exception, so that the model's own handlers let it through."""


@contextmanager
def collectives_refused() -> Iterator[None]:
    """Raise CollectiveCalled when this thread calls a collective within the block."""
    thread = threading.get_ident()

    def refuse(_: object) -> None:
        if threading.get_ident() == thread:
            raise CollectiveCalled

    possible = dist.is_available() and dist.is_initialized()
    with observing_collectives(refuse, repetitions=True) if possible else nullcontext():
        yield
