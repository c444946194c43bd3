"""Tells a learning rate that differs on purpose, or by rounded lengths, from a faulty one. Does not import torch."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from dpaudit.compare.evidence import RateRatios, SettingGap, ShortSchedule
from dpaudit.core import tolerances
from dpaudit.report.records import Step


def intended_factor(gap: SettingGap, ratios: RateRatios | None, devices: int) -> float | None:
    """Return the factor, N or its root, by which the learning rate is scaled on purpose, or None.

    It is that of the schedule's peak, or of the rate that the optimizer was given. A warm-up may start, and a decay
    may end, at a rate that is not scaled.
    """
    is_same_pace = gap.scheduler_steps is None or gap.scheduler_steps.many == gap.scheduler_steps.one_device
    if gap.name != "lr" or devices == 1 or ratios is None or not is_same_pace:
        return None
    margin = tolerances.DEVICE_COUNT_FACTOR
    for factor in filter(None, (ratios.given, ratios.peaks.ratio)):
        is_rule = any(math.isclose(factor, rule, rel_tol=margin) for rule in (devices, devices**0.5))
        if is_rule and ratios.least >= tolerances.NEVER_BELOW_RATE and ratios.largest <= (1 + margin) * factor:
            return factor
    return None


def runs_its_course(curve: Sequence[Step], reference: ShortSchedule | None) -> bool:
    """Return whether the ranks' schedule ends with their training, where only the reference's is too long.

    A script that plans by its batch size times the world size does not know that the reference's batches are larger.
    """
    rates = [rate for point in curve if (rate := point.learning_rate[0]) is not None]
    if reference is None or len(rates) < 2:
        return False
    left = tolerances.SCHEDULE_END_STEPS / reference.steps * (max(rates) - reference.planned_rate)
    return rates[-1] < rates[-2] and rates[-1] - reference.planned_rate <= left and rates[-1] < reference.last_rate


def keeps_pace(curve: Sequence[Step], stretch: float) -> bool:
    """Return whether one device has each of the ranks' learning rates at about the same step.

    It may be one step away, and further by the share ``stretch`` of the steps so far.
    """
    rates = [(point.step, *point.learning_rate) for point in curve if None not in point.learning_rate]
    if len(rates) < 2:
        return True
    steps, many, one_device = map(list, zip(*rates, strict=True))
    reaches = [1 + round(step * stretch) for step in steps]
    margin = tolerances.SCHEDULE_PEAK_MARGIN * max(one_device)
    # One device's schedule goes on as it ended.
    one_device.append(one_device[-1] + (one_device[-1] - one_device[-2]) / (steps[-1] - steps[-2]) * reaches[-1])
    steps.append(steps[-1] + reaches[-1])
    for step, rate, reach in zip(steps, many, reaches, strict=False):
        near = one_device[max(bisect_right(steps, step - reach) - 1, 0) : bisect_left(steps, step + reach) + 1]
        if not min(near) - margin <= rate <= max(near) + margin:
            return False
    return True
