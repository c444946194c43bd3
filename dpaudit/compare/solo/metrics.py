"""Measures which reported numbers are an evaluation's results: those that depend on its outputs. No torch.

Two solo runs are alike in all, down to a clock that ticks, except that one has noise in its evaluations. A number
that moves may be a result. Both runs are then repeated with the real clock and with pauses, and each must give its
number again. A timing or a memory figure does not, and a training loss does not move.

A number that differs from one device's, and for which these runs give no answer, stays *unsettled*.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto

from dpaudit.compare.evidence import Evidence, MetricCandidate, MetricKey, MetricResults
from dpaudit.compare.solo.runs import SoloOutcome
from dpaudit.compare.solo.task import Reading, Readings, Task
from dpaudit.core import tolerances
from dpaudit.report.wording import listing

NOISE_SEEDS = (1, 2, 3)  # with few samples, noise leaves an accuracy as it was about one time in ten

Run = Callable[..., list[SoloOutcome]]  # takes tasks


class _Answer(Enum):
    """What noise in the evaluations does to a number."""

    MOVES = auto()
    STAYS = auto()
    VARIES = auto()  # from run to run, with or without noise


def settled(evidence: Evidence, run: Run, for_the_record: bool = True) -> Evidence:
    """Return the evidence with each candidate made a metric, dropped or left unsettled.

    Nothing is run if no answer would matter. Without ``for_the_record``, naming the metrics that agree does not.
    """
    results = evidence.metrics
    candidates = [candidate for candidate in results.candidates if candidate.key not in results.gaps]
    has_metric = bool(results.compared or results.gaps)
    needs_metric = not has_metric and (for_the_record or bool(results.ranks_only) or not evidence.steps)
    if not (needed := [each for each in candidates if each.gap] or (candidates if needs_metric else [])):
        return evidence
    last_step = max(candidate.step for candidate in needed)
    on_the_way = {candidate.key: candidate for candidate in candidates if candidate.step <= last_step}
    # With one rank's batch size, one device takes a step for each rank.
    most_steps = (last_step + 1) * evidence.ranks * evidence.replicas
    task = Task(most_steps, frozenset(on_the_way), results.evaluated_at, has_real_clock=False)
    answers = _Measurement(on_the_way, task, run).answers(needs_metric)
    return replace(evidence, metrics=_with_answers(results, on_the_way, answers))


class _Measurement:
    """The runs for one set of candidates. ``task`` is that of the run without noise."""

    def __init__(self, candidates: Mapping[MetricKey, MetricCandidate], task: Task, run: Run) -> None:
        self._candidates, self._task, self._run = candidates, task, run
        self._plain: Readings = {}
        self._answers: dict[MetricKey, _Answer] = {}

    def answers(self, needs_metric: bool) -> dict[MetricKey, _Answer]:
        """Make the runs, and return the answer for each candidate that could be measured.

        With ``needs_metric``, it also matters whether there is a metric among the numbers that agree.
        """
        noisy = replace(self._task, noise_seed=NOISE_SEEDS[0])
        plain, disturbed = self._run(self._task, noisy)
        self._plain = plain.readings
        self._judge(noisy, disturbed.readings)
        self._break_ties(needs_metric and _Answer.MOVES not in self._answers.values())
        self._spare_earlier_evaluations(noisy)
        return self._answers

    def _may_tie(self, key: MetricKey) -> bool:
        """Return whether the number has stayed, but is so coarse that other noise may move it."""
        is_coarse = self._candidates[key].may_tie and abs(float(self._plain[key].value)) <= 100
        return is_coarse and self._answers.get(key) is _Answer.STAYS

    def _break_ties(self, of_agreeing: bool) -> None:
        tied = frozenset(key for key in filter(self._may_tie, self._answers) if of_agreeing or self._differs(key))
        tasks = [replace(self._task, keys=tied, noise_seed=seed) for seed in NOISE_SEEDS[1:] if tied]
        for task, outcome in zip(tasks, self._run(*tasks) if tasks else (), strict=True):
            self._judge(task, {key: outcome.readings[key] for key in filter(self._may_tie, outcome.readings)})

    def _spare_earlier_evaluations(self, noisy: Task) -> None:
        """Measure again what noise in an earlier evaluation may have spoilt, as through early stopping."""
        keys = frozenset(key for key in self._plain if self._differs(key) and key not in self._answers)
        if not (quiet_steps := min((self._plain[key].steps for key in keys), default=0)):
            return
        (outcome,) = self._run(task := replace(noisy, keys=keys, quiet_steps=quiet_steps))
        self._judge(task, outcome.readings)
        for key in filter(self._may_tie, keys & self._answers.keys()):  # it may be the best of all evaluations
            del self._answers[key]

    def _differs(self, key: MetricKey) -> bool:
        return self._candidates[key].gap is not None

    def _judge(self, noisy: Task, disturbed: Readings) -> None:
        """Note what this run's noise has done. A number that moves tells nothing if the training has changed too."""
        moved = set()
        for key in self._plain.keys() & disturbed.keys():
            before, after = self._plain[key], disturbed[key]
            if before.value == after.value or not (self._candidates[key].is_likely or _is_beyond_jitter(before, after)):
                self._answers[key] = _Answer.STAYS
            elif before.training == after.training:
                self._answers[key] = _Answer.MOVES
                moved.add(key)
        if keys := frozenset(filter(self._differs, moved)):
            self._repeat(keys, [(self._task, self._plain), (noisy, disturbed)])

    def _repeat(self, keys: frozenset[MetricKey], runs: list[tuple[Task, Readings]]) -> None:
        """Make these runs again, and withdraw the answer for each number that does not come out as it did."""
        if all(self._candidates[key].is_likely for key in keys):
            runs = runs[:1]  # the arithmetic is as good a witness
        outcomes = self._run(*(replace(task, keys=keys, has_real_clock=True, pauses=True) for task, _ in runs))
        for key in keys:
            pairs = [(then[key], now.readings.get(key)) for (_, then), now in zip(runs, outcomes, strict=True)]
            if any(now and now.training == then.training and now.value != then.value for then, now in pairs):
                self._answers[key] = _Answer.VARIES
            elif any(now is None or now.value != then.value for then, now in pairs):
                del self._answers[key]


def _is_beyond_jitter(before: Reading, after: Reading) -> bool:
    digits = tolerances.MOVED_DIGITS * min(before.last_digit, after.last_digit)
    return not math.isclose(float(before.value), float(after.value), rel_tol=tolerances.MOVED_SHARE, abs_tol=digits)


def _with_answers(
    results: MetricResults, candidates: Mapping[MetricKey, MetricCandidate], answers: Mapping[MetricKey, _Answer]
) -> MetricResults:
    """Return the results with the candidates that are metrics. Without a clear answer, arithmetic decides if it can."""
    metrics, varying, unsettled = [], [], []
    for key, candidate in candidates.items():
        answer = answers.get(key)
        if answer is _Answer.MOVES or (candidate.is_likely and answer is not _Answer.STAYS):
            metrics.append(candidate)
        elif answer is _Answer.VARIES:
            varying.append(key)
        elif answer is None and candidate.gap:
            unsettled.append(candidate.gap.first)
    return replace(
        results,
        compared={**results.compared, **{metric.key: metric.key.label for metric in metrics}},
        gaps={**results.gaps, **{metric.key: metric.gap for metric in metrics if metric.gap}},
        not_compared=(*results.not_compared, *([_as_varying(varying)] if varying else [])),
        candidates=(),
        unsettled=tuple(unsettled),
    )


def _as_varying(keys: Iterable[MetricKey]) -> str:
    labels = dict.fromkeys(f"`{key.label}`" if key.label else "a number without a label" for key in keys)
    return f"{listing(labels, 4)} (different in every run)"
