"""From the readings of solo runs to metrics, and from text to numbers. No job is started."""

import itertools
import json
import shlex
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.compare.checks.listings import Listings
from dpaudit.compare.events import clocks, reported_numbers, written_files
from dpaudit.compare.evidence import Crash, MetricCandidate, MetricKey, MetricResults, Recurring
from dpaudit.compare.rules.coverage import Ending
from dpaudit.compare.rules.reruns import Reruns, judge_all
from dpaudit.compare.solo import metrics as solo_metrics
from dpaudit.compare.solo.runs import SoloOutcome
from dpaudit.compare.solo.task import Reading
from dpaudit.report.ignoring import Ignore
from dpaudit.report.report import Report
from tests.compare.test_verdict import ACCURACY, LINE, STEPS, evidence, faults, metrics, report_of

KEY = MetricKey(LINE, "x")
DIFFERING = MetricCandidate(KEY, STEPS + 1, Recurring(ACCURACY))
JITTER = itertools.count()
ENDED = Ending(False, "", True, None)


def settled(candidate, reading_in, for_the_record=True, ignore=(), ending=ENDED, **fields):
    """The report, if each solo run gives the reading that this function returns for its task."""

    def run(*tasks):
        readings = map(reading_in, tasks)
        return [SoloOutcome(False, {KEY: reading} if reading else {}) for reading in readings]

    measured = evidence(metrics=MetricResults(candidates=(candidate,), evaluations=1, **fields))
    measured = solo_metrics.settled(measured, run, for_the_record)
    return judge_all(Report(), measured, ending, Reruns(), Ignore(ignore), seed=0)


def after_early_stopping(value_of):
    """A number after 8 steps, where noise in an earlier evaluation changes the training."""
    return lambda task: Reading(value_of(task), task.noise_seed if task.quiet_steps < 8 else None, steps=8)


NUMBERS = {  # each with whether it is a metric, or None if the runs cannot tell
    "a result": (lambda task: Reading(f"0.{task.noise_seed or 0}", 0), True),
    "a result that the first noise leaves as it is": (lambda task: Reading(str(int(task.noise_seed == 2)), 0), True),
    "a training loss": (lambda task: Reading("0.7", 0), False),
    "memory that happens to repeat": (lambda task: Reading("273.5" if task.noise_seed else "273.6", 0, 0.1), False),
    "memory": (lambda task: Reading(str(next(JITTER)), 0), False),
    "a time that counts the clock's readings": (
        lambda task: Reading(str(next(JITTER) if task.has_real_clock else task.noise_seed or 0), 0),
        False,
    ),
    "a loss after the noise has changed the training": (
        lambda task: Reading(str(task.noise_seed or 0), task.noise_seed or 0),
        None,
    ),
    "a result after early stopping": (after_early_stopping(lambda task: str(task.noise_seed or 0)), True),
    "a loss after early stopping": (
        after_early_stopping(lambda task: "700" if task.quiet_steps or not task.noise_seed else "900"),
        False,
    ),
    "a result of a training that never repeats": (lambda task: Reading(str(next(JITTER)), next(JITTER)), None),
    "a number that no run reports": (lambda task: None, None),
    "a number that the repeats do not reach": (
        lambda task: None if task.pauses else Reading(str(task.noise_seed or 0), 0),
        None,
    ),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_only_what_depends_on_the_evaluation_and_repeats_is_a_metric(name):
    reading_in, is_metric = NUMBERS[name]
    report = settled(replace(DIFFERING, may_tie=True), reading_in)
    assert faults(report) == (["metric-mismatch"] if is_metric else [])
    assert report.coverage.metrics == (("x",) if is_metric else ())
    assert report.verdict == {True: "failed", False: "passed", None: "inconclusive"}[is_metric]


def test_without_a_reading_arithmetic_decides_or_the_user_is_asked():
    assert faults(settled(replace(DIFFERING, is_likely=True), lambda task: None)) == ["metric-mismatch"]
    (entry,) = settled(DIFFERING, lambda task: None).undecided
    assert entry.what == f"`{ACCURACY.label}` at train.py:10" and "--time-budget" not in entry.reason
    assert settled(DIFFERING, lambda task: None, ignore=shlex.split(entry.reason.partition("--ignore")[2])).ok
    (entry,) = settled(DIFFERING, lambda task: None, ending=replace(ENDED, is_out_of_time=True)).undecided
    assert "--time-budget" in entry.reason


def test_a_number_that_differs_does_not_pass_because_its_measurement_failed():
    measured = evidence(metrics=MetricResults(candidates=(DIFFERING,), evaluations=1))
    measured = solo_metrics.settled(measured, lambda *tasks: [SoloOutcome(True, {}) for _ in tasks])
    report = judge_all(Report(), measured, ENDED, Reruns(), Ignore(), seed=0)
    assert report.verdict == "inconclusive" and "train.py:10" in report.undecided[0].what


def test_a_number_that_never_repeats_is_listed():
    assert settled(DIFFERING, NUMBERS["memory"][0]).coverage.not_compared == ("`x` (different in every run)",)


def test_numbers_that_agree_are_measured_in_a_hurry_only_if_the_verdict_needs_a_metric():
    agreeing = replace(DIFFERING, gap=None)
    report = settled(agreeing, pytest.fail, for_the_record=False)
    assert report.ok and "spared the runs" in str(report.not_checked)
    report = settled(agreeing, NUMBERS["a result"][0], for_the_record=False, ranks_only=(LINE,))
    assert report.ok and report.coverage.metrics == ("x",)


def test_a_checkpoints_path_is_not_the_name_of_a_metric():
    labels = {1: "runs/12-31/epoch_0.ckpt", 2: "val/loss", 3: "metrics/mAP_0.5"}
    assert report_of(evidence(metrics=replace(metrics(), compared=labels))).coverage.metrics == (
        "",
        *[*labels.values()][1:],
    )


def test_nothing_is_run_for_a_number_that_agrees_beside_a_known_metric():
    assert settled(replace(DIFFERING, gap=None), pytest.fail, compared={"key": "loss"}).ok


@pytest.mark.parametrize(
    "step, is_cut, verdict", [(4, True, "inconclusive"), (9, False, "inconclusive"), (9, True, "passed")]
)
def test_a_result_that_no_rank_reports(step, is_cut, verdict):
    assert report_of(evidence(metrics=replace(metrics(), unmatched={KEY: step})), is_cut=is_cut).verdict == verdict


@pytest.mark.parametrize(
    "audited, rules",
    [
        ((), ["output-mismatch"]),
        (("uneven-steps",), ["uneven-steps"]),
        (("duplicate-data",), ["duplicate-data", "output-mismatch"]),
    ],
)
def test_a_crash_is_a_finding_unless_the_audit_has_its_cause(audited, rules):
    crash = Crash("IndexError", LINE, spares_one_device=True)
    assert faults(report_of(evidence(crash=crash), *audited, is_cut=True)) == rules


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.from_regex(r"[a-h][a-z_]{2,8}", fullmatch=True), st.floats(-1e9, 1e9), min_size=2, max_size=80),
    st.sampled_from(",;\t"),
)
def test_a_table_and_a_dict_give_each_number_with_its_label(row, delimiter):
    reader = reported_numbers.TextReader()
    lines = [delimiter.join(map(str, cells)) + "\r\n" for cells in (row, row.values())]
    for numbers in ([number for line in lines for number in reader.read(line)], reported_numbers.in_value(row)):
        assert {number.label: number.value for number in numbers} == row


@pytest.mark.parametrize(
    "windows, is_listing",
    [
        ([[0.9, 0.8, 0.7, 0.6]], True),
        ([[index / 40 for index in range(40)]], True),
        ([[0.9, 0.8, 0.7]], False),
        ([[0.91234, 0.9123], [0.81234, 0.8123, 0.91234, 0.81234]], False),
    ],
    ids=["each batch", "each sample", "each class", "logged, printed and saved with its history"],
)
def test_listings(windows, is_listing):
    listings = Listings(SimpleNamespace(current=[SimpleNamespace(batches=4, samples=40)], begun=len(windows)))
    for values in windows:
        series = listings.among((KEY, reported_numbers.ReportedNumber("x", value)) for value in values)
    assert bool(series) == is_listing


@pytest.mark.parametrize(
    "before",
    [{"notes": "word " * 2**15}, {"predictions": [0.25] * 5000}, {f"token_{index}": index for index in range(5000)}],
    ids=["a long text", "predictions", "a vocabulary"],
)
def test_nothing_crowds_out_the_metric_at_the_end_of_a_file(before, monkeypatch, tmp_path):
    (file := tmp_path / "results.json").write_text(json.dumps(before | {"accuracy": 0.75}, indent=1))
    monkeypatch.setattr(written_files, "enclosing_runs", lambda: [None])
    monkeypatch.setattr(written_files, "list_changes", lambda _: SimpleNamespace(written={file.name: file}))
    ((place, numbers),), quota = written_files.unheard(()), reported_numbers.Quota()
    admitted = [number for _, number in quota.admit(place, numbers)]
    assert admitted[-1][:2] == ("accuracy", 0.75) and len(admitted) < 1010
    assert bool(quota.cut) == ("notes" not in before)


def test_a_series_that_was_cut_is_a_listing():
    listings = Listings(SimpleNamespace(current=[SimpleNamespace(batches=50, samples=5000)], begun=1))
    numbers = [(KEY, reported_numbers.ReportedNumber("x", index / 7)) for index in range(1001)]
    assert listings.among(numbers, cut={KEY[:2]}) == {KEY[:2]}


def test_timings_and_rates_work_out_from_the_scripts_readings_of_the_clock():
    durations = clocks.Durations()
    with clocks.ticking():
        assert -(time.time() - time.time()) == clocks.TICK
    for line, now in enumerate([100.0, 101.2345]):
        durations.on_reading("time", (None, line), now)
    assert durations.give(1.23, 0.01) and durations.give(1234.5, 0.1) and durations.give(round(80 / 1.2345, 3), 0.001)
    assert not durations.give(0.4875, 0.0001)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(20, 10**5), st.floats(1, 100), st.floats(1.2, 5))
def test_a_rate_is_one_count_over_the_timing_that_each_run_reports(count, seconds, slowdown):
    def reported(values):
        return [reported_numbers.ReportedNumber("x", round(value, 4), 1e-4) for value in values]

    spans = seconds, seconds * slowdown
    timings, rates = reported(spans), reported(count / span for span in spans)
    assert clocks.is_rate(rates, timings)
    of_steps = reported([count / spans[0], 8 * count / spans[1]])
    assert clocks.is_rate(of_steps, timings, devices=8) and not clocks.is_rate(of_steps, timings, devices=2)
    assert not clocks.is_rate([rates[0], rates[1]._replace(value=rates[1].value * 1.05)], timings)
    assert not clocks.is_rate([rates[0], rates[0]._replace(value=rates[0].value + 1e-4)], timings[:1] * 2)
