"""Half precision in forward must not hide the faults that its rounding cannot explain."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.compare.checks import differences
from dpaudit.core.tolerances import BFLOAT16, DOUBTFUL_ROUNDINGS, DOUBTFUL_TENSOR_FACTOR
from tests.compare.conftest import assert_equal, on_ranks, only


@pytest.mark.parametrize(
    "name, rule, said",
    [
        ("small_factor", "gradient-mismatch", "times one device's for every parameter"),
        ("below_any_kink", "gradient-mismatch", "a hook sees only"),
        ("lost_momentum", "update-mismatch", "equal gradients and settings move"),
        ("slow_average", "state-mismatch", "is not what one device has"),
        ("own_share", "metric-mismatch", "rank 0 evaluated 48 of the 96 samples"),
    ],
)
def test_a_fault_is_found_at_its_line_and_its_twin_passes(name, rule, said):
    assert_equal(on_ranks("half_precision.py", name))
    only(on_ranks("half_precision.py", name, "bug"), rule, said, marked=name)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.sampled_from([0.97, 1.03]))
def test_a_small_factor_is_told_from_noise_that_is_as_large(seed, factor):
    ours, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(seed))

    def is_scaled(theirs):
        difference = differences.difference({"weight": theirs}, {"weight": ours}, BFLOAT16.rounding)
        return differences.is_scaled(difference, BFLOAT16.rounding, peak=0)

    assert is_scaled(factor * ours + 0.005 * noise)
    assert not is_scaled(ours + 0.03 * noise)
    assert not is_scaled(1.005 * ours)


def test_an_error_in_a_small_head_stands_out_and_what_cancellation_left_does_not():
    def standout(head, bias):
        ours = {"body": torch.ones(100), "head": torch.ones(1), "bias": torch.zeros(1)}
        theirs = ours | {"head": torch.tensor([head]), "bias": torch.tensor([bias])}
        return differences.difference(theirs, ours, BFLOAT16.rounding).standout / BFLOAT16.rounding

    assert standout(1.0, 0.004) < DOUBTFUL_ROUNDINGS * DOUBTFUL_TENSOR_FACTOR < standout(1.04, 0.0)
