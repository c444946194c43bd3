"""The state of an audit: the faults found so far, and the split that is left once they are undone."""

from dataclasses import dataclass, field, replace
from typing import Any

from dpaudit.core.batch import Axes
from dpaudit.dp.evidence import Cause, Misplaced, Output, Spot, WrongCut
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.seeds import Seeds, Sent
from dpaudit.dp.splits import Layout, Split
from dpaudit.report import wording
from dpaudit.report.records import NotChecked, NotCheckedKind


@dataclass
class AuditState:
    experiment: Experiment
    declared: Axes
    base: Split  # what the DataParallel itself does
    split: Split
    layout: Layout
    independent: bool | None = None  # whether samples were found not to affect each other
    sent: Sent | None = None  # None if nothing is trainable
    gave_up: bool = False
    unrepeatable: bool = False
    later_outputs: list[Output] = field(default_factory=list)  # as they are once the faults before them are set aside
    parameter_read: Spot | None = None  # that left the outputs as they were
    workaround: Split | None = None  # other axes that avoid a fault without being its cause
    cuts: list[WrongCut] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    misplaced: list[Misplaced] = field(default_factory=list)
    skipped: list[NotChecked] = field(default_factory=list)

    def switch(self, *, both_sides: bool = False, **switches: Any) -> Split:
        """Flip switches for all later runs, repeat the present split, and return the one before."""
        experiment, before = self.experiment, self.split
        experiment.setup = replace(experiment.setup, **switches)
        seeds = Seeds() if both_sides and self.sent and self.sent.seeds.put_off else None
        if both_sides:
            experiment.run_reference(seed_gradient=seeds and seeds.for_whole)
        self.split = experiment.again(before, seed_gradient=seeds and seeds.for_replicas(experiment.share_of))
        if seeds and before.by_scatter:
            self.sent = Sent(seeds, experiment.reference, self.split.run)
        return before

    def keep_misplaced(self) -> None:
        """Note the present split's device faults, before going on to one that may not have them."""
        self.misplaced += [found for forward in self.split.run.forwards for found in forward.misplaced]

    def give_up(self) -> None:
        """There is no split whose outputs or state would mean anything."""
        self.gave_up = True
        self.split = replace(self.split, outputs=[], run=replace(self.split.run, forwards=[], failure=None))

    def skip(self, what: str, reason: str) -> None:
        self.skipped.append(NotChecked(what, reason))

    def leave_undecided(self, outputs: list[Output], reason: str, kind: NotCheckedKind = "inconclusive") -> None:
        paths = [output.path for output in outputs]
        self.skipped.append(NotChecked(f"the values of {wording.listing(paths, 3) or 'the outputs'}", reason, kind))
        marked = [replace(o, relation="unknown") if o.path in paths else o for o in self.split.outputs]
        self.split = replace(self.split, outputs=marked)

    def has(self, kind: type) -> bool:
        return any(isinstance(cause, kind) for cause in self.causes)
