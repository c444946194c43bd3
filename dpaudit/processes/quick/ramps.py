"""Tells whether a number grows evenly with the steps or the epochs, as ``step / total`` does and a loss does not."""

import math
from dataclasses import dataclass
from enum import Enum

MOST_SURPRISES = 3  # an epoch that ends with a shorter step makes that many
_ROUNDING = 1e-6


class Unit(Enum):
    """What a jump is measured in."""

    STEP = "step"
    EPOCH = "epoch"


@dataclass
class Ramp:
    """How a number changes in one unit."""

    time: int
    value: float
    slope: float | None = None  # while it is known to be even
    starts_again: bool = False  # it has gone back, as the share of an epoch that is done does
    surprises: int = 0  # values that the slope did not predict
    _latest_slope: float | None = None

    def update(self, time: int, value: float) -> None:
        """Take in the value at a later time."""
        if time == self.time:
            return
        slope, self.time, self.value = (value - self.value) / (time - self.time), time, value
        earlier, self._latest_slope = self._latest_slope, slope
        if not (slope and math.isfinite(slope)) or self.surprises > MOST_SURPRISES:
            self._give_up()
        elif self.slope is None:
            # The first jump comes after two values, and a share of a count is a multiple of its growth.
            is_share = earlier is None and abs(math.remainder(value / slope, 1)) < _ROUNDING
            self.slope = slope if is_share or math.isclose(slope, earlier or 0, rel_tol=_ROUNDING) else None
        elif slope * self.slope < 0 and self._starts_at(value):
            self.starts_again = True
        elif not 0.5 < slope / self.slope < 2:  # a jump has not moved it, or it was even by chance
            self._give_up()
        elif not math.isclose(slope, self.slope, rel_tol=_ROUNDING):
            self.surprises += 1

    def _starts_at(self, value: float) -> bool:
        return abs(value) <= 2 * abs(self.slope or 0)

    def _give_up(self) -> None:
        self.slope, self.surprises = None, MOST_SURPRISES + 1

    def reaches_in(self, limit: float, now: int) -> int | None:
        """Return in how many units the number comes to a limit, 1 for the coming one; None if it is not expected to."""
        if not (self.slope and math.isfinite(units := (limit - self.value) / self.slope)) or units < -_ROUNDING:
            return None
        return max(math.ceil(units - _ROUNDING), 1) + self.time - now
