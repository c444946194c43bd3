"""Tells a learning rate that differs on purpose, or by rounded lengths, from a faulty one. Does not import torch."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dpaudit.compare.evidence import Evidence, Pair, Rates, SettingGap, ShortSchedule
from dpaudit.core import tolerances
from dpaudit.report.records import Step


class _Group(NamedTuple):
    """One parameter group's learning rates, at the steps that were kept."""

    steps: Sequence[Rates]
    values: Sequence[Pair]

    @property
    def peaks(self) -> Pair:
        return Pair(*map(max, zip(*self.values, strict=True)))

    @property
    def has_other_pace(self) -> bool:
        counts = self.steps[-1].scheduler_steps
        return counts is not None and counts.many != counts.one_device


def _differing_groups(evidence: Evidence) -> Iterator[_Group]:
    for steps in evidence.rates.values():
        for index in range(max(len(rates.values) for rates in steps)):
            with_group = [rates for rates in steps if index < len(rates.values)]
            values = [rates.values[index] for rates in with_group]
            if not all(math.isclose(*pair, rel_tol=tolerances.SAME_SETTING) for pair in values):
                yield _Group(with_group, values)


def may_be_by_samples(evidence: Evidence) -> bool:
    """Return whether nothing explains the learning rates yet, and the reference's larger batches might."""
    groups = list(_differing_groups(evidence))
    if not (evidence.enlarged and groups) or any(group.has_other_pace for group in groups) or fits_the_ranks(evidence):
        return False
    return not (factor := intended_factor(evidence)) or parting(evidence, factor) is not None


def fits_the_ranks(evidence: Evidence) -> bool:
    """Return whether the schedule is right for the ranks' steps, and too long only for the reference's."""
    return evidence.is_schedule_by_samples or runs_its_course(evidence.curve, evidence.short_schedule)


def intended_factor(evidence: Evidence) -> float | None:
    """Return the factor, N or its root, by which the learning rate seems to be scaled on purpose, or None."""
    factors = list(dict.fromkeys(_likely_factors(evidence)))
    return next((factor for factor in factors if parting(evidence, factor) is None), factors[0] if factors else None)


def _likely_factors(evidence: Evidence) -> Iterator[float]:
    """Yield the ratios between the runs' rates that are N or its root.

    Each is that of the rate that the optimizer was given, of the schedule's peak, or of its end if the ranks' peak is
    higher: a warm-up to the factor may go on while the rate decays.
    """
    devices = evidence.ranks * evidence.replicas
    for group in _differing_groups(evidence) if devices > 1 else ():
        peaks, last = group.peaks, next((pair for pair in reversed(group.values) if pair.one_device), Pair(0, 0))
        has_higher_peak = peaks.many > (1 + tolerances.SCHEDULE_PEAK_MARGIN) * peaks.one_device
        # A warm-up that is stepped N times as often also has N times the rate.
        reached = [peaks.ratio, last.ratio] if has_higher_peak and not group.has_other_pace else []
        for factor in filter(None, (group.steps[0].given, *reached)):
            rules = devices, devices**0.5
            if any(math.isclose(factor, rule, rel_tol=tolerances.DEVICE_COUNT_FACTOR) for rule in rules):
                yield factor


def parting(evidence: Evidence, factor: float) -> SettingGap | None:
    """Return the first learning rate that the intended factor does not explain, or None."""
    gaps = []
    for group in _differing_groups(evidence):
        index = first_unexplained(group.values, factor)
        if index is not None and not _differs_by_rounding(group, factor, evidence):
            rates = group.steps[index]
            gaps.append(SettingGap(rates.step, "lr", group.values[index], rates.location, rates.scheduler_steps))
    return min(gaps, key=lambda gap: gap.step, default=None)


def first_unexplained(values: Sequence[Pair], factor: float) -> int | None:
    """Return the index of the first rates that are not those of one schedule with two peaks, or None.

    The peaks differ by the factor. A warm-up may start, and a decay may end, at a rate that is not scaled.
    """
    most = (1 + tolerances.DEVICE_COUNT_FACTOR) * factor
    for index, (many, one_device) in enumerate(values):
        if not tolerances.NEVER_BELOW_RATE * one_device <= many <= most * one_device:
            return index
    margin = tolerances.SCHEDULE_PEAK_MARGIN * factor * max(pair.one_device for pair in values)
    return min((*_longer_warm_up(values, factor, margin), *_other_decay(values, factor, margin)), default=None)


def _longer_warm_up(values: Sequence[Pair], factor: float, margin: float) -> Iterator[int]:
    """Yield the indices at which the ranks' rate has risen further, after one device's warm-up has ended."""
    end = max(range(len(values)), key=lambda index: values[index].one_device)
    many, one_device = values[end]
    if end and many < factor * one_device - margin:
        yield from (index for index in range(end, len(values)) if values[index].many > many + margin)


def _other_decay(values: Sequence[Pair], factor: float, margin: float) -> Iterator[int]:
    """Yield the indices after the warm-up at which the rates are not equally far from their peaks to a common floor."""
    ratios = [pair.ratio or 0 for pair in values]
    warmed_up = (1 - tolerances.EXACT_FACTOR) * max(ratios)
    start = next(index for index, ratio in enumerate(ratios) if ratio >= warmed_up)
    short = {
        index: pair
        for index, pair in enumerate(values)
        if index > start and pair.many < factor * pair.one_device - margin
    }
    if not short:
        return
    peak, lowest = max(pair.one_device for pair in values), min(short.values(), key=lambda pair: pair.one_device)
    # The line from the peaks through the lowest rates meets the floor where both runs have the same rate.
    excess = lowest.many - lowest.one_device
    floor = peak * (factor * lowest.one_device - lowest.many) / ((factor - 1) * peak - excess)
    for index, (many, one_device) in short.items():
        if floor > tolerances.HIGHEST_FLOOR * peak:
            yield index
        elif one_device > (1 + tolerances.SAME_SETTING) * floor:  # or else max(floor, rate) holds it there
            share = (one_device - floor) / (peak - floor)
            if abs(floor + share * (factor * peak - floor) - many) > margin:
                yield index


def differ_by_rounding(evidence: Evidence, factor: float) -> bool:
    """Return whether the schedules differ, besides the factor, only as accelerate's scheduler makes them."""
    return all(_differs_by_rounding(group, factor, evidence) for group in _differing_groups(evidence))


def _differs_by_rounding(group: _Group, factor: float, evidence: Evidence) -> bool:
    """Return whether the scheduler steps N times for each step, and was planned for that but for a rounded length."""
    counts = group.steps[-1].scheduler_steps
    if not (counts and evidence.ranks > 1 and counts.many == evidence.ranks * counts.one_device):
        return False
    unscaled = [Pair(many / factor, one_device) for many, one_device in group.values]
    return keeps_pace([rates.number for rates in group.steps], unscaled, evidence.loose_length)


def runs_its_course(curve: Sequence[Step], reference: ShortSchedule | None) -> bool:
    """Return whether the ranks' schedule ends with their training, where only the reference's is too long.

    A script that plans by its batch size times the world size does not know that the reference's batches are larger.
    """
    rates = [rate for point in curve if (rate := point.learning_rate[0]) is not None]
    if reference is None or len(rates) < 2:
        return False
    left = tolerances.SCHEDULE_END_STEPS / reference.steps * (max(rates) - reference.planned_rate)
    return rates[-1] < rates[-2] and rates[-1] - reference.planned_rate <= left and rates[-1] < reference.last_rate


def keeps_pace(numbers: Sequence[int], values: Sequence[Pair], stretch: float) -> bool:
    """Return whether one device has each of the ranks' learning rates at about the same step.

    It may be one step away, and further by the share ``stretch`` of the steps so far.
    """
    if len(values) < 2:
        return True
    steps, (many, one_device) = list(numbers), map(list, zip(*values, strict=True))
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
