"""Sharded models against one device, as whole tensors."""

from pathlib import Path

import pytest
import torch

from tests.compare.conftest import assert_equal, on_ranks, only

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions shard only on GPUs")


@pytest.mark.parametrize(("kind", "ranks"), [("fsdp", 2), ("fsdp1", 2), ("2d", 4)])
def test_sound_sharding_equals_one_device(kind, ranks):
    assert_equal(on_ranks("sharded.py", kind, ranks=ranks), steps=4)


def test_a_loss_that_is_divided_again():
    only(on_ranks("sharded.py", "fsdp", "divides"), "gradient-mismatch", "0.500")


def test_a_norm_taken_on_a_shard():
    only(on_ranks("sharded.py", "fsdp1", "clips"), "gradient-mismatch")


def test_the_example():
    example = Path(__file__).parents[2] / "examples/fsdp_training.py"
    only(on_ranks(example, gpus=2), "update-mismatch", "from before model was sharded")
    assert_equal(on_ranks(example, "--mended", gpus=2), steps=8)
