"""Checks a reported training loss. A rank may report its own or all ranks' mean; N or 1/N times either is a fault."""

from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from dpaudit.compare.evidence import Pair
from dpaudit.core import tolerances

MOST_STEPS = 4096


class _Loss(NamedTuple):
    one_device: float
    ranks: Sequence[float]
    samples: int


class Losses:
    """The losses that went into backward in the recent steps, in both runs."""

    def __init__(self) -> None:
        self._steps: deque[_Loss] = deque(maxlen=MOST_STEPS)

    def add(self, one_device: float, ranks: Sequence[float], samples: int) -> None:
        """Note one step's losses."""
        self._steps.append(_Loss(one_device, ranks, samples))

    def has(self, values: Sequence[float]) -> bool:
        """Return whether these values are just the reference's loss of the last step."""
        return bool(self._steps) and list(values) == [self._steps[-1].one_device]

    def _means(self, rank: int) -> Iterator[list[float]]:
        """Yield one device's, the rank's and all ranks' mean loss over the last step, the last two, and so on.

        Each is given with and without the very last step, and weighted by samples or not.
        """
        for skipped, is_weighted in ((0, False), (1, False), (0, True), (1, True)):
            totals, weights = [0.0, 0.0, 0.0], 0
            for loss in list(reversed(self._steps))[skipped:]:
                weight = loss.samples if is_weighted and loss.samples else 1
                values = loss.one_device, loss.ranks[min(rank, len(loss.ranks) - 1)], fmean(loss.ranks)
                totals = [total + weight * value for total, value in zip(totals, values, strict=True)]
                weights += weight
                yield [total / weights for total in totals]

    def are_miscounted(self, reported: Pair, digit: float, rank: int, devices: int) -> bool:
        """Return whether the reference reports a mean loss, and the rank N or 1/N times that mean."""

        def gives(mean: float, value: float) -> bool:
            return abs(mean - value) <= digit + tolerances.SAME_MEAN_LOSS * abs(value)

        return any(
            gives(one_device, reported.one_device)
            and not any(gives(mean, reported.many) for mean in theirs)
            and any(gives(mean * factor, reported.many) for mean in theirs for factor in (devices, 1 / devices))
            for one_device, *theirs in self._means(rank)
        )
