"""Whole scripts, correct and with a planted fault."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from dpaudit import Report
from tests.compare.conftest import assert_equal, habit, loop, loud, only
from tests.compare.random_loops import FEATURES

FAULTS = {
    "bug:scale": "gradient-mismatch",
    "bug:head": "gradient-mismatch",
    "bug:schedule": "update-mismatch",
    "bug:average": "state-mismatch",
    "bug:figure": "metric-mismatch",
}


@settings(
    max_examples=5, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(st.tuples(*(st.sampled_from((None, *group)) for group in FEATURES)), st.sampled_from(sorted(FAULTS)))
def test_a_random_correct_loop_passes_and_its_mutant_fails(chosen, fault):
    features = list(filter(None, chosen))
    assert_equal(loop(*features, ignore="per-replica-norm"))
    only(loop(*features, fault, ignore="per-replica-norm"), FAULTS[fault], marked=fault)


@settings(max_examples=int(os.environ.get("DPAUDIT_EXAMPLES", "2")), phases=[Phase.generate])
@given(st.tuples(*(st.sampled_from((*group, None)) for group in FEATURES)))
def test_further_random_correct_loops(chosen):
    """These start from all features, and the ones above from none."""
    assert_equal(loop(*filter(None, chosen), ignore="per-replica-norm"))


@pytest.mark.parametrize(
    "features",
    [
        "shared-accumulation hand-drawn noise dropout checkpoint batch-norm",
        "per-rank-batch scaler two-views dropout",
        "mixup workers",
        "two-views attention dropout",
        "hand-cut noise dropout fused",
    ],
)
def test_correct_loops(features):
    assert_equal(loop(*features.split(), ignore="per-replica-norm"))


def test_data_parallel_with_draws_and_uneven_chunks():
    features = ("dropout", "attention", "batch-norm", "noise", "short-batch")
    report = loop(*features, ranks=None, gpus=4, ignore="per-replica-norm")
    assert_equal(report, steps=10)
    assert "18 parameters and 1 reported figure on 4 GPUs" in report.compared


def test_four_thirds_shows_under_bfloat16():
    assert_equal(loop("bfloat16", "attention", "dropout"))
    only(loop("bfloat16", "attention", "dropout", "bug:scale"), "gradient-mismatch", "1.33", marked="bug:scale")


def test_independent_faults_are_each_reported():
    report = loop("bug:head", "bug:schedule", "bug:figure", "bug:average")
    found = {finding.location.source.rpartition("# ")[2]: finding for finding in loud(report)}
    assert {fault: finding.rule for fault, finding in found.items()}.items() < FAULTS.items()
    assert len(loud(report)) == len(found) == 4
    assert "2.000 times one device's only in `head.*`, which is world size" in found["bug:head"].message
    assert found["bug:average"].path.startswith("average.")
    assert "rank 0 evaluated 18 of the 35 samples" in found["bug:figure"].notes
    assert Report.from_json(report.to_json()) == report
    assert "they part at step 1" in report.to_html()


@pytest.mark.parametrize("source", ["per-rank-batch", "hand-cut"])
def test_a_statistic_of_one_ranks_batch_is_followed_to_its_line(source):
    only(loop(source, "bug:statistic"), "gradient-mismatch", "global batch", marked="bug:statistic")


def test_a_parameter_that_one_side_does_not_train():
    only(loop("bug:frozen"), "update-mismatch", "`stem.weight`", "trained on one device only")


def test_a_rate_scaled_on_purpose_is_info():
    report = loop("scaled-rate", "scheduler")
    assert_equal(report)
    assert [(finding.rule, finding.severity) for finding in report.findings] == [("update-mismatch", "info")]
    assert report.steps[0].learning_rate == pytest.approx((0.1, 0.05))


@pytest.mark.parametrize(
    "name",
    [
        "adversarial",
        "divided_by_the_batch_size",
        "plateau",
        "few_digits",
        "batch_size_option",
        "padded_sequences",
        "stream",
        "time_major",
        "uneven_shards",
        "moved_after_the_optimizer",
    ],
)
def test_correct_habits(name):
    assert_equal(habit(name))


@pytest.mark.parametrize(
    "name, rule, is_located",
    [
        ("metric_in_numpy", "metric-mismatch", True),
        ("pooled_training_loss", "metric-mismatch", True),
        ("formatted_figure", "metric-mismatch", True),
        ("queue", "state-mismatch", True),
        ("shard_reader", "missing-data", False),
        ("sharded_twice", "missing-data", True),
        ("resumed", "missing-data", False),
        ("weights_of_classes", "state-mismatch", True),
        ("never_broadcast", "rank-drift", True),
        ("carried_centre", "gradient-mismatch", True),
        ("noise_from_numpy", "shared-randomness", True),
        ("epoch_figures", "metric-mismatch", True),
        ("steps_by_rank", "update-mismatch", False),
        ("figures_that_are_not_finite", "metric-mismatch", False),
        ("inverted_mask", "metric-mismatch", True),
        ("momentum_beside_a_scaled_rate", "update-mismatch", False),
    ],
)
def test_habits_and_their_faults(name, rule, is_located):
    assert_equal(habit(name))
    only(habit(name, "bug"), rule, marked=name if is_located else None)


def test_a_fixed_number_of_processes():
    assert_equal(habit("spawned", ranks=None), steps=4)
    only(habit("spawned", "bug", ranks=None), "gradient-mismatch", "2.000", marked="spawned")


def test_a_loss_that_is_divided_by_the_fixed_number_of_processes_and_one_that_is_halved():
    assert_equal(report := habit("spawned_and_divided", ranks=None), steps=4)
    assert not report.findings
    only(habit("spawned_and_divided", "bug", ranks=None), "gradient-mismatch", "0.500", marked="spawned_and_divided")


def test_a_parameter_that_is_frozen_by_a_name_that_the_wrapper_changes():
    assert_equal(habit("chosen_by_name", ranks=None, gpus=2))
    report = habit("chosen_by_name", "bug", ranks=None, gpus=2)
    only(report, "update-mismatch", "`0.weight`", "trained on 2 GPUs only", marked="chosen_by_name")


def test_a_loss_that_is_never_finite_proves_nothing():
    report = habit("never_initialised")
    assert report.verdict == "inconclusive" and "not finite" in str(report.undecided)


def test_one_step_that_differs_slightly_proves_nothing():
    report = habit("one_slight_step")
    assert report.verdict == "inconclusive" and "no step is equal" in str(report.undecided)


@pytest.mark.parametrize("name", ["fixed_device_ids", "functional_data_parallel"])
def test_fixed_device_ids(name):
    assert_equal(habit(name, ranks=None, gpus=2), steps=5)


def test_other_arguments_let_one_device_take_the_global_batch():
    report = habit("fixed_view", 4, one_device_args=[8])
    assert_equal(report, steps=4)
    assert report.coverage.comparisons == ("one device",)


def test_one_device_on_both_sides_proves_nothing():
    report = loop(ranks=None)
    assert report.verdict == "inconclusive" and "--gpus or --ranks" in str(report.undecided)


def test_steps_ends_both_runs():
    report = loop(steps=3)
    assert report.ok and report.compared.startswith("2 steps"), report


def test_a_term_that_is_off_by_the_world_size_is_found_beside_another_fault():
    only(habit("two_faults"), "gradient-mismatch", marked="centred")
    first, second = loud(habit("two_faults", "bug"))
    assert first.location.source.endswith("# centred") and second.location.source.endswith("# counted")
    assert "0.500 times as much" in second.message


def test_a_collective_without_a_backward_is_blamed_also_if_rounding_changes_the_loss():
    only(habit("pooled_in_half_precision"), "gradient-mismatch", "has no backward", marked="pooled")
