"""Which reported numbers are metrics, and crashes that one device does not have."""

import functools
from pathlib import Path

import pytest

from tests.compare.conftest import assert_equal, habit, loud, on_ranks, only

reporting = functools.partial(on_ranks, "reporting.py")

DISABLED_TRACKER = """
class Run:
    def log(self, data): pass
def init(mode): return Run()
"""


@pytest.mark.parametrize(
    "way, label",
    [
        ("through_numpy", "seconds"),
        ("of_a_new_model", "cost"),
        ("as_a_root", "train"),
        ("as_a_whole_percentage", "memory"),
        ("in_a_table", "x"),
        ("sample_by_sample", "share"),
        ("saved_by_numpy", "size"),
        ("in_a_large_dict", "score"),
        ("to_a_disabled_tracker", "quality"),
    ],
)
def test_a_metric_is_found_under_any_label_and_wherever_it_goes(way, label):
    Path("wandb.py").write_text(DISABLED_TRACKER)
    only(reporting(way, "bug", label), "metric-mismatch", f"`{label}`", marked=way)


def test_a_metric_of_one_ranks_share_is_found_although_it_equals_one_devices():
    through_numpy, by_batch = loud(report := on_ranks("ties.py", "bug"))
    assert by_batch.message == "`not_at_all` covers only rank 0's share of the samples", report
    assert by_batch.location.source.endswith("# accuracy") and "48 of the 96" in str(by_batch.notes), report
    assert through_numpy.message.startswith("`through_numpy` covers only") and not report.undecided, report


def test_a_tie_is_no_finding_however_the_metric_is_pooled():
    assert_equal(report := on_ranks("ties.py", "gpus", gpus=2), steps=8)
    assert {"in_each_batch", "on_the_whole_set", "beside_the_share"} <= set(report.coverage.metrics), report


def test_batch_norm_statistics_may_be_averaged_over_the_ranks_but_not_summed():
    assert_equal(report := habit("averaged_statistics"))
    assert report.coverage.metrics == ("val loss",), report
    only(habit("averaged_statistics", "bug"), "metric-mismatch", marked="averaged_statistics")


@pytest.mark.parametrize("way", ["through_numpy", "in_a_table"])
def test_a_metric_that_agrees_is_on_the_record(way):
    assert_equal(report := reporting(way, "x"))
    assert report.coverage.metrics == ("x",) and report.coverage.evaluations == 1, report


def test_timings_memory_training_losses_and_single_predictions_are_no_metrics_under_any_label():
    assert_equal(report := reporting("among_other_numbers"), steps=4)
    assert report.coverage.metrics == ("loss",) and report.coverage.samples_per_step == 8, report
    assert "for each sample or batch" in str(report.coverage.not_compared), report


def test_a_teacher_is_no_evaluation():
    assert_equal(reporting("beside_a_teacher"), steps=7)


def test_a_result_that_one_device_never_reports_is_no_pass():
    report = reporting("only_with_several", "bug", "loss")
    assert report.verdict == "inconclusive" and "one device does not report it" in str(report.undecided), report


@pytest.mark.parametrize(
    "way, rule, words",
    [("missing_key", "wrapper-misuse", "`module.`"), ("last_rank_fails", "output-mismatch", "Index")],
)
def test_a_crash_that_one_device_does_not_have_is_a_finding(way, rule, words):
    (finding,) = loud(report := reporting(way))
    assert finding.rule == rule and finding.location.source.endswith(f"# {way}") and words in str(finding), report


def test_a_crash_that_one_device_has_too_is_none():
    report = reporting("always_fails")
    assert report.verdict == "inconclusive" and not loud(report), report
