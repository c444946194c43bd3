"""Finds the largest value for a ``{}`` in the script's arguments with which the job fits. Does not import torch.

Memory is close to linear in a batch size or a length, so each value to try is read off the line through two earlier
ones. The answer is a value that a run has shown to fit, where the next has been shown not to.
"""

import math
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
_LARGEST_JUMP = 32  # times the largest value that is known to fit
_ROUND = 8  # most scripts accept its multiples, where 1 would break BatchNorm


def has_placeholder(script: Script) -> bool:
    """Return whether an argument is ``{}``, or ends in ``={}``."""
    return any(map(_is_placeholder, script.arguments))


def _is_placeholder(argument: str) -> bool:
    return argument.rpartition("=")[2] == PLACEHOLDER


def next_value(loads: Mapping[int, float], fitting: int, failing: int | None, multiple: int = 1) -> int | None:
    """Return the value to try next, or None if ``fitting`` is the answer.

    Args:
        loads: for each value that was tried, the share of the card that the upper end of its band takes.
        fitting: the largest value that fits, or 0.
        failing: the least that does not, if any.
        multiple: only its multiples are tried.
    """
    lowest = fitting - fitting % multiple + multiple
    if failing is not None and failing <= lowest:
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
    return max(min(guess, highest) // multiple * multiple, lowest)


def _full_at(loads: Mapping[int, float], first: int, second: int) -> int | None:
    """Return the value at which the line through two loads fills the card, or None if that line does not rise."""
    slope = (loads[second] - loads[first]) / (second - first)
    return int(first + (1 - loads[first]) / slope) if slope > 0 else None


def largest_that_fits(script: Script, request: Request, on_run: Callable[[int, Outcome], None]) -> Outcome:
    """Return the outcome of the largest value that fits or, if none does, of the least with which it ran."""
    outcomes: dict[int, Outcome] = {}
    loads: dict[int, float] = {}
    first = math.lcm(_ROUND, request.ranks or request.gpus_per_node)  # a global batch is divided between them
    fitting, failing, value, multiple = 0, None, first, 1
    while len(outcomes) < MOST_RUNS:
        arguments = [part[:-2] + str(value) if _is_placeholder(part) else part for part in script.arguments]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL} if outcomes else {}
        outcomes[value] = outcome = forecast_script(replace(script, arguments=tuple(arguments)), request, **quiet)
        on_run(value, outcome)
        gpus = outcome.report.memory
        verdicts = {gpu.verdict for gpu in gpus}
        is_undecided = "does not fit" not in verdicts and (not gpus or "unknown" in verdicts)
        if outcome.interrupted or (is_undecided and not fitting and not (outcome.failed and failing)):
            return outcome
        if gpus and not outcome.failed:
            loads[value] = max(gpu.most / (gpu.capacity or 1) for gpu in gpus)
        if outcome.failed and fitting and value % first:  # the script may take only round values
            multiple = first
        else:
            fitting, failing = (value, failing) if verdicts == {"fits"} else (fitting, value)
        if (following := next_value(loads, fitting, failing, multiple)) is None:
            break
        latest = list(loads.values())[-2:]
        if failing is None and fitting >= _ROUND * _LARGEST_JUMP and len(latest) == 2 and latest[1] <= latest[0]:
            break  # the value has no more bearing on memory, as with a batch that holds the whole dataset
        value = following
    return _answer(outcomes, fitting, failing, multiple)


def _answer(outcomes: Mapping[int, Outcome], fitting: int, failing: int | None, multiple: int) -> Outcome:
    """Return the outcome to show, with the result of the search in its report."""
    refused = [value for value in outcomes if outcomes[value].failed]
    shown = fitting or min(outcomes.keys() - refused or outcomes)
    outcome = outcomes[shown]
    report, skips = outcome.report, outcome.report.not_checked
    if not fitting:
        opening = f"no value is known to fit; with {shown}"
    elif failing == fitting + 1 and outcomes[failing].report.memory and failing not in refused:
        opening = f"{fitting} is the largest value that fits; with it"
    else:
        opening = f"{fitting} is the largest value that was found to fit; with it"
        if failing is None:
            reason = f"memory no longer grows with {PLACEHOLDER}, so the search found no limit"
        elif failing in refused:
            reason = f"the script fails with {failing}"
        elif multiple > 1 and failing <= fitting + multiple:
            odd = next(value for value in refused if value % multiple)
            reason = f"the script fails with {odd}, so only multiples of {multiple} were tried"
        else:
            reason = "the search was cut short"
        skips = (*skips, NotChecked(f"values above {fitting}", reason))
    compared = f"{opening}, {report.compared.removeprefix('fits: ')}"
    return replace(outcome, report=replace(report, compared=compared, not_checked=skips, largest_value=fitting or None))
