"""Judges attributes that a script sets on a DataParallel. That does harm only if the model inside reads its own."""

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
class _Assignment:
    """One attribute set on a wrapper, and the finding that a read inside the model confirms."""

    finding: Finding
    is_read: bool


class WrapperAttributes:
    """Watches the attributes set on the wrappers of one report. It holds no reference to a model."""

    def __init__(self, session: Session, lifetime: ExitStack) -> None:
        self._session, self._lifetime = session, lifetime
        self._assignments_by_wrapper: weakref.WeakKeyDictionary[Any, dict[str, _Assignment]] = (
            weakref.WeakKeyDictionary()
        )
        self._observed: set[tuple[type, str]] = set()
        self._has_news = False

    def add(self, wrapper: nn.DataParallel[Any], name: str) -> None:
        """Start watching an attribute that was just set on a wrapper, unless the model has the same value."""
        module = wrapper.module
        is_read_only = (
            isinstance(class_attribute := getattr(type(module), name, None), property) and class_attribute.fset is None
        )
        if is_read_only or name in self._assignments_by_wrapper.get(wrapper, ()) or _agree(wrapper, name):
            return
        finding = misuse.set_on_wrapper(name, type(module).__name__, frames.here())
        is_plain = attributes.is_plain(module, name)
        self._assignments_by_wrapper.setdefault(wrapper, {})[name] = _Assignment(finding, is_read=not is_plain)
        if not is_plain:  # its reads cannot be seen, and it is a part of the model
            self._suppose(finding)
        elif (key := (type(module), name)) not in self._observed:
            self._observed.add(key)
            self._lifetime.enter_context(attributes.observing_attribute(*key, self))

    def _suppose(self, finding: Finding) -> None:
        self._has_news = True
        self._session.suppose(finding)

    def was_read(self, owner: nn.Module, name: str, reader: FrameType) -> None:
        """Add a provisional finding if the model reads its own, different value of the attribute."""
        for wrapper, assignments in list(self._assignments_by_wrapper.items()):
            known = assignments.get(name)
            if known and not known.is_read and type(owner) is type(wrapper.module):  # it may be a replica
                is_read_by_model = any(
                    module is owner for module, _ in frames.methods(frames.outwards(reader), nn.Module)
                )
                if is_read_by_model and not _agree(wrapper, name):
                    known.is_read = True
                    self._suppose(known.finding)

    def was_set(self, owner: nn.Module, name: str) -> None:
        """Forget an attribute that the script sets on the model too, before it was read."""
        for wrapper, assignments in list(self._assignments_by_wrapper.items()):
            if wrapper.module is owner and name in assignments and not assignments[name].is_read:
                del assignments[name]

    def settle(self) -> list[Finding]:
        """Record and return the findings that are now certain: a script may set an attribute on both.

        This runs on every call.
        """
        if not self._has_news:
            return []
        self._has_news, certain = False, []
        for wrapper, assignments in list(self._assignments_by_wrapper.items()):
            for name in [name for name, known in assignments.items() if known.is_read]:
                self._session.withdraw(finding := assignments.pop(name).finding)
                certain += [] if _agree(wrapper, name) else [finding]
        return self._session.record(certain)


def _agree(wrapper: nn.DataParallel[Any], name: str) -> bool:
    """Return whether the wrapper and the model inside have the same value for an attribute."""
    outer, inner = getattr(wrapper, name, None), getattr(wrapper.module, name, None)
    return outer == inner if callable(outer) and callable(inner) else outer is inner or same_values(outer, inner, 0.0)
