"""What a solo run is asked to do, and what it leaves behind. Does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple

from dpaudit.compare.evidence import MetricKey
from dpaudit.report.records import Location

READINGS = "readings"  # the file in the run's folder


@dataclass(frozen=True)
class Task:
    """One solo run. It ends with the script, after ``most_steps``, or once it has a reading for each of ``keys``."""

    most_steps: int
    keys: frozenset[MetricKey] = frozenset()
    evaluated_at: frozenset[Location | None] = frozenset()  # the lines that call a model to evaluate it
    noise_seed: int | None = None  # None leaves the evaluation's outputs as they are
    has_real_clock: bool = True  # or else one that ticks with each reading
    pauses: bool = False  # it waits before it trains and before it evaluates, so that no timing repeats


class Reading(NamedTuple):
    """The first value that a solo run reports for a key after an evaluation."""

    value: str  # its repr, so that NaN equals NaN
    training: int  # a hash of the weights after each step so far, and after the one that follows
    last_digit: float = 0.0


Readings = dict[MetricKey, Reading]
