"""A gap that half precision may or may not explain is decided by a repeat in float32."""

import io
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from dpaudit.compare.evidence import EqualGradient, Evidence
from dpaudit.compare.rules import widened
from dpaudit.compare.rules.reruns import Reruns, judge_all
from dpaudit.core.widening import half_as_float32
from dpaudit.report.ignoring import Ignore
from dpaudit.report.records import Results
from tests.compare.conftest import assert_equal, on_ranks, only
from tests.compare.test_verdict import FINISHED, SLIGHT, UNEQUAL, evidence, gradient, rates

HALVES = [torch.float16, torch.bfloat16]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.sampled_from(HALVES), st.booleans(), st.booleans())
def test_half_precision_gives_the_gradient_of_float32(seed, dtype, autocasts, recomputes):
    def gradient_in(dtype):
        torch.manual_seed(seed)
        stored = torch.float32 if autocasts else dtype
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).to(stored)
        inputs = torch.randn(5, 4, dtype=stored) + torch.ones(4, dtype=stored) / 3
        with torch.autocast("cpu", dtype if dtype in HALVES else None, enabled=autocasts and dtype in HALVES):
            outputs = checkpoint(model, inputs, use_reentrant=False) if recomputes else model(inputs)
        outputs.square().mean().backward()
        return model[0].weight.grad

    with half_as_float32():
        wide = gradient_in(dtype)
    torch.testing.assert_close(wide, gradient_in(torch.float32))


def test_saved_tensors_keep_their_values_and_new_threads_are_widened_too():
    torch.save(saved := torch.randn(3, 3).bfloat16(), file := io.BytesIO())
    made = []
    with half_as_float32():
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        made += [loaded @ torch.eye(3).bfloat16(), torch.tensor([0.5], dtype=torch.float16)]
        with torch.inference_mode():
            made.append(torch.ones(1).half())
        (thread := threading.Thread(target=lambda: made.append(torch.ones(1).half()))).start()
        thread.join()
    assert [tensor.dtype for tensor in made] == [torch.float32] * 4
    assert made[0].equal(saved.float()) and made[1].item() == 0.5
    assert torch.ones(1).half().dtype is torch.float16


def apart(roundings, steps=range(1, 9), trained=()):
    return [EqualGradient(roundings / 256, step, trained, roundings) for step in steps]


@pytest.mark.parametrize(
    "measured, last_step",
    [
        (evidence(*apart(1.5)), 0),
        (evidence(*apart(9, [2, 5])), 0),
        (evidence(*apart(3, [2, 5, 6])), 8),
        (evidence(*apart(3, [2]), SLIGHT, SLIGHT), 8),
        (evidence(*apart(3, range(20, 60)), steps=100), 27),
        (evidence(*apart(3, [2, 4], ("critic",)), *rates([1] * 4, [1] * 4, trained=("critic",))), 8),
        (evidence(*apart(3), gradient()), 0),
    ],
)
def test_only_a_doubt_that_recurs_is_worth_a_repeat(measured, last_step):
    assert widened.last_step(measured) == last_step


SMALL = gradient(is_slight=True, whole=0.008)


@pytest.mark.parametrize(
    "roundings, repeat, verdict, is_listed",
    [
        (9, evidence(), "passed", False),
        (9, evidence(SMALL), "passed", False),  # a kink, even in float32
        (3, evidence(SMALL, SMALL, SMALL), "failed", False),
        (3, evidence(gradient(whole=0.9)), "passed", True),  # half precision would have shown that
        (3, Evidence(), "passed", True),
        (9, Evidence(), "inconclusive", True),
        (9, evidence(*[UNEQUAL] * 7), "inconclusive", True),
        (9, evidence(*apart(9)), "inconclusive", True),  # it has rounded as much
    ],
)
def test_the_repeat_decides(roundings, repeat, verdict, is_listed):
    measured = evidence(*apart(roundings, range(1, 101)), steps=100)
    report = judge_all(Results(), measured, FINISHED, Reruns(widened=repeat), Ignore(), seed=0)
    assert report.verdict == verdict, report
    assert any("in float32" in skip.reason for skip in report.not_checked) == is_listed
    assert verdict != "failed" or "this is so in 3 of 8 steps" in report.findings[0].notes


def test_a_gap_that_is_usual_for_relu_in_float16_passes_without_the_repeat():
    measured = evidence(*(EqualGradient(0.011, step, (), 0.011 * 2**11) for step in range(1, 9)))
    report = judge_all(Results(), measured, FINISHED, Reruns(widened=Evidence()), Ignore(), seed=0)
    assert report.verdict == "passed" and any("in float32" in skip.reason for skip in report.not_checked), report


TURNED = gradient(whole=0.3, may_be_rounding=True)


@pytest.mark.parametrize(
    "repeat, verdict, note",
    [
        (evidence(), "passed", None),
        (evidence(*[gradient(whole=0.3)] * 8), "failed", "this is so in 20 of 20 steps"),
        (
            evidence(*[gradient(whole=0.02)] * 8),
            "failed",
            "this is so in 8 of 8 steps",
        ),  # a fault under the noise
        (Evidence(), "failed", "this is so in 20 of 20 steps"),
    ],
)
def test_a_gap_beyond_the_tolerance_that_may_be_rounding_must_remain_in_float32(repeat, verdict, note):
    measured = evidence(*[TURNED] * 20, steps=20)
    assert widened.last_step(measured) == 8
    report = judge_all(Results(), measured, FINISHED, Reruns(widened=repeat), Ignore(), seed=0)
    assert report.verdict == verdict and all(note in finding.notes for finding in report.findings), report
    assert [skip.what for skip in report.not_checked] == ["the gradient after step 8"] * (verdict == "passed"), report


def test_a_deep_model_that_enlarges_its_rounding_passes():
    report = on_ranks("half_precision.py", "deep")
    assert report.ok and not any(step.differs for step in report.steps), report
    assert "the gradient after step 8" in str(report.not_checked), report


@pytest.mark.parametrize("name", ["centred", "own_mask"])
def test_an_error_of_a_few_percent_is_found_under_checkpointing(name):
    only(on_ranks("half_precision.py", name, "bug"), "gradient-mismatch", "computed in float32", marked=name)


def test_a_correct_script_that_rounds_little_is_not_repeated():
    assert_equal(report := on_ranks("half_precision.py", "own_mask"))
    assert report.coverage.comparisons == ("one device",)
