"""Observers put around methods of a class, so that its instances, their copies and their pickles stay as they are."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch

from dpaudit.core.patches import Patch, patched

__tracebackhide__ = True

# Given the original method, the instance and the call's arguments.
Observer = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class _ThreadState(threading.local):
    paused = False


_this_thread = _ThreadState()


@contextmanager
def paused() -> Iterator[None]:
    """This thread's calls are the audit's own repetitions, which no observer should take for the script's."""
    before, _this_thread.paused = _this_thread.paused, True
    try:
        yield
    finally:
        _this_thread.paused = before


def is_paused() -> bool:
    return _this_thread.paused


def tap(kind: type, name: str, observer: Observer) -> patched:
    """Everyone who asks for the same tap shares it, and it goes when the last of them leaves."""
    return patched([Patch(kind, name, _Through(observer))])


@dataclass(frozen=True)
class _Through:
    """A record, so that patches for the same observer are equal."""

    observer: Observer

    def __call__(self, original: Any) -> Any:
        observer = self.observer

        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or _this_thread.paused:
                return original(self, *args, **kwargs)
            return observer(MethodType(original, self), self, args, kwargs)

        return method
