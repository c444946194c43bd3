"""Judges values that forward leaves on a module, such as attention weights.

Losing them matters only if the script reads them.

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

__tracebackhide__ = True


@dataclass
class _SavedAttribute:
    """One watched attribute, and the finding that a stale read of it confirms."""

    finding: Finding
    is_stale: bool = False  # a call has lost its value, and nobody has set one since


class SavedAttributes:
    """Watches whether a script reads the attributes that one model's forward assigns.

    It holds no reference to the model.
    """

    def __init__(self, session: Session, lifetime: ExitStack) -> None:
        self._session, self._lifetime = session, lifetime
        self._saved_attributes: weakref.WeakKeyDictionary[nn.Module, dict[str, _SavedAttribute]] = (
            weakref.WeakKeyDictionary()
        )
        self._supposed: list[Finding] = []
        self._read: set[Location | None] = set()
        self._is_in_call = False

    def take_over(self, evidence: Evidence, model: nn.Module) -> Evidence:
        """Start watching the assigned attributes, and return the evidence without those writes."""
        modules, taken, new = dict(model.named_modules()), [], []
        for cause in evidence.causes:
            if isinstance(cause, StateWrite) and cause.effect in ("stashed", "kept"):
                path, _, name = cause.name.rpartition(".")
                if (owner := modules.get(path)) is not None and attributes.is_plain(owner, name):
                    taken.append(cause)
                    if name not in self._saved_attributes.get(owner, ()):
                        new.append(cause)
                        self._watch(owner, name, _findings(evidence, [cause])[0])
        self._supposed += self._session.suppose(*_findings(evidence, new))
        return replace(evidence, causes=tuple(cause for cause in evidence.causes if cause not in taken))

    def _watch(self, owner: nn.Module, name: str, finding: Finding) -> None:
        self._saved_attributes.setdefault(owner, {})[name] = _SavedAttribute(finding)
        self._lifetime.enter_context(attributes.observing_attribute(type(owner), name, self))

    def call_begins(self) -> None:
        """Lower the provisional findings to info, since the script has not read the attributes between two calls."""
        self._is_in_call = True
        for index, finding in enumerate(self._supposed):
            if finding.severity != "info":
                notes = (*finding.notes, "the script has not read it between calls")
                self._supposed[index] = replace(finding, severity="info", notes=notes)
                self._session.withdraw(finding)
                self._session.suppose(self._supposed[index])

    def call_ends(self) -> None:
        """Mark every watched attribute as stale: under DataParallel the call's assignments are lost."""
        self._is_in_call = False
        for saved_by_name in self._saved_attributes.values():
            for saved in saved_by_name.values():
                saved.is_stale = True

    def was_set(self, owner: nn.Module, name: str) -> None:
        if saved := self._saved_attributes.get(owner, {}).get(name):
            saved.is_stale = False

    def was_read(self, owner: nn.Module, name: str, reader: FrameType) -> None:
        """Confirm the finding if the script reads a stale attribute between calls."""
        saved = self._saved_attributes.get(owner, {}).get(name)
        if saved and saved.is_stale and not self._is_in_call and saved.finding.location not in self._read:
            finding, line = saved.finding, frames.here()
            self._read.add(finding.location)  # one finding for a line, however many layers run it
            self._session.withdraw(*(other for other in self._supposed if other.location == finding.location))
            self._supposed = [other for other in self._supposed if other.location != finding.location]
            read = replace(finding, notes=(*finding.notes, f"it is read at {line}")) if line else finding
            self._session.announce(self._session.record([read]))


def _findings(evidence: Evidence, writes: list[StateWrite]) -> list[Finding]:
    """Return the findings for these writes alone. The call's shapes would bring findings of their own."""
    return diagnosis.findings(Evidence(Call(evidence.call.model), causes=tuple(writes), called_at=evidence.called_at))
