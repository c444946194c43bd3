"""Finds the random draws that are worth another audit. The first audit fixes every draw at a typical value."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.dp.emulator.runs import Run, Setup
from dpaudit.dp.experiment import Experiment
from dpaudit.sandbox.fixed_draws import HIGH, LOW

_EXTREMES = {LOW: "when a random draw is low", HIGH: "when a random draw is high"}
_BETWEEN = [(eighth + 0.5) / 8 for eighth in range(8)]  # so that each of up to eight choices is made
_MAX_BRANCHES = 6


def other_draws(experiment: Experiment, setup: Setup, crashes: bool) -> Iterator[tuple[str, Setup]]:
    """Yield a description and a setup for each other draw to audit.

    The extremes count if they change the output; any draw counts if it opens another branch. If the call ``crashes``
    the verdict is settled, and the draws between the extremes are tried only if one of those counts.
    """
    whole = experiment.whole
    decides = whole.drew_random or whole.drew_one_number
    if whole.rejects_draws or not (decides or whole.drew_masks):
        return
    first = experiment.emulator.whole(experiment.reference_inputs, setup)
    seen, any_counts = {_branch(first)}, False
    for draw in (*_EXTREMES, *(_BETWEEN if decides else ())):
        if draw not in _EXTREMES and crashes and not any_counts:
            return
        run = experiment.emulator.whole(experiment.reference_inputs, other := replace(setup, draw=draw))
        if run.failure or run.forwards[0].rejects_draws:
            continue
        is_other_output = draw in _EXTREMES and not experiment.same_outcome(first.forwards, run.forwards)
        if len(seen) <= _MAX_BRANCHES and (is_other_output or _branch(run) not in seen):
            seen.add(_branch(run))
            any_counts = True
            yield _EXTREMES.get(draw, "for some random draws"), other


def _branch(run: Run) -> object:
    """Return a value that tells runs apart by the operations that they ran and the objects that they changed."""
    return tuple(run.forwards[0].operations), frozenset(run.changes)
