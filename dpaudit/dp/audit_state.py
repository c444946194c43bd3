"""The state of an audit: the faults found so far, and the split that is left once they are undone."""

from dataclasses import dataclass, field, replace
from typing import Any

from dpaudit.core.batch import Axes
from dpaudit.dp.evidence import Cause, Misplaced, Output, Spot, WrongCut
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.grad_outputs import BackwardRuns, GradOutputs
from dpaudit.dp.splits import Layout, Split
from dpaudit.report import wording
from dpaudit.report.records import NotChecked, NotCheckedKind


@dataclass
class AuditState:
    """The working state that each function in ``steps.py`` reads and updates."""

    experiment: Experiment
    declared: Axes
    base: Split  # what the DataParallel itself does
    split: Split  # the same with the faults found so far undone
    layout: Layout  # the inputs' batch axes, as far as they are known
    independent: bool | None = None  # whether samples were found not to affect each other
    backward_runs: BackwardRuns | None = None  # None if nothing is trainable
    gave_up: bool = False  # the remaining steps are skipped
    unrepeatable: bool = False  # two equal runs on one device differ
    later_outputs: list[Output] = field(default_factory=list)  # as they are once the faults before them are set aside
    parameter_read: Spot | None = None  # a call of parameters() in a replica that did not change the outputs
    workaround: Split | None = None  # other axes that avoid a fault without being its cause
    cuts: list[WrongCut] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    misplaced: list[Misplaced] = field(default_factory=list)
    skipped: list[NotChecked] = field(default_factory=list)

    def switch(self, *, both_sides: bool = False, **switches: Any) -> Split:
        """Change fields of ``Setup`` for all later runs, rerun the current split, and return the previous one.

        With ``both_sides`` the one-device reference is rerun too.
        """
        experiment, before = self.experiment, self.split
        experiment.setup = replace(experiment.setup, **switches)
        is_deferred = self.backward_runs and self.backward_runs.grad_outputs.deferred
        grad_outputs = GradOutputs() if both_sides and is_deferred and not before.run.crashed else None
        if both_sides:
            experiment.run_reference(grad_output_for=grad_outputs and grad_outputs.for_whole)
        self.split = experiment.again(
            before, grad_output_for=grad_outputs and grad_outputs.for_replicas(experiment.share_of)
        )
        if grad_outputs and before.by_scatter:
            self.backward_runs = BackwardRuns(grad_outputs, experiment.reference, self.split.run)
        return before

    def keep_misplaced(self) -> None:
        """Note the present split's device faults, before going on to one that may not have them."""
        self.misplaced += [fault for forward in self.split.run.forwards for fault in forward.misplaced]

    def give_up(self) -> None:
        """Skip the remaining steps, as there is no split whose outputs or state would mean anything."""
        self.gave_up = True
        self.split = replace(self.split, outputs=[], run=replace(self.split.run, forwards=[], failure=None))

    def skip(self, what: str, reason: str) -> None:
        """Report something as not checked."""
        self.skipped.append(NotChecked(what, reason))

    def leave_undecided(self, outputs: list[Output], reason: str, kind: NotCheckedKind = "inconclusive") -> None:
        """Report the values of these outputs as not checked, and mark their relation as unknown."""
        paths = [output.path for output in outputs]
        self.skipped.append(NotChecked(f"the values of {wording.listing(paths, 3) or 'the outputs'}", reason, kind))
        marked = [
            replace(output, relation="unknown") if output.path in paths else output for output in self.split.outputs
        ]
        self.split = replace(self.split, outputs=marked)

    def has(self, cause_type: type) -> bool:
        """Return whether a cause of this type has been found."""
        return any(isinstance(cause, cause_type) for cause in self.causes)
