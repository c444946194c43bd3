"""Finds out whether a learning rate differs only because the reference got larger batches. Does not import torch.

A script may count its steps as ``len(dataset) // (batch_size * world_size)``. The reference then plans for one rank's
batch size, and so for N times the steps that it takes. A solo run does take them. The ranks' schedule is right if it
has that run's rate after the same number of samples, or if both come to the same end and the reference does not.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from dpaudit.compare.evidence import Evidence, Pair, Rates
from dpaudit.compare.solo.metrics import Run
from dpaudit.compare.solo.task import SoloRates, Task
from dpaudit.core import tolerances

_TYPICAL_STEPS = 16  # the first, from which the backward passes of one step are counted


class _Curve(NamedTuple):
    """One parameter group's learning rates in the solo run, and the iteration of each, from 0."""

    iterations: Sequence[float]
    rates: Sequence[float]

    def between(self, first: float, last: float) -> list[float]:
        """Return the rates over these iterations. There are none if the run took no step that early, or that late."""
        if last < self.iterations[0] or first > self.iterations[-1]:
            return []
        inner = self.rates[bisect_left(self.iterations, first) : bisect_left(self.iterations, last)]
        return [self._at(first), *inner, self._at(last)]

    def _at(self, iteration: float) -> float:
        after = min(bisect_left(self.iterations, iteration), len(self.rates) - 1)
        if not after or not self.iterations[after - 1] < iteration < self.iterations[after]:
            return self.rates[after]
        start, end = self.iterations[after - 1 : after + 1]
        return self.rates[after] + (self.rates[after - 1] - self.rates[after]) * (end - iteration) / (end - start)


class _Group(NamedTuple):
    """A parameter group whose learning rate differs between the ranks and the reference."""

    optimizer: int  # by the order of the optimizers' first steps
    number: int  # among its groups
    steps: Sequence[Rates]
    factor: float  # by which the ranks' rate is scaled on purpose

    @property
    def values(self) -> list[Pair]:
        return [rates.values[self.number] for rates in self.steps]

    @property
    def differs_before_any_jump(self) -> bool:
        pairs = (rates.values[self.number] for rates in self.steps if not rates.follows_jump)
        return any(_differs(many, self.factor * one_device) for many, one_device in pairs)

    @property
    def ends_below_the_reference(self) -> bool:
        """Whether the ranks' rate falls up to their last step, where the reference's has some way to go."""
        *earlier, last = self.values
        margin = tolerances.SCHEDULE_PEAK_MARGIN * max(pair.many for pair in self.values)
        return bool(earlier) and last.many < min(earlier[-1].many, self.factor * last.one_device - margin)

    def in_solo_run(self, solo: Sequence[Sequence[SoloRates]]) -> _Curve | None:
        steps = solo[self.optimizer] if self.optimizer < len(solo) else ()
        steps = [step for step in steps if self.number < len(step.values)]
        rates = [step.values[self.number] for step in steps]
        return _Curve(_iterations([step.backwards for step in steps]), rates) if steps else None


def settled(evidence: Evidence, run: Run) -> Evidence:
    """Return the evidence with ``is_schedule_by_samples`` set, if a solo run bears the ranks' learning rates out."""
    devices = len(evidence.batch_sizes) * evidence.replicas
    if devices < 2 or not (groups := list(_differing_groups(evidence, devices))):
        return evidence
    steps = [rates for optimizer in evidence.rates.values() for rates in optimizer]
    first_steps = max((rates.step for rates in steps if not rates.follows_jump), default=0)
    has_jumped, solo = any(rates.follows_jump for rates in steps), None

    def solo_rates(steps: int, is_shortened: bool) -> Sequence[Sequence[SoloRates]]:
        most_steps = math.ceil((steps + 1) * devices * (1 + tolerances.SCHEDULE_STRETCH))
        (outcome,) = run(Task(most_steps, reads_rates=True, is_shortened=is_shortened))
        return outcome.rates

    if all(group.differs_before_any_jump for group in groups):
        solo = solo_rates(first_steps, is_shortened=False)
        if all(_keeps_pace(group, group.in_solo_run(solo), devices) for group in groups):
            return replace(evidence, is_schedule_by_samples=True)
        if has_jumped:  # within so few steps, no warm-up of fixed length can be why
            return evidence
    if not all(group.ends_below_the_reference for group in groups):
        return evidence
    if solo is None:
        solo = solo_rates(evidence.steps, is_shortened=True)
    return replace(evidence, is_schedule_by_samples=all(_ends_alike(each, each.in_solo_run(solo)) for each in groups))


def _differing_groups(evidence: Evidence, devices: int) -> Iterator[_Group]:
    for optimizer, steps in enumerate(evidence.rates.values()):
        given = steps[0].given or 1.0
        rules = devices, devices**0.5
        is_scaled = any(math.isclose(given, rule, rel_tol=tolerances.DEVICE_COUNT_FACTOR) for rule in rules)
        for number in range(max(len(rates.values) for rates in steps)):
            with_group = [rates for rates in steps if number < len(rates.values)]
            group = _Group(optimizer, number, with_group, given if is_scaled else 1.0)
            if any(_differs(many, group.factor * one_device) for many, one_device in group.values):
                yield group


def _differs(rate: float, other: float) -> bool:
    return not math.isclose(rate, other, rel_tol=tolerances.SAME_SETTING)


def _iterations(backwards: Sequence[int]) -> list[float]:
    """Return each step's iteration, from the backward passes up to it. Steps that GradScaler skipped count too."""
    per_step = median_low(later - earlier for earlier, later in pairwise([0, *backwards[:_TYPICAL_STEPS]]))
    return [count / per_step - 1 if per_step else float(step) for step, count in enumerate(backwards)]


def _keeps_pace(group: _Group, solo: _Curve | None, devices: int) -> bool:
    """Return whether each of the ranks' rates is one that the solo run has on about the same samples.

    Only the steps before ``--quick``'s first jump are known to follow each other.
    """
    if solo is None:
        return False
    stretch, factor, has_shown = 1 + tolerances.SCHEDULE_STRETCH, group.factor, False
    iterations = _iterations([rates.backwards for rates in group.steps if not rates.follows_jump])
    for iteration, (many, one_device) in zip(iterations, group.values, strict=False):
        first, last = devices * iteration / stretch, (devices * (iteration + 1) - 1) * stretch
        if last < solo.iterations[0]:
            continue
        if not (near := solo.between(first, last)):
            return False
        unscaled_start = (factor - 1) * solo.rates[0] if solo.rates[0] < near[-1] else 0.0  # of a warm-up
        margin = tolerances.SAME_SETTING * many
        if not factor * min(near) - unscaled_start - margin <= many <= factor * max(near) + margin:
            return False
        has_shown |= _differs(many, factor * one_device)
    return has_shown


def _ends_alike(group: _Group, solo: _Curve | None) -> bool:
    """Return whether the solo run's last rate is much nearer to the ranks' than the reference's is.

    With its finer steps it comes at least as far. Ranks that are lower still have reached their floor too early.
    """
    many, one_device = group.values[-1]
    if solo is None:
        return False
    apart = many - group.factor * solo.rates[-1]
    return (
        -tolerances.SAME_SETTING * many <= apart <= tolerances.SCHEDULE_END_SHARE * (group.factor * one_device - many)
    )
