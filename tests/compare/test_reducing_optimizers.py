"""Optimizers that get each rank's own gradient, and reduce them inside their step."""

import pytest

from tests.compare.conftest import assert_equal, on_ranks, only


@pytest.mark.parametrize("division", ["divides loss", "divides in step"])
def test_a_mean_over_the_ranks_equals_one_device(division):
    assert_equal(on_ranks("reducing_optimizer.py", division), steps=6)


def test_a_sum_shows_in_the_update():
    only(on_ranks("reducing_optimizer.py"), "update-mismatch", marked="step")
