"""Tells a schedule whose lengths were rounded otherwise from one that runs at another pace. Does not import torch."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from dpaudit.core import tolerances
from dpaudit.report.records import Step


def keeps_pace(curve: Sequence[Step], stretch: float) -> bool:
    """Return whether one device has each of the ranks' learning rates at about the same step.

    It may be one step away, and further by the share ``stretch`` of the steps so far.
    """
    rates = [(point.step, *point.learning_rate) for point in curve if None not in point.learning_rate]
    if len(rates) < 2:
        return True
    steps, many, one = map(list, zip(*rates, strict=True))
    reaches = [1 + round(step * stretch) for step in steps]
    margin = tolerances.SCHEDULE_PEAK_MARGIN * max(one)
    # One device's schedule goes on as it ended.
    one.append(one[-1] + (one[-1] - one[-2]) / (steps[-1] - steps[-2]) * reaches[-1])
    steps.append(steps[-1] + reaches[-1])
    for step, rate, reach in zip(steps, many, reaches, strict=False):
        near = one[max(bisect_right(steps, step - reach) - 1, 0) : bisect_left(steps, step + reach) + 1]
        if not min(near) - margin <= rate <= max(near) + margin:
            return False
    return True
