"""Finds the largest value for a ``{}`` in the script's arguments with which the job fits. Does not import torch.

Memory is close to linear in a batch size or a length, so each value to try is read off the line through two earlier
ones. The answer is a value that a run has shown to fit, where the next has been shown not to.
"""

import subprocess
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dpaudit.fit.driver import Request, forecast_script
from dpaudit.processes.plan import Script
from dpaudit.processes.supervisor import Outcome
from dpaudit.report.records import NotChecked

PLACEHOLDER = "{}"
MOST_RUNS = 16
_RUNS_BEFORE_HALVING = 6  # while only one value is known to be too large
_FIRST, _LARGEST_JUMP = 8, 32  # most scripts accept a multiple of 8, where 1 would break BatchNorm


def has_placeholder(script: Script) -> bool:
    """Return whether an argument is ``{}``, or ends in ``={}``."""
    return any(map(_is_placeholder, script.arguments))


def _is_placeholder(argument: str) -> bool:
    return argument.rpartition("=")[2] == PLACEHOLDER


def next_value(loads: Mapping[int, float], fitting: int, failing: int | None) -> int | None:
    """Return the value to try next, or None if ``fitting`` is the answer.

    Args:
        loads: for each value that was tried, the share of the card that the upper end of its band takes.
        fitting: the largest value that fits, or 0.
        failing: the least that does not, if any.
    """
    if failing == fitting + 1:
        return None
    highest = fitting * _LARGEST_JUMP if failing is None else failing - 1
    too_large = sorted(value for value in loads if loads[value] > 1)
    guess: int | None = None
    if failing is None:
        guess = (_full_at(loads, *sorted(loads)[-2:]) or highest) if len(loads) > 1 else fitting * 4
    elif len(too_large) > 1:  # small values may lie on a flat stretch, where the optimizer's step sets the peak
        guess = _full_at(loads, *too_large[:2])
    elif too_large and fitting in loads and len(loads) < _RUNS_BEFORE_HALVING:
        guess = _full_at(loads, fitting, too_large[0])
    if guess is None or (failing is not None and not fitting <= guess <= failing):
        guess = (fitting + highest + 1) // 2
    return min(max(guess, fitting + 1), highest)


def _full_at(loads: Mapping[int, float], first: int, second: int) -> int | None:
    """Return the value at which the line through two loads fills the card, or None if that line does not rise."""
    slope = (loads[second] - loads[first]) / (second - first)
    return int(first + (1 - loads[first]) / slope) if slope > 0 else None


def largest_that_fits(script: Script, request: Request, on_run: Callable[[int, Outcome], None]) -> Outcome:
    """Return the outcome of the largest value that fits or, if none does, of the least that was tried."""
    outcomes: dict[int, Outcome] = {}
    loads: dict[int, float] = {}
    fitting, failing, value = 0, None, _FIRST
    while len(outcomes) < MOST_RUNS:
        arguments = [part[:-2] + str(value) if _is_placeholder(part) else part for part in script.arguments]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL} if outcomes else {}
        outcomes[value] = outcome = forecast_script(replace(script, arguments=tuple(arguments)), request, **quiet)
        on_run(value, outcome)
        gpus = outcome.report.memory
        verdicts = {gpu.verdict for gpu in gpus}
        if outcome.interrupted or (
            not fitting and "does not fit" not in verdicts and (not gpus or "unknown" in verdicts)
        ):
            return outcome
        if gpus and not outcome.failed:
            loads[value] = max(gpu.most / (gpu.capacity or 1) for gpu in gpus)
        fitting, failing = (value, failing) if verdicts == {"fits"} else (fitting, value)
        if (following := next_value(loads, fitting, failing)) is None:
            break
        if fitting >= _FIRST * _LARGEST_JUMP and len(set(loads.values())) == 1 and failing is None:
            break  # the value has no bearing on memory
        value = following
    return _answer(outcomes, fitting, failing)


def _answer(outcomes: Mapping[int, Outcome], fitting: int, failing: int | None) -> Outcome:
    outcome = outcomes[fitting or min(outcomes)]
    report, skips = outcome.report, outcome.report.not_checked
    if not fitting:
        opening = f"no value is known to fit; with {min(outcomes)}"
    elif failing == fitting + 1 and outcomes[failing].report.memory and not outcomes[failing].failed:
        opening = f"{fitting} is the largest value that fits; with it"
    else:
        opening = f"{fitting} is the largest value that was found to fit; with it"
        if failing is None:
            reason = f"memory hardly grows with {PLACEHOLDER}, so the search found no limit"
        else:
            reason = f"the script fails with {failing}" if outcomes[failing].failed else "the search was cut short"
        skips = (*skips, NotChecked(f"values above {fitting}", reason))
    compared = f"{opening}, {report.compared.removeprefix('fits: ')}"
    return replace(outcome, report=replace(report, compared=compared, not_checked=skips, largest_value=fitting or None))
