"""Values that forward leaves on a module, such as attention weights. Losing them matters only if the script reads them.

One call cannot show that it does not, so the finding stands until the next call comes with no read in between.
"""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import FrameType

from torch import nn

from dpaudit.core import frames
from dpaudit.core.session import Session
from dpaudit.dp.evidence import Evidence, StateWrite
from dpaudit.dp.live import attributes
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
                if (owner := modules.get(path)) is not None and attributes.is_plain(owner, name):
                    taken.append(cause)
                    if name not in self._stashes.get(owner, ()):
                        new.append(cause)
                        self._watch(owner, name, _findings(found, [cause])[0])
        self._supposed += self._session.suppose(*_findings(found, new))
        return replace(found, causes=tuple(cause for cause in found.causes if cause not in taken))

    def _watch(self, owner: nn.Module, name: str, finding: Finding) -> None:
        self._stashes.setdefault(owner, {})[name] = _Stash(finding)
        self._lifetime.enter_context(attributes.observing_attribute(type(owner), name, self))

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

    def was_read(self, owner: nn.Module, name: str, reader: FrameType) -> None:
        stash = self._stashes.get(owner, {}).get(name)
        if stash and stash.is_stale and not self._is_in_call and stash.finding.location not in self._read:
            found, line = stash.finding, frames.here()
            self._read.add(found.location)  # one finding for a line, however many layers run it
            self._session.withdraw(*(other for other in self._supposed if other.location == found.location))
            self._supposed = [other for other in self._supposed if other.location != found.location]
            read = replace(found, notes=(*found.notes, f"it is read at {place(line)}")) if line else found
            self._session.announce(self._session.record([read]))


def _findings(found: Evidence, writes: list[StateWrite]) -> list[Finding]:
    """For these alone: the call's shapes would bring findings of their own."""
    return diagnosis.findings(Evidence(Call(found.call.model), causes=tuple(writes), called_at=found.called_at))
