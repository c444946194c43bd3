"""The record of a split run, and the measure of how well it accounts for the one-device result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import fmean

from dpaudit.core.batch import Axes
from dpaudit.dp import structure
from dpaudit.dp.divergence import Alignment
from dpaudit.dp.emulator.runs import Forward, Run
from dpaudit.dp.evidence import Output
from dpaudit.report.records import AxisSource


class Fit(IntEnum):
    """How well a split accounts for an output, from worst to best. The values are averaged to rank splits."""

    CRASHED = -2
    DIFFERENT = 0
    REPEATED = 1  # every replica did all the work
    BY_SHAPE = 2  # it has the one-device shape, but no combination gives the value
    BY_COMBINATION = 4  # a sum, a mean or the like
    BY_SAMPLES = 6  # each replica has its samples' rows


_FIT = {
    **dict.fromkeys(("same", "sum", "mean", "weighted", "max", "min"), Fit.BY_COMBINATION),
    "reduced": Fit.BY_SHAPE,
    "different": Fit.DIFFERENT,
}


@dataclass(frozen=True)
class Layout:
    """The batch axis of each input, and the batch size."""

    axes: Axes
    size: int
    source: AxisSource = "measured"


def even_rows(size: int, count: int) -> list[range]:
    """Return ``size`` samples as at most ``count`` ranges whose lengths differ by one at most."""
    rows = (range(size * index // count, size * (index + 1) // count) for index in range(count))
    return [chunk for chunk in rows if chunk]


@dataclass
class Split:
    """A split run, measured against the reference."""

    run: Run
    size: int
    rows: list[Sequence[int]]  # each replica's samples
    axes: Axes
    by_scatter: bool  # or by our own choice of chunks
    miscounted: bool  # the inputs made different numbers of chunks
    slots: list[structure.Slot]
    outputs: list[Output] = field(default_factory=list)
    wrong: list[int] = field(default_factory=list)  # replicas with a wrong share of some output
    alignments: dict[int, Alignment] = field(default_factory=dict)

    @property
    def measured(self) -> list[Output]:
        """The outputs whose relation to the one-device value is known."""
        return [output for output in self.outputs if output.relation != "unknown"]

    def _fits(self) -> list[Fit]:
        if self.run.crashed or self.miscounted:
            return [Fit.CRASHED]
        is_alone = self.by_scatter and len(self.run.forwards) == 1  # a lone replica's loss is rightly one device's
        if {output.relation for output in self.measured} == {"same"} and not is_alone:
            return [Fit.REPEATED]
        return [_FIT.get(output.relation, Fit.BY_SAMPLES) for output in self.measured] or [Fit.BY_SAMPLES]

    @property
    def fit(self) -> Fit:
        """The fit of the worst output."""
        return min(self._fits())

    @property
    def score(self) -> tuple[Fit, float]:
        """The key that ranks splits: the worst output's fit, then the mean fit."""
        return self.fit, fmean(self._fits())

    @property
    def chunks_are_right(self) -> bool:
        """Whether the chunks were right, so that at most the gather is at fault."""
        reductions = [output for output in self.measured if output.relation in _FIT and output.relation != "same"]
        return self.fit >= Fit.BY_COMBINATION and all(output.is_scalar for output in reductions)

    @property
    def is_wrong(self) -> bool:
        """Whether a replica crashed, or computed something that no gather could make right."""
        return any(forward.failure for forward in self.run.forwards) or any(
            output.relation == "different" for output in self.outputs
        )

    def share_of(self, forward: Forward) -> float:
        """Return the fraction of the samples that one of the run's forwards was given."""
        return len(self.rows[forward.number]) / max(sum(map(len, self.rows)), 1)

    def failing(self) -> int:
        """Return the replica to look into: the first that crashed, or else the last whose values are wrong."""
        forwards = self.run.forwards
        crashed = [index for index, forward in enumerate(forwards) if forward.failure]
        if crashed:
            return crashed[0]
        return self.wrong[-1] if self.wrong else len(forwards) - 1
