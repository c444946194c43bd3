"""Temporary replacement of attributes of modules and classes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# Owner, attribute name, and a function from the original to its replacement.
Swap = tuple[Any, str, Callable[[Any], Any]]

_INHERITED = object()


@contextmanager
def swapped(owner: Any, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replace(getattr(owner, name)))
    try:
        yield
    finally:
        if before is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


class Shared:
    """A change to the whole process that stays in place while anyone, in any thread, is inside ``with``."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make = make
        self._lock = threading.RLock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._make())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


class SharedSwaps(Shared):
    """Names that the installed torch lacks are left out. The replacements decide for themselves whom they serve."""

    def __init__(self, swaps: Callable[[], Iterable[Swap]]) -> None:
        super().__init__(lambda: _all_swapped(swaps()))


@contextmanager
def _all_swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, replace in swaps:
            if hasattr(owner, name):
                stack.enter_context(swapped(owner, name, replace))
        yield
