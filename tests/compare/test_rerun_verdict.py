"""From the records of all three comparisons to the verdict. No job is started."""

from dataclasses import replace

import pytest

from dpaudit.compare.evidence import Constant, Constants, Evidence, Pair, Unequal, UnequalStep
from dpaudit.compare.rerun_evidence import Division, RankRerun, RerunStep, Reshuffle
from dpaudit.compare.rules.reruns import Reruns, judge_all
from dpaudit.report.ignoring import Ignore
from dpaudit.report.records import Results
from tests.compare.test_verdict import FINISHED, LINE, evidence, faults, gradient, rates

CRASHED = replace(FINISHED, failure="RuntimeError: shape", reference_finished=False)
STEP = RerunStep(0.5, 1.0, 8, ("w",), LINE, is_moved=True)
DIFFERING = replace(STEP, gradients=("w",), gradient_gap=0.3)
SCALED = replace(STEP, scaled_at=(LINE,))
EVALUATED = Evidence(ranks_have_evaluated=True)
UNEQUAL = evidence(*[UnequalStep(1, Unequal.SHAPES)] * 3, steps=3)
BY_BATCH_SIZE = evidence(gradient(factor=0.5), steps=1, constants=Constants(batch_size=Constant(4, LINE)))


def reshuffle(step=STEP, control=None, original=STEP, followed=3):
    steps = {Division.ORIGINAL: (original,) * 3, Division.RESHUFFLED: (step,) * followed}
    steps |= {Division.CONTROL: (control,) * 3} if control else {}
    return Reshuffle({division: [RankRerun(2, 1, steps[division])] * 2 for division in steps})


def report_of(measured, ending, *reruns):
    return judge_all(Results(), measured, ending, Reruns(*reruns), Ignore(), seed=3)


CASES = {
    "the reshuffle agrees": (Evidence(), CRASHED, [reshuffle()], "passed"),
    "both agree": (Evidence(), CRASHED, [reshuffle(), evidence()], "passed"),
    "unequal work, and both agree": (UNEQUAL, FINISHED, [reshuffle(), evidence()], "passed"),
    "a constant, and both agree": (BY_BATCH_SIZE, FINISHED, [reshuffle(), evidence()], "passed"),
    "the division matters": (Evidence(), CRASHED, [reshuffle(DIFFERING, STEP)], "failed"),
    "a constant, and the division matters": (BY_BATCH_SIZE, FINISHED, [reshuffle(DIFFERING, STEP)], "failed"),
    "a factor on the same batch": (Evidence(), CRASHED, [reshuffle(), evidence(gradient(factor=0.5))], "failed"),
    "another gradient of the same loss": (
        Evidence(),
        CRASHED,
        [reshuffle(), evidence(gradient(loss=Pair(1, 1)))],
        "failed",
    ),
    "the control differs too": (Evidence(), CRASHED, [reshuffle(DIFFERING, DIFFERING)], "inconclusive"),
    "inexact batches": (Evidence(), CRASHED, [reshuffle(replace(DIFFERING, is_exact=False), STEP)], "inconclusive"),
    "no sample was moved": (Evidence(), CRASHED, [reshuffle(replace(STEP, is_moved=False))], "inconclusive"),
    "zero gradients": (Evidence(), CRASHED, [reshuffle(original=replace(STEP, gradient_norm=0))], "inconclusive"),
    "the reshuffle broke off": (Evidence(), CRASHED, [reshuffle(followed=1)], "inconclusive"),
    "another loss on the same batch": (Evidence(), CRASHED, [reshuffle(), evidence(gradient())], "inconclusive"),
    "the reshuffle alone, with a scaled loss": (Evidence(), CRASHED, [reshuffle(original=SCALED)], "inconclusive"),
    "a scaled loss that agrees on the same batch": (
        Evidence(),
        CRASHED,
        [reshuffle(original=SCALED), evidence()],
        "passed",
    ),
    "a scaled loss that agreed before the crash": (evidence(steps=1), CRASHED, [reshuffle(original=SCALED)], "passed"),
    "the reshuffle alone, with an evaluation": (EVALUATED, CRASHED, [reshuffle()], "inconclusive"),
    "an evaluation on the same batch": (EVALUATED, CRASHED, [reshuffle(), evidence()], "passed"),
    "a constant, and nothing else is known": (BY_BATCH_SIZE, FINISHED, [], "inconclusive"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_other_comparisons_decide_or_say_that_they_cannot(name):
    measured, ending, reruns, verdict = CASES[name]
    report = report_of(measured, ending, *reruns)
    assert report.verdict == verdict, report
    assert faults(report) == (["gradient-mismatch"] if verdict == "failed" else [])


def test_a_pass_names_its_comparisons_and_what_they_cannot_see():
    report = report_of(Evidence(), CRASHED, reshuffle())
    assert (report.coverage.comparisons, report.coverage.seed, report.coverage.steps) == (("reshuffle",), 3, 3)
    (limit,) = report.not_checked
    assert "RuntimeError: shape" in limit.reason and "cannot see a summed loss" in limit.reason
    assert "a constant factor" in limit.reason
    assert "a constant factor" not in str(report_of(Evidence(), CRASHED, reshuffle(), evidence()).not_checked)


def test_a_finding_of_the_reshuffle_leaves_a_possible_factor_undecided():
    report = report_of(Evidence(), CRASHED, reshuffle(DIFFERING, STEP, original=SCALED))
    (skip,) = report.undecided
    assert report.verdict == "failed" and "may bring in a factor of the world size" in skip.reason


def test_a_constant_is_given_with_both_explanations():
    (info,) = report_of(BY_BATCH_SIZE, FINISHED, reshuffle(), evidence()).findings
    assert info.location == LINE and "is right" in info.notes[0] and "too small" in info.notes[1]


def test_the_same_batch_shows_a_schedule_at_another_pace_but_not_one_of_another_length():
    schedules = [1, 0.6, 0.2, 0], [1, 0.8, 0.6, 0.4]
    for pace, rules in ((1, []), (2, ["update-mismatch"])):
        assert faults(report_of(Evidence(), CRASHED, reshuffle(), evidence(*rates(*schedules, pace=pace)))) == rules
