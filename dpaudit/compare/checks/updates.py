"""Compares the optimizers' settings before a step, and what the step did to the weights."""

import math

from dpaudit.compare.checks import differences
from dpaudit.compare.checks.differences import Difference
from dpaudit.compare.checks.rounding import of_dtype
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import Pair, Rates, SettingGap
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import numerics, tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.observe.optimizers import Hyperparameters
from dpaudit.processes import pacing
from dpaudit.report.records import Location


def compare_settings(theirs: StepFacts, ours: StepFacts, settings: Hyperparameters, step: int) -> list[SettingGap]:
    """Return a gap for each of the reference's ``settings`` that differs, from the first group in which it does."""
    gaps: dict[str, SettingGap] = {}
    for (group, name), value in settings.items():
        other = theirs.settings.get((group, name), value)
        if other != value and not math.isclose(other, value, rel_tol=tolerances.SAME_SETTING):
            gaps.setdefault(name, SettingGap(step, name, Pair(other, value), *_schedule(theirs, ours)))
    return list(gaps.values())


def rates(theirs: StepFacts, ours: StepFacts, settings: Hyperparameters, state: ReplayState, number: int) -> Rates:
    """Return both runs' learning rates at the optimizer's step of this ``number``."""
    values = tuple(Pair(theirs.settings.get(key, value), value) for key, value in settings.items() if key[1] == "lr")
    given = Pair(theirs.given_rate, ours.given_rate).ratio
    progress = state.earlier_backwards + state.backwards, pacing.has_jumped
    return Rates(state.step, number, values, *_schedule(theirs, ours), given, theirs.trained, *progress)


def _schedule(theirs: StepFacts, ours: StepFacts) -> tuple[Location | None, Pair | None]:
    """Return the line to show for a setting, and how often each run has stepped its schedulers, if at all."""
    # A scheduler takes its first step as it is made.
    counts = Pair(theirs.scheduler_steps - 1, ours.scheduler_steps - 1) if theirs.scheduler_steps > 1 else None
    has_other_pace = counts and counts.many != counts.one_device
    is_stepped_by_script = has_other_pace and theirs.scheduled_at != theirs.backward_at  # and not by a trainer
    return (theirs.scheduled_at if is_stepped_by_script else theirs.scheduler_at) or theirs.optimizer_at, counts


def compare_updates(theirs: Tensors, ours: Tensors, before: Tensors, rounding: float) -> Difference | None:
    """Return how the two runs' updates from the weights ``before`` differ, if they do."""
    with private_dispatcher.unobserved():
        have_parted = any(
            ours[name].shape == theirs[name].shape
            and numerics.gap(theirs[name], ours[name], tolerances.FEW_ROUNDINGS * of_dtype(ours[name].dtype)).outliers
            for name in ours.keys() & theirs.keys()
        )
    if not have_parted:
        return None
    difference = differences.difference(differences.minus(theirs, before), differences.minus(ours, before), rounding)
    return difference if difference.names else None
