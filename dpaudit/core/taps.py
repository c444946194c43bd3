"""Observers put around methods of a class, so that its instances, their copies and their pickles stay as they are."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch

from dpaudit.core.patches import SharedSwaps, swapped

__tracebackhide__ = True

# Given the original method, the instance and the call's arguments.
Observer = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class _ThreadState(threading.local):
    paused = False


_this_thread = _ThreadState()
_taps: WeakValueDictionary[object, SharedSwaps] = WeakValueDictionary()


def paused() -> AbstractContextManager[None]:
    """This thread's calls go straight to the original methods."""
    return swapped(_this_thread, "paused", lambda _: True)


def is_paused() -> bool:
    return _this_thread.paused


@contextmanager
def tap(kind: type, name: str, observer: Observer) -> Iterator[None]:
    """Everyone who asks for the same tap shares it, and it goes when the last of them leaves."""
    key = kind, name, observer
    if (shared := _taps.get(key)) is None:
        shared = _taps[key] = _new_tap(kind, name, observer)
    with shared:
        yield


def _new_tap(kind: type, name: str, observer: Observer) -> SharedSwaps:
    def around(original: Any) -> Any:
        inherited = name not in vars(kind)

        @functools.wraps(original)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # An inherited method is looked up anew, as the base class may be tapped or untapped meanwhile.
            call = getattr(super(kind, self), name) if inherited else original.__get__(self)
            if torch.compiler.is_dynamo_compiling() or _this_thread.paused:
                return call(*args, **kwargs)
            return observer(call, self, args, kwargs)

        return method

    return SharedSwaps(lambda: [(kind, name, around)])
