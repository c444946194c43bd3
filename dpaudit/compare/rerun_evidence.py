"""The frozen records of the comparisons that change no shape; see ``reruns/``. Does not import torch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from dpaudit.compare.evidence import Pair
from dpaudit.report.records import Location


class Division(Enum):
    """How one run of the reshuffle divides each global batch."""

    ORIGINAL = "original"
    RESHUFFLED = "reshuffled"
    CONTROL = "control"  # each device keeps its samples, in another order


class TracedResult(NamedTuple):
    """Sums over one operation's result on one rank. Added up over the ranks, they do not depend on the division."""

    location: Location | None
    operation: str
    size: int
    total: float
    squares: float


@dataclass(frozen=True)
class RerunStep:
    """One optimizer step of one rank. In the original run nothing differs, and nothing is moved."""

    loss: float
    gradient_norm: float
    samples: int  # over all ranks; 0 in the original run
    parameters: tuple[str, ...]
    backward_at: Location | None
    results: tuple[TracedResult, ...] = ()
    scaled_at: tuple[Location | None, ...] = ()  # in the original run: lines that may bring in the world size

    is_moved: bool = False  # samples have changed their places
    is_exact: bool = True  # the batches provably hold the original's samples, and nothing from their old places
    is_short: bool = False  # the batch was smaller than the usual one
    gradients: tuple[str, ...] = ()  # the parameters whose gradient differs from the original's, the worst first
    norms: Pair = Pair(0.0, 0.0)  # noqa: RUF009 - of the worst, in the original and in this run
    gradient_gap: float = 0.0  # of all together
    is_slight: bool = False  # rounding at a kink could do as much
    buffers: tuple[str, ...] = ()  # those that differ
    buffer_gap: float = 0.0
    buffer_at: Location | None = None  # the line that last wrote the first of them


@dataclass(frozen=True)
class RankRerun:
    """What one rank has measured in one run of the reshuffle."""

    world_size: int
    replicas: int  # of DataParallel
    steps: tuple[RerunStep, ...]
    trained_datasets: frozenset[Hashable] = frozenset()
    is_done: bool = False  # it compares no further step


@dataclass(frozen=True)
class Reshuffle:
    """The runs that were made, each with the records of its ranks in their order."""

    runs: Mapping[Division, Sequence[RankRerun]] = field(default_factory=dict)

    @property
    def original(self) -> Sequence[RankRerun]:
        return self.runs.get(Division.ORIGINAL, ())

    def steps(self, division: Division) -> list[tuple[RerunStep, ...]]:
        """Return all ranks' records of each step that all of them took in this run."""
        return list(zip(*(rank.steps for rank in self.runs.get(division, ())), strict=False))

    @property
    def differs(self) -> bool:
        """Whether a gradient or a buffer has changed with the division."""
        return any(step.gradients or step.buffers for ranks in self.steps(Division.RESHUFFLED) for step in ranks)
