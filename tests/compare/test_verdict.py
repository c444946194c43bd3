"""From tables of records to the verdict. No job is started, and nothing here imports torch."""

import math
from dataclasses import replace
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.compare.collecting import with_record
from dpaudit.compare.evidence import (
    ComparedStep,
    Constant,
    Constants,
    EqualGradient,
    Evidence,
    GradientGap,
    InitialWeightsGap,
    LoadGap,
    MetricGap,
    MetricResults,
    Origin,
    Pair,
    Rates,
    Recurring,
    SettingGap,
    SharedDraws,
    ShortSchedule,
    SplitByHand,
    StateGap,
    TensorGap,
    TrainedGap,
    Unequal,
    UnequalStep,
    UnreadSamples,
    UpdateGap,
)
from dpaudit.compare.rules.reruns import Reruns, judge_all
from dpaudit.compare.rules.verdict import Ending
from dpaudit.core.session import Session
from dpaudit.report import skip_codes
from dpaudit.report.catalog import finding
from dpaudit.report.records import Location, NotChecked, Results, Step

LINE, OTHER_LINE = Location("train.py", 10), Location("train.py", 20)
FINISHED = Ending(is_cut=False, failure="", was_recorded=True, gpus=None)
STEPS = 8


def gradient(**changes):
    """By default the ranks compute something else, so that the loss differs too."""
    gap = GradientGap(
        1, ("w",), (), Pair(2, 1), 1.0, None, Pair(0.7, 0.5), Origin("values", LINE), (4, 4), False, False
    )
    return replace(gap, **changes)


def evidence(*records, steps=STEPS, norm=1.0, **fields):
    """Of two ranks. Each step that none of the records is about has an equal gradient."""
    differing = sum(isinstance(record, GradientGap | UnequalStep) for record in records)
    points = (Step(step + 1, (1.0, 1.0), (norm, norm), (0.1, 0.1), step < differing) for step in range(steps))
    compared = [ComparedStep(point, frozenset("w")) for point in points]
    equal = [EqualGradient(1e-7) for _ in range(steps - differing)]
    return reduce(with_record, [*records, *compared, *equal], Evidence(**{"ranks": 2, **fields}))


def rates(many, one_device, given=None, pace=None, **fields):
    """The records of two schedules. With ``pace``, the ranks step their scheduler that many times for each step."""
    records = []
    for step, values in enumerate(map(Pair, many, one_device), 1):
        counts = Pair(pace * (step - 1), step - 1) if pace and step > 1 else None
        records.append(Rates(step, step, (values,), LINE, counts, given, **fields))
        records += [SettingGap(step, "lr", values, LINE, counts)] if not math.isclose(*values) else []
    return records


def metrics(*gaps):
    return MetricResults({"key": "accuracy"}, {gap.label: Recurring(gap) for gap in gaps}, evaluations=1)


def report_of(measured, *audited, skips=(), **ending):
    audit = Results(findings=tuple(finding(rule, "found by the audit") for rule in audited), not_checked=skips)
    return judge_all(audit, measured, replace(FINISHED, **ending), Reruns(), Session().ignore, seed=0)


def faults(report):
    return sorted(found.rule for found in report.findings if found.severity != "info")


STATE = StateGap(1, ("ema",), Pair(2, 1), OTHER_LINE)
ACCURACY = MetricGap(STEPS + 1, "accuracy", Pair(0.45, 0.49), 0, Pair(40, 80), LINE, OTHER_LINE)
TRAINING_LOSS = replace(ACCURACY, label="loss", of_training=True)
SLIGHT = gradient(is_slight=True)
UNEQUAL = UnequalStep(1, Unequal.RANDOM_DRAWS)

PASSES = {
    "equal steps": evidence(),
    "metrics alone": evidence(steps=0, metrics=metrics()),
    "rounding crosses a kink now and then": evidence(SLIGHT, SLIGHT),
    "a few steps of unequal work": evidence(UNEQUAL),
    "a rate scaled by the world size": evidence(*rates([0.1, 0.2], [0.1, 0.1])),
    "a warm-up to a scaled rate, cut short": evidence(*rates([0.1, 0.17], [0.1, 0.1], given=2)),
    "a rate scaled by its root": evidence(*rates([2**0.5], [1])),
    "one optimizer's rate is scaled": evidence(*rates([2, 2], [1, 1]), *rates([1, 1], [1, 1], trained=("critic",))),
    "an enlarged reference plans more steps": evidence(enlarged=True, outlasted="one"),
}
FAILURES = {
    "gradient": (evidence(gradient()), ["gradient-mismatch"]),
    "slight, but in most steps": (evidence(SLIGHT, SLIGHT, SLIGHT), ["gradient-mismatch"]),
    "slight, but on the short batch": (evidence(replace(SLIGHT, is_short=True)), ["gradient-mismatch"]),
    "drifted weights": (evidence(gradient(rank_drift=TensorGap(1, ("w",), Pair(1, 2), LINE))), ["rank-drift"]),
    "ranks further in the data": (evidence(gradient(lead=3), outlasted="one"), ["missing-data"]),
    "ranks less far in the data": (evidence(gradient(lead=-3)), ["duplicate-data"]),
    "unread samples": (evidence(unread=UnreadSamples(4, 40, 80, LINE, True)), ["missing-data"]),
    "shared draws": (evidence(SharedDraws(1, "numpy", LINE)), ["shared-randomness"]),
    "initial weights": (evidence(InitialWeightsGap(1, ("w",), Pair(2, 1), LINE)), ["state-mismatch"]),
    "state, and the loss that follows from it": (evidence(STATE, gradient(step=2)), ["state-mismatch"]),
    "state, and a factor": (evidence(STATE, gradient(factor=2.0)), ["gradient-mismatch", "state-mismatch"]),
    "unloaded keys, and all that follows": (
        evidence(LoadGap(1, Pair(4, 0), True, LINE), STATE, metrics=metrics(ACCURACY)),
        ["wrapper-misuse"],
    ),
    "a frozen parameter": (evidence(TrainedGap(1, (), ("w",), LINE)), ["update-mismatch"]),
    "a rate scaled by another number": (evidence(*rates([3], [1])), ["update-mismatch"]),
    "a scaled rate that decays too fast": (evidence(*rates([2, 0.25], [1, 0.5])), ["update-mismatch"]),
    "a warm-up that is twice as fast": (
        evidence(*rates([0.5, 1, 1, 1], [0.25, 0.5, 0.75, 1], given=1)),
        ["update-mismatch"],
    ),
    "a schedule left halfway": (evidence(short_schedule=ShortSchedule(8, 16, 0.05, 0, LINE)), ["update-mismatch"]),
    "update": (evidence(UpdateGap(1, ("w",), Pair(2, 1), LINE)), ["update-mismatch"]),
    "more steps on the ranks": (evidence(outlasted="many"), ["update-mismatch"]),
    "metric": (evidence(metrics=metrics(ACCURACY)), ["metric-mismatch"]),
    "gradient and metric": (evidence(gradient(), metrics=metrics(ACCURACY)), ["gradient-mismatch", "metric-mismatch"]),
    "a misweighted term, and a trainer's evaluation loss": (
        evidence(gradient(origin=Origin("term", LINE, ratio=2)), metrics=metrics(ACCURACY), stepped_at=OTHER_LINE),
        ["gradient-mismatch"],
    ),
    "a miscounted loss beside a crossed kink": (evidence(SLIGHT, metrics=metrics(TRAINING_LOSS)), ["metric-mismatch"]),
    "gradient, and the loss that shows it": (
        evidence(gradient(), metrics=metrics(TRAINING_LOSS)),
        ["gradient-mismatch"],
    ),
}
UNDECIDED = {
    "nothing recorded": (Evidence(), {"was_recorded": False}),
    "one device in both runs": (evidence(ranks=1), {}),
    "no step and no metric": (evidence(steps=0), {}),
    "only zero gradients": (evidence(norm=0.0, metrics=metrics()), {}),
    "an optimizer that never steps": (evidence(steps=0, has_optimizer=True, metrics=metrics()), {}),
    "ended before the first step": (evidence(steps=0), {"is_cut": True}),
    "ended before anything was recorded": (Evidence(), {"is_cut": True, "was_recorded": False}),
    "stopped before one device has caught up": (evidence(), {"is_cut": True, "reference_finished": False}),
    "the reference failed": (evidence(), {"reference_finished": False, "failure": "KeyError"}),
    "split by hand": (evidence(STATE, SplitByHand(), steps=0), {}),
    "one slight step is all there is": (evidence(SLIGHT, steps=1), {}),
    "most steps of unequal work": (evidence(UNEQUAL, UNEQUAL, steps=3), {}),
    "a factor that the reference may have caused": (
        evidence(gradient(factor=2.0), believed_ranks=2, constants=Constants(world_size=Constant(2, LINE))),
        {},
    ),
    "a schedule sized by one rank's batch": (
        evidence(*rates([3], [1]), enlarged=True, outlasted="one"),
        {},
    ),
    "a metric after a load that only one device misses": (
        evidence(LoadGap(1, Pair(0, 4), False, LINE), metrics=metrics(ACCURACY)),
        {},
    ),
    "an error of ours": (evidence(skips=(NotChecked("the comparison", "it failed", "inconclusive"),)), {}),
}


@pytest.mark.parametrize("name", PASSES)
def test_passes(name):
    report = report_of(PASSES[name])
    assert report.verdict == "passed" and "equal one device's" in report.compared
    assert not any(step.differs for step in report.steps)


@pytest.mark.parametrize("name", FAILURES)
def test_each_cause_is_one_finding(name):
    measured, rules = FAILURES[name]
    assert faults(report_of(measured)) == rules


@pytest.mark.parametrize("name", UNDECIDED)
def test_inconclusive(name):
    measured, ending = UNDECIDED[name]
    assert report_of(measured, **ending).verdict == "inconclusive"


def test_a_gap_becomes_a_note_on_the_cause_that_the_audit_found():
    (cause,) = report_of(evidence(gradient()), "biased-mean").findings
    assert cause.rule == "biased-mean" and cause.notes[-1].startswith("measured: the gradient on 2 ranks")
    assert faults(report_of(evidence(gradient()), "duplicate-data")) == ["duplicate-data", "gradient-mismatch"]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from(["padded-eval", "biased-mean", "it"]), st.sampled_from(["", "run dpaudit compare"]))
@pytest.mark.parametrize(
    "code, measured, verdict",
    [
        (skip_codes.UNSYNCED_COPIES, evidence(), "passed"),
        (skip_codes.BIASED_MEAN, evidence(), "passed"),
        (skip_codes.BIASED_MEAN, evidence(steps=0, metrics=metrics()), "inconclusive"),
        (skip_codes.PADDED_EVAL, evidence(metrics=metrics()), "passed"),
        (skip_codes.PADDED_EVAL, evidence(), "inconclusive"),
        ("", evidence(metrics=metrics()), "inconclusive"),
    ],
)
def test_an_open_question_is_settled_by_its_code_whatever_its_words(code, measured, verdict, what, reason):
    assert report_of(measured, skips=(NotChecked(what, reason, "inconclusive", code),)).verdict == verdict


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), max_size=80))
def test_the_first_gap_of_each_kind_is_kept_and_the_others_are_counted(lines):
    gaps = [replace(STATE, step=step, location=Location("train.py", line)) for step, line in enumerate(lines)]
    empty = Evidence()
    kept = list(reduce(with_record, gaps, empty).states.values())
    kinds = list(dict.fromkeys(lines))
    assert kept == [Recurring(gaps[lines.index(line)], lines.count(line)) for line in kinds]
    assert empty == Evidence()
