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
    def was_read(self, owner: nn.Module, name: str, reader: FrameType) -> None: ...
    def was_set(self, owner: nn.Module, name: str) -> None: ...


_listeners: list[tuple[Listener, str]] = []


def is_plain(owner: nn.Module, name: str) -> bool:
    """No method, parameter, buffer or submodule. It may be missing."""
    return not hasattr(type(owner), name) and (name in vars(owner) or not hasattr(owner, name))


@contextmanager
def observing_attribute(kind: type, name: str, listener: Listener) -> Iterator[None]:
    """The listener may hear of other classes' attributes of that name too."""
    _listeners.append(entry := (listener, name))
    try:
        with patched([Patch(kind, name, lambda _: _Noted(name), is_class=True, is_new=True)]):
            yield
    finally:
        _listeners.remove(entry)


class _Noted:
    """Stands in the class for an attribute of its instances, which keep it in their dicts as before."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _listeners(self) -> set[Listener]:
        if torch.compiler.is_dynamo_compiling() or taps.is_paused():
            return set()
        return {listener for listener, name in _listeners if name == self._name}

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:
            raise AttributeError(self._name)
        for listener in self._listeners():
            # dpaudit and torch look at every attribute of a module.
            if frames.code_owner((reader := sys._getframe(1)).f_code.co_filename) < frames.TORCH:
                listener.was_read(owner, self._name, reader)
        if self._name not in vars(owner):
            raise AttributeError(self._name)  # Module.__getattr__ then has its say
        return vars(owner)[self._name]

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value
        for listener in self._listeners():
            listener.was_set(owner, self._name)

    def __delete__(self, owner: Any) -> None:
        if vars(owner).pop(self._name, self) is self:
            raise AttributeError(self._name)
