"""Judges the reshuffle: whether the script's steps depend on how a global batch is divided. Does not import torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from dpaudit.compare.rerun_evidence import Division, RerunStep, Reshuffle
from dpaudit.compare.rules.causes import Check
from dpaudit.compare.rules.messages import named
from dpaudit.core import tolerances
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location
from dpaudit.report.wording import count

Ranks = Sequence[RerunStep]  # one step, on each rank


@dataclass(frozen=True)
class ReshuffledStep:
    """One step in each run. The control is made only if some step differs."""

    number: int
    original: Ranks
    reshuffled: Ranks
    control: Ranks = ()

    @property
    def worst(self) -> RerunStep:
        """The rank whose gradient differs most."""
        return max(self.reshuffled, key=lambda rank: (bool(rank.gradients), rank.gradient_gap))

    @property
    def proves_something(self) -> bool:
        """Whether samples were moved, and made a gradient that is finite and not zero."""
        norm = math.hypot(*(rank.gradient_norm for rank in self.original))
        return any(rank.is_moved for rank in self.reshuffled) and 0 < norm < math.inf

    @property
    def gradient_differs(self) -> bool:
        """Whether a gradient differs by more than a kink explains, or else together with the loss."""
        losses = (fmean(rank.loss for rank in run) for run in (self.original, self.reshuffled))
        is_rounding = self.worst.is_slight and math.isclose(*losses, rel_tol=tolerances.LOSS_OF_SAME_INPUTS)
        return bool(self.worst.gradients) and not is_rounding

    @property
    def buffers_differ(self) -> bool:
        return any(rank.buffers for rank in self.reshuffled)

    @property
    def is_exact(self) -> bool:
        """Whether the control was made, and both runs provably had the original's samples."""
        return bool(self.control) and all(rank.is_exact for rank in (*self.reshuffled, *self.control))

    @property
    def gradient_depends_on_division(self) -> bool:
        """Whether the gradient differs, and not already with another order within each device."""
        by_order = max((rank.gradient_gap for rank in self.control), default=math.inf)
        return self.gradient_differs and self.is_exact and by_order < tolerances.CONTROL_SHARE * self.worst.gradient_gap

    @property
    def buffers_depend_on_division(self) -> bool:
        """Whether a buffer differs, and not already with another order within each device."""
        by_order, by_division = (
            max([0, *(rank.buffer_gap for rank in run)]) for run in (self.control, self.reshuffled)
        )
        return self.buffers_differ and self.is_exact and by_order < tolerances.CONTROL_SHARE * by_division

    @property
    def is_open(self) -> bool:
        """Whether something differs for a reason that may be the reshuffle's own."""
        return (self.gradient_differs and not self.gradient_depends_on_division) or (
            self.buffers_differ and not self.buffers_depend_on_division
        )


def steps_of(reshuffle: Reshuffle) -> list[ReshuffledStep]:
    """Return the steps that prove something; [] if the reshuffled run did not get as far as the original."""
    original, reshuffled, control = map(reshuffle.steps, Division)
    if len(reshuffled) < len(original) and not reshuffle.differs:
        return []
    steps = (
        ReshuffledStep(index + 1, before, after, control[index] if index < len(control) else ())
        for index, (before, after) in enumerate(zip(original, reshuffled, strict=False))
    )
    return [step for step in steps if step.proves_something]


def findings(steps: Sequence[ReshuffledStep], many: str) -> Iterator[tuple[Finding, Check]]:
    """Yield a finding for buffers and for gradients that depend on the division, each with the check that shows it."""
    if changed := next((step for step in steps if step.buffers_depend_on_division), None):
        rank = next(rank for rank in changed.reshuffled if rank.buffers)
        state_finding = finding(
            "state-mismatch",
            f"{named(rank.buffers)} depends on how the batch is divided between {many}, from step {changed.number} on",
            path=rank.buffers[0],
            location=rank.buffer_at,
            help="update it from the global batch, and not from one device's part",
        )
        yield state_finding, Check.STATE
    differing = [step for step in steps if step.gradient_depends_on_division]
    clear = [step for step in differing if not step.worst.is_slight or step.worst.is_short]
    is_frequent = tolerances.is_recurring(len(differing), len(steps))
    if not (clear or is_frequent) or (changed and differing[0].number + 1 >= changed.number):
        return
    first, only_short = differing[0], all(step.worst.is_short for step in differing)
    gradient_finding = finding(
        "gradient-mismatch",
        f"the gradient depends on how the batch is divided between {many}"
        + (", only on the short last batch" if only_short else ""),
        severity="warning" if only_short else None,
        path=first.worst.gradients[0],
        location=_first_departure(first) or first.worst.backward_at,
        notes=[
            f"at step {first.number}, from the same weights, the same samples divided another way give a gradient "
            f"that is {first.worst.gradient_gap:.1%} apart",
            f"this is so in {len(differing)} of {count(len(steps), 'step')}" if differing[1:] else "",
        ],
        help="weigh each device's loss by its share of the samples, or drop the last batch"
        if only_short
        else "take statistics and counts over the global batch, and clip or edit the gradients after averaging them",
    )
    yield gradient_finding, Check.GRADIENT


def _first_departure(step: ReshuffledStep) -> Location | None:
    """Return the first line whose results, added up over the ranks, change with the division."""
    originals, reshuffles = (
        zip(*(rank.results for rank in run), strict=False) for run in (step.original, step.reshuffled)
    )
    tolerance = tolerances.FLOAT32.tolerance  # with the same shapes and weights, a sample gives the same results
    for before, after in zip(originals, reshuffles, strict=False):
        if len({(result.location, result.operation) for result in (*before, *after)}) > 1:
            return None
        sizes, totals, squares = (
            [sum(getattr(result, name) for result in run) for run in (before, after)]
            for name in ("size", "total", "squares")
        )
        has_same_total = abs(totals[0] - totals[1]) <= tolerance * math.sqrt(squares[0] * sizes[0])
        has_same_squares = before[0].size == 1 or math.isclose(*squares, rel_tol=tolerance)  # a rank's loss may change
        if sizes[0] == sizes[1] and not (has_same_total and has_same_squares):
            return before[0].location
    return None
