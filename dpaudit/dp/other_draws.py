"""The first audit of a call fixes every random draw at a typical value. This finds the draws worth another."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.dp.emulator.runs import Run, Setup
from dpaudit.dp.experiment import Experiment
from dpaudit.sandbox.fixed_draws import HIGH, LOW

_EXTREMES = {LOW: "when a random draw is low", HIGH: "when a random draw is high"}
_BETWEEN = [(eighth + 0.5) / 8 for eighth in range(8)]  # so that each of up to eight choices is made
_MOST_BRANCHES = 6


def other_draws(experiment: Experiment, setup: Setup) -> Iterator[tuple[str, Setup]]:
    """Each with the words for it. The extremes count if they change the output; any draw, if it opens a branch."""
    whole = experiment.whole
    decides = whole.drew_random or whole.drew_one_number
    if whole.rejects_draws or not (decides or whole.drew_masks):
        return
    first = experiment.emulator.whole(experiment.reference_inputs, setup)
    seen = {_branch(first)}
    for draw in (*_EXTREMES, *(_BETWEEN if decides else ())):
        run = experiment.emulator.whole(experiment.reference_inputs, other := replace(setup, draw=draw))
        if run.failure or run.forwards[0].rejects_draws:
            continue
        is_other_output = draw in _EXTREMES and not experiment.same_outcome(first.forwards, run.forwards)
        if len(seen) <= _MOST_BRANCHES and (is_other_output or _branch(run) not in seen):
            seen.add(_branch(run))
            yield _EXTREMES.get(draw, "for some random draws"), other


def _branch(run: Run) -> object:
    return tuple(run.forwards[0].operations), frozenset(run.changes)
