"""Observes who reads and sets a plain attribute of a module."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from dpaudit.core import frames, taps
from dpaudit.core.patches import Patch, patched

__tracebackhide__ = True


class Listener(Protocol):
    """The callbacks for reads and assignments of an observed attribute."""

    def was_read(self, owner: nn.Module, name: str, reader: FrameType) -> None: ...
    def was_set(self, owner: nn.Module, name: str) -> None: ...


_MISSING: Any = object()
_listeners: list[tuple[Listener, str]] = []


def is_plain(owner: nn.Module, name: str) -> bool:
    """Return whether an attribute is no method, property, parameter, buffer or submodule.

    It may be missing, or have a default in the class.
    """
    if hasattr(type(owner), name):
        return not hasattr(type(default := getattr(type(owner), name)), "__get__") and not callable(default)
    return name in vars(owner) or not hasattr(owner, name)


@contextmanager
def observing_attribute(module_class: type, name: str, listener: Listener) -> Iterator[None]:
    """Tell the listener of reads and assignments of this attribute on the class's instances.

    It may hear of other classes' attributes of that name too.
    """
    _listeners.append(entry := (listener, name))
    try:
        descriptor = _ObservedAttribute(name, getattr(module_class, name, _MISSING))
        with patched([Patch(module_class, name, lambda _: descriptor, is_class=True, is_new=True)]):
            yield
    finally:
        _listeners.remove(entry)


class _ObservedAttribute:
    """A descriptor that reports reads and assignments. The instances keep the value in their dicts as before."""

    def __init__(self, name: str, default: Any) -> None:
        self._name, self._default = name, default

    def _listeners(self) -> set[Listener]:
        if torch.compiler.is_dynamo_compiling() or taps.is_paused():
            return set()
        return {listener for listener, name in _listeners if name == self._name}

    def __get__(self, owner: Any, owner_class: type | None = None) -> Any:
        for listener in () if owner is None else self._listeners():
            # dpaudit and torch look at every attribute of a module.
            if frames.code_owner((reader := sys._getframe(1)).f_code.co_filename) < frames.TORCH:
                listener.was_read(owner, self._name, reader)
        value = self._default if owner is None else vars(owner).get(self._name, self._default)
        if value is _MISSING:
            raise AttributeError(self._name)  # Module.__getattr__ then has its say
        return value

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value
        for listener in self._listeners():
            listener.was_set(owner, self._name)

    def __delete__(self, owner: Any) -> None:
        if vars(owner).pop(self._name, self) is self:
            raise AttributeError(self._name)
