"""Observers put around methods of a class, so that its instances, their copies and their pickles stay as they are."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from dpaudit.run.patching import SharedSwaps, swapped

# Given the original method, the instance and the call's arguments.
Observer = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class _ThreadState(threading.local):
    paused = False


_this_thread = _ThreadState()


def paused() -> AbstractContextManager[None]:
    """This thread's calls go straight to the original methods."""
    return swapped(_this_thread, "paused", lambda _: True)


def is_paused() -> bool:
    return _this_thread.paused


@functools.cache
def tap(kind: type, name: str, observer: Observer) -> SharedSwaps:
    """A context manager, shared by everyone who asks for the same tap."""

    def around(original: Any) -> Any:
        inherited = name not in vars(kind)

        @functools.wraps(original)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # An inherited method is looked up anew, as the base class may be tapped or untapped meanwhile.
            call = getattr(super(kind, self), name) if inherited else original.__get__(self)  # type: ignore[misc]
            if torch.compiler.is_dynamo_compiling() or _this_thread.paused:
                return call(*args, **kwargs)
            return observer(call, self, args, kwargs)

        return method

    return SharedSwaps(lambda: [(kind, name, around)])
