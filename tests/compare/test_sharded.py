"""Sharded models against one device, as whole tensors."""

from pathlib import Path

import pytest
import torch

from tests.compare.conftest import assert_equal, on_ranks, only

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions shard only on GPUs")


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        (["fsdp"], 2),
        (["fsdp1"], 2),
        (["fsdp1", "flat"], 2),
        (["tensor"], 2),
        (["2d", "dropout"], 4),
        (["2d", "by hand", "sums"], 4),
    ],
)
def test_sound_sharding_equals_one_device(words, ranks):
    assert_equal(on_ranks("sharded.py", *words, ranks=ranks), steps=4)


@pytest.mark.parametrize(
    ("kind", "fault", "rule", "words", "marked"),
    [
        ("fsdp", "divides", "gradient-mismatch", "0.500", "backward"),
        ("fsdp1", "by shape", "update-mismatch", "by name", "optimizer"),
        ("tensor", "halves", "gradient-mismatch", "split a fused layer", "fused"),
        ("tensor", "counts twice", "gradient-mismatch", "counting what is replicated once", "norm"),
        ("tensor", "unties", "update-mismatch", "tie weights afterwards", "optimizer"),
    ],
)
def test_faults_that_only_one_device_shows(kind, fault, rule, words, marked):
    only(on_ranks("sharded.py", kind, fault), rule, words, marked=marked)


@pytest.mark.parametrize("habit", ["", "checkpoints", "penalises"])
def test_half_precision_leaves_fsdp2_as_it_is(habit):
    assert_equal(on_ranks("sharded.py", "fsdp", "bfloat16", habit), steps=4)


def test_rounding_under_tensor_parallelism_is_cleared_in_float32():
    assert_equal(report := on_ranks("sharded.py", "tensor", "halved"), steps=4)
    assert report.coverage.comparisons == ("one device", "one device in float32") and not report.not_checked


def test_an_error_of_a_few_percent_is_found_under_fsdp1():
    report = on_ranks("sharded.py", "fsdp1", "bfloat16", "tilts")
    only(report, "gradient-mismatch", "computed in float32", marked="tilts")


def test_a_fault_within_the_tolerance_of_bfloat16_shows_under_fsdp2():
    only(on_ranks("sharded.py", "fsdp", "bfloat16", "shrinks"), "gradient-mismatch", "down.weight", marked="shrinks")


def test_the_example():
    example = Path(__file__).parents[2] / "examples/fsdp_training.py"
    only(on_ranks(example, gpus=2), "update-mismatch", "from before model was sharded")
    assert_equal(on_ranks(example, "--mended", gpus=2), steps=8)
