"""The record of what was covered, and which of the audit's findings explain a gap. From tables; no job is started."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.compare.evidence import Origin, Pair, UpdateGap
from dpaudit.compare.rules.verdict import judge
from dpaudit.report.catalog import all_rules, finding
from dpaudit.report.ignoring import Ignore, with_ignored
from dpaudit.report.records import Coverage, Location, Results
from dpaudit.report.report import Report
from tests.compare.test_verdict import (
    ACCURACY,
    FAILURES,
    FINISHED,
    LINE,
    STATE,
    UNEQUAL,
    evidence,
    faults,
    gradient,
    metrics,
    report_of,
)


def test_the_record_is_printed_drawn_and_saved():
    report = report_of(evidence(UNEQUAL, metrics=metrics(), samples_per_step=16, checkpoints_saved=2))
    assert report.coverage == Coverage(
        8, 8, 16, 1, 1, ("accuracy",), 2, 0, ("1 step of unequal work",), ("one device",), 0
    )
    for text in (" ".join(str(report).split()), report.to_html()):
        assert "covered: 8 steps of up to 16 samples, 8 with a gradient that is not zero; 1 evaluation" in text
        assert "2 checkpoints saved, 0 loaded" in text and "seen, but not compared: 1 step of unequal work" in text
    assert Report.from_json(report.to_json()).coverage == report.coverage


def test_a_warning_does_not_hide_that_nothing_was_compared():
    assert report_of(evidence(norm=0.0), "stale-shuffle").undecided


INDEPENDENT = {
    "metric": (evidence(gradient(), metrics=metrics(ACCURACY)), "metric-mismatch"),
    "state": (evidence(STATE), "state-mismatch"),
    "update": (evidence(UpdateGap(1, ("w",), Pair(2, 1), LINE)), "update-mismatch"),
    "a factor in some parameters": (evidence(gradient(factor=2.0, others=("b",))), "gradient-mismatch"),
    "an edit after backward": (evidence(gradient(origin=Origin("edit", LINE))), "gradient-mismatch"),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_biased_mean_hides_no_other_fault(name):
    measured, rule = INDEPENDENT[name]
    assert faults(report_of(measured, "biased-mean")) == ["biased-mean", rule]


def test_data_parallels_biased_mean_explains_the_evaluations_loss_too():
    measured = evidence(gradient(), ranks=1, replicas=2, metrics=metrics(ACCURACY))
    assert faults(report_of(measured, "biased-mean")) == ["biased-mean"]


def test_every_line_with_a_wrong_metric_is_reported():
    gaps = [replace(ACCURACY, label=f"m{line}", computed_at=Location("train.py", line)) for line in range(6)]
    assert faults(report_of(evidence(metrics=metrics(*gaps)))) == ["metric-mismatch"] * 6


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(FAILURES)), st.lists(st.sampled_from(sorted(all_rules())), max_size=3), st.data())
def test_ignoring_a_rule_takes_its_findings_away_and_adds_none(name, audited, data):
    audit = Results(findings=tuple(finding(rule, "found by the audit") for rule in audited))
    before = judge(audit, FAILURES[name][0], FINISHED, Ignore())
    ignored = data.draw(st.sampled_from(faults(before)))
    after = judge(with_ignored(audit, Ignore(ignored)), FAILURES[name][0], FINISHED, Ignore(ignored))
    assert faults(after) == [rule for rule in faults(before) if rule != ignored]
