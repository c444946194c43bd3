"""The reshuffle and the same batch decide where one device cannot take the global batch."""

import functools
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpaudit import Report
from dpaudit.compare.reference.collating import rows_of_ranks
from dpaudit.compare.rerun_evidence import Division
from dpaudit.compare.reruns import dealing
from tests.compare.conftest import assert_equal, loud, on_ranks, only, printed

script = functools.partial(on_ranks, "fixed_shapes.py", ignore="per-replica-norm")


def test_a_batch_size_that_is_written_into_the_script():
    report = script("from_a_loader")
    assert_equal(report, steps=3)
    assert report.coverage.comparisons == ("reshuffle", "same batch") and report.coverage.metrics == ("val loss",)
    assert "comparisons: reshuffle and same batch; seed 0" in str(report) and "cannot see a summed loss" in printed(
        report
    )
    assert Report.from_json(report.to_json()) == report


def test_the_same_batch_shows_a_factor_with_its_line_and_a_metric():
    gradient, metric = loud(script("from_a_loader", "factor", "metric"))
    assert "0.500 times" in gradient.message and gradient.location.source.endswith("# factor")
    assert (gradient.rule, metric.rule, metric.path) == ("gradient-mismatch", "metric-mismatch", "val loss")


def test_batches_that_are_cut_by_hand():
    assert_equal(report := script("by_hand"), steps=3)
    assert report.coverage.comparisons == ("reshuffle", "same batch")


def test_a_script_that_refuses_one_rank_is_reshuffled():
    report = script("refuses_one_rank")
    assert report.ok and report.coverage.comparisons == ("reshuffle",), report
    assert "this needs several GPUs" in printed(report) and "cannot see a summed loss" in printed(report)
    only(script("refuses_one_rank", "statistic"), "gradient-mismatch", "is divided", marked="statistic")


def test_a_reshuffle_alone_does_not_pass_a_factor_or_an_evaluation():
    skip = script("refuses_one_rank", "factor", "evaluation").undecided[0]
    assert "may bring in a factor of the world size" in skip.reason and "wrong metric" in skip.reason


def test_accumulation_explains_one_division_by_the_world_size_and_no_second():
    assert (report := script("accumulates_on_several_ranks")).ok, report
    report = script("accumulates_on_several_ranks", "factor")
    assert report.verdict == "inconclusive" and "may bring in a factor" in report.undecided[0].reason, report


def test_what_depends_on_a_samples_place_is_no_finding_and_no_pass():
    report = script("refuses_one_rank", "position")
    assert report.verdict == "inconclusive" and "places in the batch" in str(report.undecided), report


def test_ranks_that_are_started_one_by_one():
    assert_equal(script("started_one_by_one", ranks=None), steps=3)
    only(script("started_one_by_one", "sum", ranks=None), "gradient-mismatch", "2.000")


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions need example inputs for each stage")
def test_a_pipeline_is_given_other_micro_batches():
    report = script("pipeline")
    assert report.ok and report.coverage.comparisons == ("reshuffle",), report
    only(script("pipeline", "statistic"), "gradient-mismatch", "is divided")


def test_a_reference_that_is_killed_is_said_to_be():
    report = script("killed", ranks=None, gpus=2)
    assert report.ok and "it was killed" in printed(report) and "loading the data" not in printed(report), report


@given(st.lists(st.integers(3, 6), min_size=1, max_size=4))
def test_a_reshuffle_moves_samples_between_ranks_and_a_control_only_within_them(sizes):
    old = [list(rows) for rows in rows_of_ranks(sizes)]
    reshuffled, control = (dealing.hands(sizes, division) for division in (Division.RESHUFFLED, Division.CONTROL))
    assert list(map(len, reshuffled)) == sizes and sorted(chain(*reshuffled)) == list(range(sum(sizes)))
    assert reshuffled != old and (len(sizes) == 1 or list(map(sorted, reshuffled)) != old)
    assert control != old and list(map(sorted, control)) == old


def test_a_count_that_stays_behind_makes_moved_rows_inexact():
    pieces = [{"x": torch.arange(2) + 2 * rank, "tokens": 5 + rank} for rank in range(2)]
    dealt = dealing.with_moved_rows(pieces, [2, 2], 0, [0, 2])
    assert dealt.batch["x"].tolist() == [0, 2] and not dealt.is_exact
