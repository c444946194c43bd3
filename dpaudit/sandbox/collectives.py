"""Stops a repeated forward before it reaches a collective, which the other ranks would not be expecting."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from dpaudit.core.patches import SharedSwaps, Swap, swapped

_COLLECTIVES = ("all", "broadcast", "reduce", "gather", "scatter", "barrier", "monitored_barrier", "send", "recv")


class CollectiveCalled(BaseException):
    """Not an Exception, so that the model's own handlers let it through."""


class _ThreadState(threading.local):
    refusing = False


_this_thread = _ThreadState()


def _refuse(original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if _this_thread.refusing:
            raise CollectiveCalled
        return original(*args, **kwargs)

    return call


def _swaps() -> Iterator[Swap]:
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(_COLLECTIVES):
            yield dist.ProcessGroup, name, _refuse


_refusals = SharedSwaps(_swaps)


@contextmanager
def collectives_refused() -> Iterator[None]:
    if dist.is_available() and dist.is_initialized():
        with _refusals, swapped(_this_thread, "refusing", lambda _: True):
            yield
    else:
        yield
