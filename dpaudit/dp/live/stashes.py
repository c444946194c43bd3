"""Values that forward leaves on a module, such as attention weights. Losing them matters only if the script reads them.

One call cannot show that it does not, so the finding stands until the next call comes with no read in between.
"""

import sys
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from dpaudit.api.session import Session
from dpaudit.core import frames, taps
from dpaudit.core.patches import Patch, patched
from dpaudit.dp.evidence import Evidence, StateWrite
from dpaudit.dp.rules import diagnosis
from dpaudit.report.records import Call, Finding, Location
from dpaudit.report.terminal import place

__tracebackhide__ = True


@dataclass
class _Stash:
    finding: Finding
    is_stale: bool = False  # a call has lost its value, and nobody has set one since


class Stashes:
    """For one model. It holds no reference to it."""

    def __init__(self, session: Session, lifetime: ExitStack) -> None:
        self._session, self._lifetime = session, lifetime
        self._stashes: weakref.WeakKeyDictionary[nn.Module, dict[str, _Stash]] = weakref.WeakKeyDictionary()
        self._supposed: list[Finding] = []
        self._read: set[Location | None] = set()
        self._is_in_call = False

    def take_over(self, found: Evidence, model: nn.Module) -> Evidence:
        """The evidence without the writes that are judged here."""
        modules, taken, new = dict(model.named_modules()), [], []
        for cause in found.causes:
            if isinstance(cause, StateWrite) and cause.effect in ("stashed", "kept"):
                path, _, name = cause.name.rpartition(".")
                if (owner := modules.get(path)) is not None and _is_plain_attribute(owner, name):
                    taken.append(cause)
                    if name not in self._stashes.get(owner, ()):
                        new.append(cause)
                        self._watch(owner, name, _findings(found, [cause])[0])
        self._supposed += self._session.suppose(*_findings(found, new))
        return replace(found, causes=tuple(cause for cause in found.causes if cause not in taken))

    def _watch(self, owner: nn.Module, name: str, finding: Finding) -> None:
        if self not in _watching:
            _watching.append(self)
            self._lifetime.callback(_watching.remove, self)
        self._stashes.setdefault(owner, {})[name] = _Stash(finding)
        self._lifetime.enter_context(
            patched([Patch(type(owner), name, lambda _: _Noted(name), is_class=True, is_new=True)])
        )

    def call_begins(self) -> None:
        self._is_in_call = True
        for at, found in enumerate(self._supposed):
            if found.severity != "info":
                notes = (*found.notes, "the script has not read it between calls")
                self._supposed[at] = replace(found, severity="info", notes=notes)
                self._session.withdraw(found)
                self._session.suppose(self._supposed[at])

    def call_ends(self) -> None:
        self._is_in_call = False
        for stashes in self._stashes.values():
            for stash in stashes.values():
                stash.is_stale = True

    def was_set(self, owner: nn.Module, name: str) -> None:
        if stash := self._stashes.get(owner, {}).get(name):
            stash.is_stale = False

    def was_read(self, owner: nn.Module, name: str) -> None:
        stash = self._stashes.get(owner, {}).get(name)
        if stash and stash.is_stale and not self._is_in_call and stash.finding.location not in self._read:
            found, line = stash.finding, frames.here()
            self._read.add(found.location)  # one finding for a line, however many layers run it
            self._session.withdraw(*(other for other in self._supposed if other.location == found.location))
            self._supposed = [other for other in self._supposed if other.location != found.location]
            read = replace(found, notes=(*found.notes, f"it is read at {place(line)}")) if line else found
            self._session.announce(self._session.record([read]))


_watching: list[Stashes] = []


def _findings(found: Evidence, writes: list[StateWrite]) -> list[Finding]:
    """For these alone: the call's shapes would bring findings of their own."""
    return diagnosis.findings(Evidence(Call(found.call.model), causes=tuple(writes), called_at=found.called_at))


def _is_plain_attribute(owner: nn.Module, name: str) -> bool:
    return not hasattr(type(owner), name) and (name in vars(owner) or not hasattr(owner, name))


def _is_script(frame: FrameType) -> bool:
    """dpaudit and torch look at every attribute of a module."""
    return frames.code_owner(frame.f_code.co_filename) < frames.TORCH


class _Noted:
    """Stands in the class for an attribute of its instances, which keep it in their dicts as before."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:
            raise AttributeError(self._name)
        if not (torch.compiler.is_dynamo_compiling() or taps.is_paused()) and _is_script(sys._getframe(1)):
            for stashes in _watching:
                stashes.was_read(owner, self._name)
        if self._name not in vars(owner):
            raise AttributeError(self._name)  # Module.__getattr__ then has its say
        return vars(owner)[self._name]

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value
        for stashes in () if torch.compiler.is_dynamo_compiling() or taps.is_paused() else _watching:
            stashes.was_set(owner, self._name)

    def __delete__(self, owner: Any) -> None:
        if vars(owner).pop(self._name, self) is self:
            raise AttributeError(self._name)
