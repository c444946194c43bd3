"""Stops a repeated forward before it reaches a collective, which the other ranks would not be expecting."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from dpaudit.core.patches import Patch, Shared, patched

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


def _patches() -> Iterator[Patch]:
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(_COLLECTIVES):
            yield Patch(dist.ProcessGroup, name, _refuse)


_refusals = Shared(lambda: patched(_patches()))


@contextmanager
def collectives_refused() -> Iterator[None]:
    before, _this_thread.refusing = _this_thread.refusing, True
    try:
        with _refusals if dist.is_available() and dist.is_initialized() else nullcontext():
            yield
    finally:
        _this_thread.refusing = before
