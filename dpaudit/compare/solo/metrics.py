"""Measures which reported numbers are an evaluation's results: those that depend on its outputs. No torch.

Two solo runs are alike in all, down to a clock that ticks, except that one has noise in its evaluations. A number
that moves may be a result. Both runs are then repeated with the real clock and with pauses, and each must give its
number again. A timing or a memory figure does not, and a training loss does not move.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from dpaudit.compare.evidence import Evidence, MetricCandidate, MetricKey, MetricResults
from dpaudit.compare.solo.runs import SoloOutcome
from dpaudit.compare.solo.task import Reading, Readings, Task
from dpaudit.core import tolerances
from dpaudit.report.records import NotChecked
from dpaudit.report.wording import listing, short_place

NOISE_SEEDS = (1, 2, 3)  # with few samples, noise leaves an accuracy as it was about one time in ten

Run = Callable[..., list[SoloOutcome]]  # takes tasks


def settled(evidence: Evidence, run: Run) -> Evidence:
    """Return the evidence with each candidate made a metric or dropped. Nothing is run if no answer would matter."""
    results = evidence.metrics
    candidates = {each.key: each for each in results.candidates if each.key not in results.gaps}
    differing = [candidate for candidate in candidates.values() if candidate.gap]
    if not (needed := differing or ([] if results.compared or results.gaps else list(candidates.values()))):
        return evidence
    # With one rank's batch size, one device takes a step for each rank.
    most_steps = (max(candidate.step for candidate in needed) + 1) * evidence.ranks * evidence.replicas
    task = Task(most_steps, frozenset(candidates), results.evaluated_at, has_real_clock=False)
    plain, disturbed = run(task, replace(task, noise_seed=NOISE_SEEDS[0]))
    answers = _measure(candidates, task, run, plain.readings, disturbed.readings)
    settled_results = _with_answers(results, candidates, answers)
    # A run that fails before it gets to a number has not shown that the number is no result.
    readings = [outcome.readings for outcome in (plain, disturbed) if outcome.has_failed]
    lost = [each.key for each in differing if any(each.key not in read for read in readings) and not each.is_likely]
    if lost and not settled_results.gaps:
        reason = (
            "it follows an evaluation and differs from one device's, and the run that measures whether it is a result "
            "failed; print it with six digits or more"
        )
        skip = NotChecked(f"the number at {short_place(lost[0].place)}", reason, "inconclusive")
        settled_results = replace(settled_results, skips=(*settled_results.skips, skip))
    return replace(evidence, metrics=settled_results)


def _measure(
    candidates: Mapping[MetricKey, MetricCandidate], task: Task, run: Run, plain: Readings, disturbed: Readings
) -> dict[MetricKey, bool]:
    """Return, for each candidate that could be measured, whether it depends on the evaluation's outputs.

    The readings are those of the task as it is, and with the first noise.
    """
    answers: dict[MetricKey, bool] = {}
    for seed in NOISE_SEEDS:
        if seed != NOISE_SEEDS[0]:
            unmoved = (candidates[key] for key, has_moved in answers.items() if not has_moved)
            tied = (each.key for each in unmoved if each.may_tie and abs(float(plain[each.key].value)) <= 100)
            if not (keys := frozenset(tied)):
                break
            (outcome,) = run(replace(task, keys=keys, noise_seed=seed))
            disturbed = outcome.readings
        moved = _moved(plain, disturbed, candidates)
        if keys := frozenset(key for key, has_moved in moved.items() if has_moved and candidates[key].gap):
            again = replace(task, keys=keys, has_real_clock=True, pauses=True)
            repeats = [(again, plain), (replace(again, noise_seed=seed), disturbed)]
            if all(candidates[key].is_likely for key in keys):
                repeats.pop()  # the arithmetic is as good a witness
            outcomes = run(*(repeated for repeated, _ in repeats))
            for key in keys:
                if any(now.readings.get(key) != then[key] for now, (_, then) in zip(outcomes, repeats, strict=True)):
                    del moved[key]
                    answers.pop(key, None)
        answers |= moved
    return answers


def _moved(
    plain: Readings, disturbed: Readings, candidates: Mapping[MetricKey, MetricCandidate]
) -> dict[MetricKey, bool]:
    """Return whether each number has moved. That tells nothing if the noise has found its way into the training."""
    moved = {}
    for key in (key for key in plain if key in disturbed):
        before, after = plain[key], disturbed[key]
        if before.value == after.value or not (candidates[key].is_likely or _is_beyond_jitter(before, after)):
            moved[key] = False
        elif before.training == after.training:
            moved[key] = True
    return moved


def _is_beyond_jitter(before: Reading, after: Reading) -> bool:
    digits = tolerances.MOVED_DIGITS * min(before.last_digit, after.last_digit)
    return not math.isclose(float(before.value), float(after.value), rel_tol=tolerances.MOVED_SHARE, abs_tol=digits)


def _with_answers(
    results: MetricResults, candidates: Mapping[MetricKey, MetricCandidate], answers: Mapping[MetricKey, bool]
) -> MetricResults:
    """Return the results with the candidates that are metrics. Without an answer, arithmetic decides if it can."""
    metrics = [candidate for key, candidate in candidates.items() if answers.get(key, candidate.is_likely)]
    unknown = dict.fromkeys(
        f"`{key.label}`" if key.label else "a number without a label"
        for key, candidate in candidates.items()
        if candidate.gap and key not in answers and not candidate.is_likely
    )
    return replace(
        results,
        compared={**results.compared, **{metric.key: metric.key.label for metric in metrics}},
        gaps={**results.gaps, **{metric.key: metric.gap for metric in metrics if metric.gap}},
        not_compared=(*results.not_compared, *([f"{listing(unknown, 4)} (no proven metric)"] if unknown else [])),
        candidates=(),
    )
