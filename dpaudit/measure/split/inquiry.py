"""The state of an investigation: the faults found so far, and the attempt that is left once they are undone."""

from dataclasses import dataclass, field, replace
from typing import Any

from dpaudit.measure.split.trial import Attempt, Layout, Trial
from dpaudit.records import NotChecked
from dpaudit.rules.split.evidence import Cause, Misplaced, WrongCut
from dpaudit.run.batch import Axes


@dataclass
class Inquiry:
    trial: Trial
    declared: Axes
    base: Attempt  # what the DataParallel itself does
    attempt: Attempt
    layout: Layout
    workaround: Attempt | None = None  # other axes that avoid a fault without being its cause
    cuts: list[WrongCut] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    misplaced: list[Misplaced] = field(default_factory=list)
    skipped: list[NotChecked] = field(default_factory=list)

    def switch(self, *, both_sides: bool = False, **switches: Any) -> Attempt:
        """Flip switches for all later runs, repeat the present attempt, and return the one before."""
        self.trial.setup = replace(self.trial.setup, **switches)
        if both_sides:
            self.trial.run_reference()
        before, self.attempt = self.attempt, self.trial.again(self.attempt)
        return before

    def keep_misplaced(self) -> None:
        """Note the present attempt's device faults, before going on to one that may not have them."""
        self.misplaced += [found for piece in self.attempt.run.pieces for found in piece.misplaced]

    def give_up(self) -> None:
        """There is no attempt whose outputs or state would mean anything."""
        self.attempt = replace(self.attempt, outputs=[], run=replace(self.attempt.run, pieces=[], failure=None))

    def skip(self, what: str, reason: str) -> None:
        self.skipped.append(NotChecked(what, reason))

    def has(self, kind: type) -> bool:
        return any(isinstance(cause, kind) for cause in self.causes)
