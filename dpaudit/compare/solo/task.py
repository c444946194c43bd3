"""What a solo run is asked to do, and what it leaves behind. Does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple

from dpaudit.compare.evidence import MetricKey
from dpaudit.report.records import Location

# The files in the run's folder.
READINGS, OBSERVED, RATES = "readings", "observed", "rates"
BEGUN = "begun"  # the script has called a model


class CountTask(NamedTuple):
    """Which variables to set to 1, of those that hold the script's number of processes, and which line to watch."""

    processes: int
    location: Location | None
    variable: int | None  # by its position among them; None for all


@dataclass(frozen=True)
class Task:
    """One solo run. It ends with the script, after ``most_steps``, or once it has a reading for each of ``keys``."""

    most_steps: int
    keys: frozenset[MetricKey] = frozenset()
    evaluated_at: frozenset[Location | None] = frozenset()  # the lines that call a model to evaluate it
    noise_seed: int | None = None  # None leaves the evaluation's outputs as they are
    quiet_steps: int = 0  # evaluations are left as they are until so many steps have been taken
    has_real_clock: bool = True  # or else one that ticks with each reading
    pauses: bool = False  # it waits before it trains and before it evaluates, so that no timing repeats
    count: CountTask | None = None
    reads_rates: bool = False
    is_shortened: bool = True  # by --quick, if the comparison was


class SoloRates(NamedTuple):
    """The learning rates of an optimizer's parameter groups at one of its steps."""

    backwards: int  # the backward passes so far
    values: tuple[float, ...]


class Observed(NamedTuple):
    """What the script has asked for in a solo run, where it gets one device all the same."""

    devices: int = 0  # the most
    world_size: int = 0  # of its process group
    variables: int = 0  # these two for a ``CountTask``: how many it could change, and what the line divides by
    divisors: frozenset[float] = frozenset()


class Reading(NamedTuple):
    """The first value that a solo run reports for a key after an evaluation."""

    value: str  # its repr, so that NaN equals NaN
    training: int  # a hash of the weights after each step so far, and after the one that follows
    last_digit: float = 0.0
    steps: int = 0  # that preceded the evaluation


Readings = dict[MetricKey, Reading]
