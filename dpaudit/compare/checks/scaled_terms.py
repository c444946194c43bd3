"""Finds a term of the loss that is off by the world size, also where another fault has already changed its value.

Each number that is reduced from the samples has a gradient, which says how much they count in the loss. With 4 samples
on each of two ranks, ``errors.sum() / 4`` gives each error 1/4 on its rank and 1/8 after DDP's average, as
``errors.sum() / 8`` does on one device. That holds whatever the errors are.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.evidence import Origin
from dpaudit.core import tolerances
from dpaudit.report.records import Location


class Scalar(NamedTuple):
    """A single number on the way to backward. It ``is_term`` if it is reduced from a part for each sample."""

    location: Location | None
    operation: str
    is_term: bool
    ours: Summary
    theirs: Sequence[Summary]

    @property
    def weight(self) -> float:
        """How much of the ranks' objective it makes up, over one device's: its value times its gradient."""
        many = fmean(other.total * other.gradient.total for other in self.theirs)
        return _ratio_of(many, self.ours.total * self.ours.gradient.total)

    @property
    def value(self) -> float:
        """The ranks' mean value, over one device's."""
        return _ratio_of(fmean(other.total / other.size for other in self.theirs), self.ours.total)

    @property
    def gain(self) -> float:
        """The factor by which its operation multiplies, over one device's."""
        gains = [other.gain for other in self.theirs if other.gain is not None] or [math.nan]
        return _ratio_of(fmean(gains), self.ours.gain or 0.0)

    def weighs(self, factor: float) -> bool:
        """Return whether the samples of this term count ``factor`` times as much as on one device."""
        if self.operation not in ("sum", "mean"):  # a loss function, in which the values cannot be taken out
            return math.isclose(self.weight, factor, rel_tol=tolerances.TERM_WEIGHT)
        many = fmean((other.gain or 0.0) * other.gradient.total for other in self.theirs)
        share = _ratio_of(many, (self.ours.gain or 0.0) * self.ours.gradient.total)
        return math.isclose(share, factor, rel_tol=tolerances.EXACT_FACTOR) and _is_nearer(self.weight, factor)


def origin(scalars: Sequence[Scalar], world_size: int, norm_ratio: float) -> Origin | None:
    """Return the line that brings a factor of the world size into a term, or None.

    Ranks that sum their gradients rightly have that factor in all terms. So another term must lack it, or the
    ratio of the gradients' norms must show it.
    """
    terms = [number for number in scalars if number.is_term]
    for factor in (1 / world_size, world_size) if world_size > 1 else ():
        scaled = [term for term in terms if term.weighs(factor)]
        if scaled and (any(term.weighs(1) for term in terms) or _is_nearer(norm_ratio, factor)):
            multiplying = (
                number
                for number in scalars
                if math.isclose(number.gain, factor, rel_tol=tolerances.EXACT_FACTOR)
                and _is_nearer(number.weight, factor)
                and (number.operation == "sum" or not number.is_term)
            )
            number = next(multiplying, scaled[0])
            return Origin("term", number.location, number.operation, ratio=factor)
    return None


def _is_nearer(ratio: float, factor: float) -> bool:
    """Return whether a ratio is nearer to this factor than to 1 or to its square, on a logarithmic scale."""
    return ratio > 0 and abs(math.log(ratio / factor)) < abs(math.log(factor)) / 2


def _ratio_of(many: float, one_device: float) -> float:
    """Return the ranks' value over one device's, or NaN if that is zero."""
    return many / one_device if one_device else math.nan
