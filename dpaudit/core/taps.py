"""Taps: observers around the methods of a class.

Unlike a hook on an instance, a tap leaves the instances, their copies and their pickles as they are.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch

from dpaudit.core.patches import Patch, patched

__tracebackhide__ = True

# Takes the original bound method, the instance, args and kwargs. It calls the method, and returns the call's result.
Observer = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class _ThreadState(threading.local):
    paused = False


_this_thread = _ThreadState()


@contextmanager
def paused() -> Iterator[None]:
    """Switch the taps off in this thread, so that no observer takes the audit's own calls for the script's."""
    was_paused, _this_thread.paused = _this_thread.paused, True
    try:
        yield
    finally:
        _this_thread.paused = was_paused


def is_paused() -> bool:
    """Return whether this thread is inside ``paused``."""
    return _this_thread.paused


def tap(owner: type, name: str, observer: Observer) -> patched:
    """Return a context manager in which calls of the method ``owner.name`` go through ``observer``.

    Everyone who asks for the same tap shares it, and it goes when the last of them leaves.
    """
    return patched([Patch(owner, name, _ObservedBy(observer))])


@dataclass(frozen=True)
class _ObservedBy:
    """The ``replace`` of a tap's patch. It is a dataclass so that patches for the same observer are equal."""

    observer: Observer

    def __call__(self, original: Any) -> Any:
        observer = self.observer

        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or _this_thread.paused:
                return original(self, *args, **kwargs)
            return observer(MethodType(original, self), self, args, kwargs)

        return method
