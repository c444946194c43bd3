"""A report as a truth value, and how a report and a finding print in a failing test."""

import os
import subprocess
import sys

import pytest

from dpaudit.report.records import Finding, Location, NotChecked
from dpaudit.report.report import Report
from dpaudit.report.terminal import finding_text

FINDING = Finding(
    "cross-sample-op",
    "error",
    "mean mixes samples",
    module="head",
    location=Location("model.py", 7, "Net.forward", "x = x - x.mean(0)"),
    notes=("a note",),
    help="one way,\nor another",
)


@pytest.mark.parametrize(
    "report, expected",
    [
        (Report(), "<dpaudit.Report passed>"),
        (Report((Finding("idle-replica", "info", "idle"),)), "<dpaudit.Report passed>"),
        (Report((FINDING,)), "<dpaudit.Report failed: error[cross-sample-op]: mean mixes samples>"),
        (
            Report(not_checked=(NotChecked("a", "b", "inconclusive"), NotChecked("c", "d", "inconclusive"))),
            "<dpaudit.Report inconclusive: not checked: a: b; print it for 1 more>",
        ),
    ],
)
def test_only_a_pass_is_true_and_the_repr_says_why(report, expected):
    assert repr(report) == expected
    assert bool(report) is report.ok is ("passed" in expected)


def test_the_repr_stays_short_enough_for_pytest():
    assert len(repr(Report((Finding("lost-state", "error", "word\n" * 200),) * 1000))) <= 240


def test_a_finding_prints_as_in_a_report():
    assert str(FINDING) == finding_text(FINDING)
    assert "\x1b" not in str(Finding("lost-state", "error", "\x1b[2J"))


SUITE = """
from dpaudit import Finding, Report

def test_it():
    unrelated = Report((Finding("lost-state", "error", "elsewhere"),))
    report = Report((Finding("lost-state", "error", "the message", help="the advice"),))
    assert report.ok
"""


def test_pytest_prints_the_report_that_an_assert_names(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "dpaudit.pytest_plugin"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "where False = <dpaudit.Report failed: error[lost-state]: the message>.ok" in output
    assert "  help: the advice" in output and "dpaudit: unrelated" not in output
