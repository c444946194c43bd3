"""The state of an audit: the faults found so far, and the split that is left once they are undone."""

from dataclasses import dataclass, field, replace
from typing import Any

from dpaudit.core.batch import Axes
from dpaudit.dp.evidence import Cause, Misplaced, WrongCut
from dpaudit.dp.experiment import Experiment, Layout, Split
from dpaudit.report.records import NotChecked


@dataclass
class AuditState:
    experiment: Experiment
    declared: Axes
    base: Split  # what the DataParallel itself does
    split: Split
    layout: Layout
    workaround: Split | None = None  # other axes that avoid a fault without being its cause
    cuts: list[WrongCut] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    misplaced: list[Misplaced] = field(default_factory=list)
    skipped: list[NotChecked] = field(default_factory=list)

    def switch(self, *, both_sides: bool = False, **switches: Any) -> Split:
        """Flip switches for all later runs, repeat the present split, and return the one before."""
        self.experiment.setup = replace(self.experiment.setup, **switches)
        if both_sides:
            self.experiment.run_reference()
        before, self.split = self.split, self.experiment.again(self.split)
        return before

    def keep_misplaced(self) -> None:
        """Note the present split's device faults, before going on to one that may not have them."""
        self.misplaced += [found for forward in self.split.run.forwards for found in forward.misplaced]

    def give_up(self) -> None:
        """There is no split whose outputs or state would mean anything."""
        self.split = replace(self.split, outputs=[], run=replace(self.split.run, forwards=[], failure=None))

    def skip(self, what: str, reason: str) -> None:
        self.skipped.append(NotChecked(what, reason))

    def has(self, kind: type) -> bool:
        return any(isinstance(cause, kind) for cause in self.causes)
