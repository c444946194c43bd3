"""Steps in which only one of the runs overflows under a GradScaler."""

import pytest

from tests.compare.conftest import assert_equal, on_ranks, only


@pytest.mark.parametrize("way", ["fused", "sharded"])
def test_a_gradient_that_overflows_on_one_device_only_still_shows_its_factor(way):
    report = on_ranks("loss_scaling.py", way, "bug")
    only(report, "gradient-mismatch", "0.500 times", marked="bug")
    assert report.coverage.comparisons == ("one device",) and report.coverage.steps == 9, report
    assert report.coverage.not_compared == ("1 step of unequal work",), report


def test_a_fused_optimizers_skipped_steps_are_no_steps_and_a_pickled_tensor_is_no_checkpoint():
    assert_equal(report := on_ranks("loss_scaling.py", "fused"), steps=8)
    assert report.coverage.checkpoints_saved == 1, report
