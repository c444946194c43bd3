"""Flat shards as in ZeRO, and tensors that are cut by hand as in Megatron-LM, against one device."""

import importlib.util
from functools import partial

import pytest

from tests.compare.conftest import assert_equal, on_ranks, only, printed

by_hand = partial(on_ranks, "cut_by_hand.py")
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")


@pytest.mark.parametrize(
    ("words", "ranks", "row"),
    [
        (["interleaved"], 2, "the optimizer's copy (228,) flattened 2 x (117,)"),
        (["owners"], 2, ""),
        (["tensor", "flat"], 4, "fused (16, 5) shard(0) in 2 blocks 4 x (8, 5)"),
    ],
)
def test_sound_shards_equal_one_device_and_are_listed(words, ranks, row):
    assert_equal(report := by_hand(*words, ranks=ranks), steps=4)
    assert (report.coverage.parameters, report.coverage.metrics) == (9, ("validation loss",))
    assert row in printed(report)


def test_a_fused_layer_that_each_rank_draws_for_itself_is_compared_from_the_second_step():
    report = by_hand("tensor", "own draws")
    assert report.ok and report.compared.startswith("3 steps"), report


@pytest.mark.parametrize(
    ("words", "rule", "advice", "marked"),
    [
        (["flat", "clips its shard"], "gradient-mismatch", "the norm of all shards", "clip"),
        (["flat", "same batches"], "duplicate-data", "DistributedSampler", "loader"),
        (["tensor", "unreduced"], "gradient-mismatch", "all_reduce", "partial"),
        (["tensor", "one seed"], "state-mismatch", "the same values", "draw"),
    ],
)
def test_faults(words, rule, advice, marked):
    only(by_hand(*words), rule, advice, marked=marked)


@needs_deepspeed
@pytest.mark.parametrize(
    ("words", "steps", "row"),
    [
        (["1"], 4, "the optimizer's copy (149,) flattened 2 x (76,)"),
        (["2", "bf16", "accumulates", "round robin"], 4, "DeepSpeed's FusedAdam"),
        (["3", "fp16", "offloads"], 3, "up.weight (9, 5) flattened (23,), (22,)"),  # the first step overflows
        (["3", "bf16", "checkpoints", "releases", "freezes"], 4, "up.weight (9, 5) flattened"),
    ],
)
def test_zero(words, steps, row):
    assert_equal(report := on_ranks("with_deepspeed.py", *words, gpus=2), steps)
    assert row in printed(report) and "torch.compile" not in printed(report)
    assert "zero_to" not in str(report.coverage.not_compared)  # DeepSpeed copies these scripts into a checkpoint


@needs_deepspeed
def test_a_whole_flat_copy_counts_as_its_parameters_and_the_step_that_makes_the_state_does_not_count():
    assert_equal(report := on_ranks("with_deepspeed.py", "0", "bf16", gpus=2))
    assert report.compared.startswith("4 steps, 7 parameters") and report.coverage.nonzero_steps == 4, report


@needs_deepspeed
@pytest.mark.parametrize(("stage", "fault", "marked"), [("2", "divides", "backward"), ("3", "centres", "centre")])
def test_faults_under_zero(stage, fault, marked):
    only(on_ranks("with_deepspeed.py", stage, fault), "gradient-mismatch", marked=marked)


@needs_deepspeed
@pytest.mark.parametrize(
    ("framework", "stage", "rule"),
    [("lightning", 3, "metric-mismatch"), ("accelerate", 1, "update-mismatch"), ("trainer", 3, "gradient-mismatch")],
)
def test_zero_through_a_framework(framework, stage, rule):
    pytest.importorskip(framework.replace("trainer", "transformers"))
    assert_equal(on_ranks(f"with_{framework}.py", f"zero{stage}", gpus=2))
    only(on_ranks(f"with_{framework}.py", f"zero{stage}", "bug", gpus=2), rule)
