"""The parts that need no job."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit import Report
from dpaudit.compare.checks import differences
from dpaudit.compare.collecting import MOST_POINTS, with_record
from dpaudit.compare.events import reported_numbers, unfused_dropout, writes
from dpaudit.compare.evidence import ComparedStep, Evidence
from dpaudit.compare.reference import row_order
from dpaudit.report.records import Step


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(1, 3), st.integers(1, 3), st.randoms())
def test_pieces_are_joined_as_one_device_lays_out_the_batch(sizes, views, heads, chance):
    samples = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0))
    order = chance.sample(range(len(samples)), len(samples))

    def laid_out(batch):
        return torch.cat([(batch[:, None] * torch.arange(1, heads + 1)).flatten() + 9 * view for view in range(views)])

    pieces, whole = list(map(laid_out, samples.split(sizes))), laid_out(samples[order])
    places = row_order.best_positions(
        list(map(len, pieces)), row_order.BatchLayout(tuple(sizes), tuple(order)), pieces, whole
    )
    assert torch.equal(row_order.joined(pieces, 0, places), whole)


@pytest.mark.parametrize("rounding", [2**-23, 2**-8])
@pytest.mark.parametrize(
    "factors, names, factor", [((1, 1), [], None), ((4 / 3, 4 / 3), ["a", "b"], 4 / 3), ((1, 0.5), ["b"], 0.5)]
)
def test_the_shape_of_a_difference_shows_through_rounding(rounding, factors, names, factor):
    torch.manual_seed(0)
    one = {"a": torch.randn(500), "b": torch.randn(50) / 4}
    many = {
        name: one[name] * by * (1 + rounding * torch.randn_like(one[name]))
        for name, by in zip(one, factors, strict=True)
    }
    found = differences.difference(many, one, rounding)
    assert (found.names, found.factor) == (names, factor and pytest.approx(factor, rel=0.01))


def test_a_gradient_that_is_nan_on_one_side_differs():
    nan, number = {"a": torch.tensor([math.nan, 1.0])}, {"a": torch.ones(2)}
    assert differences.difference(nan, number, 2**-23).names == ["a"]
    assert differences.difference(nan, nan, 2**-23).names == []


def test_figures_in_a_line_keep_their_labels_and_precision():
    found = list(reported_numbers.in_text("12:30:01 epoch 3 | val loss: tensor(0.250) Acc@1 7.5e-02"))
    assert [number[:3] for number in found] == [("epoch", 3, 1), ("val loss", 0.25, 0.001), ("Acc@1", 0.075, 0.001)]


def test_curves_stay_short_and_keep_where_the_runs_part():
    evidence = Evidence()
    for step in range(1, 3001):
        point = Step(step, (1 / step, None), (1.0, 1.0), (0.0, 0.0), differs=step >= 778)
        evidence = with_record(evidence, ComparedStep(point, frozenset()))
    assert MOST_POINTS / 4 < len(evidence.curve) <= MOST_POINTS + 2
    assert (evidence.curve[0].step, evidence.curve[-1].step) == (1, 3000)
    page = Report(steps=tuple(evidence.curve))._repr_html_()
    assert "they part at step 778" in page and page.count("<svg") == 3 and "nan" not in page


@pytest.mark.parametrize(
    "function, args, options",
    [
        *((getattr(torch.Tensor, name), (2,), {}) for name in ("mul", "mul_", "fill_", "__ipow__", "clamp_", "pow")),
        *((getattr(torch.Tensor, name), (), {}) for name in ("sort", "zero_", "normal_", "retain_grad", "__iter__")),
        *((F.relu, (), {"inplace": inplace}) for inplace in (False, True)),
        (torch.Tensor.__setitem__, (0, 5), {}),
        (torch.nn.init.uniform_, (), {}),
        (torch.neg, (), {"out": torch.zeros(3)}),
    ],
)
def test_a_call_writes_the_tensors_whose_values_it_changes(function, args, options):
    tensor = torch.tensor([3.0, -1.0, 0.5], requires_grad=function is torch.Tensor.retain_grad)
    operands = [tensor, *(value for value in options.values() if torch.is_tensor(value))]
    before = [operand.clone() for operand in operands]
    function(tensor, *args, **options)
    changed = [id(operand) for operand, old in zip(operands, before, strict=True) if not torch.equal(operand, old)]
    assert list(map(id, writes.written_by(function.__name__, operands, options))) == changed


def test_every_in_place_method_counts_as_a_write():
    names = [name for name in dir(torch.Tensor) if name.endswith("_") and not name.startswith("_")]
    names += ["__iadd__", "__iand__", "__itruediv__", "_foreach_mul_", "all_reduce", "__set_data__"]
    assert [name for name in names if not writes.written_by(name, [torch.ones(1)], {})] == []


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_unfused_dropout_is_the_fused_one(share):
    values = torch.randn(5, 7)
    torch.manual_seed(0)
    expected = torch.native_dropout(values, share, True)
    torch.manual_seed(0)
    torch.testing.assert_close(unfused_dropout.dropout(values, share), expected)
