"""Attributes that a script sets on a DataParallel. That does harm only if the model inside reads its own."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn

from dpaudit.core import frames
from dpaudit.core.numerics import same_values
from dpaudit.core.session import Session
from dpaudit.dp.live import attributes
from dpaudit.dp.rules import misuse
from dpaudit.report.records import Finding


@dataclass
class _Set:
    finding: Finding
    is_read: bool


class WrapperSets:
    """For one report. It holds no reference to a model."""

    def __init__(self, session: Session, lifetime: ExitStack) -> None:
        self._session, self._lifetime = session, lifetime
        self._sets: weakref.WeakKeyDictionary[Any, dict[str, _Set]] = weakref.WeakKeyDictionary()
        self._observed: set[tuple[type, str]] = set()
        self._has_news = False

    def add(self, wrapper: nn.DataParallel[Any], name: str) -> None:
        module = wrapper.module
        is_read_only = isinstance(own := getattr(type(module), name, None), property) and own.fset is None
        if is_read_only or name in self._sets.get(wrapper, ()) or _agree(wrapper, name):
            return
        found = misuse.set_on_wrapper(name, type(module).__name__, frames.here())
        is_plain = attributes.is_plain(module, name)
        self._sets.setdefault(wrapper, {})[name] = _Set(found, is_read=not is_plain)
        if not is_plain:  # its reads cannot be seen, and it is a part of the model
            self._suppose(found)
        elif (key := (type(module), name)) not in self._observed:
            self._observed.add(key)
            self._lifetime.enter_context(attributes.observing_attribute(*key, self))

    def _suppose(self, found: Finding) -> None:
        self._has_news = True
        self._session.suppose(found)

    def was_read(self, owner: nn.Module, name: str, reader: FrameType) -> None:
        for wrapper, sets in list(self._sets.items()):
            known = sets.get(name)
            if known and not known.is_read and type(owner) is type(wrapper.module):  # it may be a replica
                is_own = any(module is owner for module, _ in frames.methods(frames.outwards(reader), nn.Module))
                if is_own and not _agree(wrapper, name):
                    known.is_read = True
                    self._suppose(known.finding)

    def was_set(self, owner: nn.Module, name: str) -> None:
        for wrapper, sets in list(self._sets.items()):
            if wrapper.module is owner and name in sets and not sets[name].is_read:
                del sets[name]

    def settle(self) -> list[Finding]:
        """The findings that are now certain: a script may set an attribute on both. This runs on every call."""
        if not self._has_news:
            return []
        self._has_news, certain = False, []
        for wrapper, sets in list(self._sets.items()):
            for name in [name for name, known in sets.items() if known.is_read]:
                self._session.withdraw(found := sets.pop(name).finding)
                certain += [] if _agree(wrapper, name) else [found]
        return self._session.record(certain)


def _agree(wrapper: nn.DataParallel[Any], name: str) -> bool:
    outer, inner = getattr(wrapper, name, None), getattr(wrapper.module, name, None)
    return outer == inner if callable(outer) and callable(inner) else outer is inner or same_values(outer, inner, 0.0)
