"""What a finding says about its line after the first three steps."""

from tests.compare.conftest import assert_equal, on_ranks, only, printed


def test_an_optimizer_whose_first_steps_the_scaler_skips_is_traced():
    assert_equal(on_ranks("late_steps.py", "skipped_generator"), steps=10)
    only(on_ranks("late_steps.py", "skipped_generator", "bug"), "gradient-mismatch", marked="statistic")


def test_activations_that_were_not_compared_are_not_said_to_agree():
    report = on_ranks("late_steps.py", "parameter_beside_ddp")
    only(report, "gradient-mismatch", "activations were not compared")
    assert "activations agree" not in printed(report)
