"""Each recorded operation gets the verdict that its recording on an H100 supports."""

import pytest
import torch

import dpaudit
from tests.ops.helpers import checked, outcome, text_of, verdicts
from tests.ops.recorded_ops import OPS

RANGE, VALUE = ("index-out-of-range", "error"), ("invalid-value", "error")
POSSIBLE, MEASURED = ("unspecified-order", "info"), ("unspecified-order", "warning")
EXPLAINED = ("device-mismatch", "info")

# The verdict without a GPU, the one with a GPU, and words of the latter.
EXPECTED = {
    "embedding_index_past_end": (RANGE, RANGE, "input[2] is 7, but the valid range is 0 to 6"),
    "gather_index_past_end": (RANGE, RANGE, "index[1, 0] is 5"),
    "scatter_index_past_end": (RANGE, RANGE, "index[1, 0] is 6"),
    "index_select_negative_index": (RANGE, RANGE, "index[1] is -1"),
    "tensor_index_past_end": (RANGE, RANGE, "the valid range is -6 to 5"),
    "cross_entropy_target_past_end": (RANGE, RANGE, "target[1] is 4"),
    "one_hot_class_past_end": (RANGE, RANGE, "one_hot: input[2] is 3"),
    "bce_input_nan": (VALUE, VALUE, "input[1] is NaN"),
    "multinomial_infinite_weight": (VALUE, VALUE, "input[2] is inf"),
    "multilabel_margin_target_past_end": (RANGE, RANGE, "target[0, 1] is 4"),
    "integer_floor_divide_by_zero": (VALUE, VALUE, "divisor[1] is zero"),
    "integer_remainder_by_zero": (VALUE, VALUE, "divisor[0] is zero"),
    "scatter_duplicate_indices": (POSSIBLE, MEASURED, "written to one place"),
    "index_put_duplicate_indices": (POSSIBLE, MEASURED, "written to one place"),
    "topk_ties": (POSSIBLE, MEASURED, "equal values"),
    "topk_unsorted_order": (POSSIBLE, MEASURED, "sorted=False"),
    "argsort_ties": (POSSIBLE, MEASURED, "equal values"),
    "argmax_ties": (None, None, ""),
    "mode_ties": (POSSIBLE, MEASURED, "equally frequent"),
    "conv_default_tf32": (None, EXPLAINED, "TF32"),
    "matmul_opt_in_tf32": (None, EXPLAINED, "TF32"),
    "cumsum_accumulator_width": (None, None, ""),
    "cast_nan_to_int32": (VALUE, VALUE, "NaN is cast to int32"),
    "cast_inf_to_int64": (VALUE, VALUE, "inf is cast to int64"),
    "cast_negative_to_uint8": (None, None, ""),
    "integer_matmul": (None, ("device-mismatch", "error"), "not implemented on the GPU"),
    "histogram": (None, ("device-mismatch", "error"), "not implemented on the GPU"),
    "histc_of_integers": (("device-mismatch", "warning"),) * 2 + ("not implemented on the CPU",),
    "svd_vector_signs": (None, EXPLAINED, "sign"),
    "lstsq_rank_deficient": (None, ("device-mismatch", "error"), "rank-deficient"),
    "same_seed_randn": (None, EXPLAINED, "random stream"),
}


def assert_verdict(report, name, verdict):
    assert verdicts(report.findings) == ([verdict] if verdict else []), str(report)
    assert all(finding.location.function == name for finding in report.findings)


@pytest.mark.parametrize("name", OPS)
def test_without_a_gpu(name, no_gpu):
    report = dpaudit.compare_devices(OPS[name], ("cpu",))
    assert_verdict(report, name, EXPECTED[name][0])
    assert "no GPU" in str(report.not_checked[0])


@pytest.mark.parametrize("name", ["embedding_index_past_end", "scatter_duplicate_indices", "argmax_ties"])
def test_code_that_says_cuda_is_checked_without_a_gpu(name, no_gpu):
    assert_verdict(dpaudit.compare_devices(OPS[name], ("cuda",)), name, EXPECTED[name][0])


@pytest.mark.parametrize("name", OPS)
def test_checks_leave_the_cpus_outcome_alone_under_inference_mode(name):
    with torch.inference_mode():
        expected = outcome(lambda: OPS[name]("cpu"))
        findings, result = checked(lambda: OPS[name]("cpu"))
    assert type(result) is type(expected)
    if torch.is_tensor(expected) and name != "lstsq_rank_deficient":  # the CPU does not repeat itself there
        torch.testing.assert_close(result, expected)
    verdict = EXPECTED[name][0]
    assert verdicts(findings) == ([verdict] if verdict and verdict[0] != "device-mismatch" else [])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("name", OPS)
def test_on_a_gpu(name, device):
    _, verdict, words = EXPECTED[name]
    report = dpaudit.compare_devices(OPS[name], (device,))
    assert_verdict(report, name, verdict)
    assert all(words in text_of(finding) for finding in report.findings)
    assert torch.ones(3, device="cuda").sum().item() == 3
