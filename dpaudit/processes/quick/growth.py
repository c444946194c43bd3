"""Measures how the counters grow from step to step, and from epoch to epoch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dpaudit.processes.quick.counters import Counter
from dpaudit.processes.quick.ramps import Unit

MOST_SETTLING_STEPS = 2  # after which the loops' pace counts as irregular
MOST_PREFETCHED = 16  # steps that an epoch may have left when a prefetcher has read its last batch


class Totals(NamedTuple):
    """What the script has done so far, or in one unit. Steps and backward passes include those jumped over."""

    steps: int = 0
    backwards: int = 0
    overflows: int = 0  # steps that a GradScaler has skipped


@dataclass(frozen=True)
class Growth:
    """What the counters did in the latest step or epoch. All amounts are by the counter's name."""

    work: Totals = field(default_factory=Totals)
    is_regular: bool = False  # it was a whole unit like the coming ones, so a jump can be measured by it
    steady: Mapping[str, int] = field(default_factory=dict)
    varying: frozenset[str] = frozenset()
    loops: Mapping[str, int] = field(default_factory=dict)  # those that have advanced, steadily or not
    is_settling: bool = False  # the loops have a new pace, and a further step may show which counters keep it


class GrowthMeter:
    """The counters' values at the start of the current step and epoch, and what earlier steps have shown of them."""

    def __init__(self) -> None:
        self._marks: dict[Unit, tuple[dict[str, int], Totals]] = {}
        self._latest: dict[str, int] = {}  # the changes in the latest step
        self._rates: dict[str, int] = {}  # of the counters that have grown alike in two steps in a row
        # The loops that have advanced from one step to the next, each with its position when it was last seen. Behind a
        # prefetcher, a pass has ended before its last step.
        self._step_loops: dict[str, int] = {}
        self._wrapping: set[str] = set()  # counters that have fallen within an epoch, as a place in a buffer does
        self._steps_in_epoch = 0
        self._unsteady_steps = 0  # in a row, in which a loop has advanced otherwise than before
        self._steps_to_drain = 0  # that may remain of an epoch whose loop has ended

    @property
    def is_early_in_epoch(self) -> bool:
        """Whether an index may just have started again. One that is set after the optimizer's step does so late."""
        return self._steps_in_epoch <= 2

    def begins_epoch(self, counters: Mapping[str, Counter]) -> bool:
        """Return whether this is the first step of an epoch: a loop that advances with the steps has started again."""
        if Unit.STEP not in self._marks:
            return True
        return any(key in counters and counters[key].value < position for key, position in self._step_loops.items())

    def measure(self, unit: Unit, counters: Mapping[str, Counter], totals: Totals) -> Growth:
        """Return the growth since the latest mark of this unit. Call it once for each step."""
        self._steps_in_epoch = 1 if unit is Unit.EPOCH else self._steps_in_epoch + 1
        self._steps_to_drain = 0 if unit is Unit.EPOCH else max(self._steps_to_drain - 1, 0)
        if unit not in self._marks:
            return Growth()
        values, earlier_totals = self._marks[unit]
        work = Totals(*(now - earlier for now, earlier in zip(totals, earlier_totals, strict=True)))
        if work.overflows:
            return Growth(work)
        changes = {key: counters[key].value - values[key] for key in counters.keys() & values.keys()}
        growing = {key: amount for key, amount in changes.items() if amount > 0}
        loops = {key: amount for key, amount in growing.items() if counters[key].is_loop}
        steady = {key: amount for key, amount in growing.items() if key not in self._wrapping}
        if unit is Unit.STEP:
            known = self._latest.items() | self._rates.items()
            steady = {key: amount for key, amount in steady.items() if (key, amount) in known}
            self._latest, self._rates = growing, self._rates | steady
            if (self._step_loops.keys() & values.keys()) - counters.keys():
                self._steps_to_drain = MOST_PREFETCHED
            elif loops.keys() - self._step_loops.keys():  # the training has gone on to another loop
                self._steps_to_drain = 0
            self._step_loops |= dict.fromkeys(loops, 0)
            self._unsteady_steps = self._unsteady_steps + 1 if loops.keys() - steady.keys() else 0
            if not self.is_early_in_epoch:
                self._wrapping |= {key for key, amount in changes.items() if amount < 0}
        varying = frozenset(key for key, amount in changes.items() if amount and key not in steady)
        is_settling = 0 < self._unsteady_steps <= MOST_SETTLING_STEPS
        is_regular = not self._steps_to_drain or any(counters[key].remaining is not None for key in loops)
        return Growth(work, is_regular, steady, varying, loops, is_settling)

    def mark(self, unit: Unit, counters: Mapping[str, Counter], totals: Totals) -> None:
        """Begin a new step, and a new epoch if that is the unit."""
        values = {key: counter.value for key, counter in counters.items()}
        self._step_loops |= {key: values[key] for key in self._step_loops.keys() & values.keys()}
        self._marks[Unit.STEP] = self._marks[unit] = values, totals
