"""Faults near the size of rounding, faults that the reference inherits, and the lines behind them."""

import functools
import math
import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from dpaudit.compare.checks import model_state, schedule_length
from dpaudit.compare.checks.backward_origin import BackwardTrace
from dpaudit.compare.checks.model_state import RankState
from dpaudit.compare.events import weights
from tests.compare.conftest import assert_equal, on_ranks, only

small = functools.partial(on_ranks, "small_faults.py")


@pytest.mark.parametrize(
    "words, rule, said",
    [
        ("small_term bfloat16", "gradient-mismatch", "weighs 2.00 times as much"),
        ("small_term compressed", "gradient-mismatch", "weighs 2.00 times as much"),
        ("small_in_backward lossless", "gradient-mismatch", "a hook sees only"),
        ("custom_backward", "gradient-mismatch", "let backward undo"),
        ("parameter_hook", "gradient-mismatch", "2.000 times one device's only in `0.weight`"),
        ("mask", "state-mismatch", "of 16 elements"),
        ("slow_average", "state-mismatch", "is not what one device has"),
        ("schedule", "update-mismatch", "ends after 12 of the schedule's 24 steps"),
    ],
)
def test_a_fault_is_found_at_its_line_and_its_twin_passes(words, rule, said):
    assert_equal(small(*words.split()))
    found = only(small(*words.split(), "bug"), rule, said, marked=words.split()[0])
    assert rule != "gradient-mismatch" or "statistics" not in found.help


@pytest.mark.parametrize(
    "name, said",
    [
        ("pooled_in_place", "has no backward"),
        ("wrong_term_is_first", "statistics"),
        ("unawaited", "wait()"),
        ("own_count", "counts over the global batch"),
    ],
)
def test_a_fault_far_from_the_loss_is_followed_to_its_line(name, said):
    only(small(name, "bug"), "gradient-mismatch", said, marked=name)


@pytest.mark.parametrize("words", ["compressed", "average_on_one_rank", "schedule shortened", "warm_up"])
def test_look_alikes_pass(words):
    assert_equal(small(*words.split()))


@pytest.mark.parametrize("how", ["flipped", "rolled"])
def test_mixup_may_pair_the_samples_of_a_rank_by_position(how):
    assert_equal(small("mixup", how))


def test_a_long_training_without_an_optimizer_is_not_blamed_for_a_difference():
    (skip,) = small("without_optimizer", "long", "bug").undecided
    assert "rounding errors add up" in skip.reason
    only(small("without_optimizer", "bug"), "metric-mismatch")


def test_rounding_in_a_deep_model_is_no_fault():
    assert_equal(small("deep", "bfloat16", ranks=3))


def state_gap(theirs, ours, orders=(), is_sent=True):
    ranks = RankState({"state": theirs} if is_sent else {}, {}, weights.sketches({"state": theirs}), orders)
    return model_state.compare({"state": ours}, ranks, 2**-23, 1, 1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.sampled_from([(32,), (32, 5), (5, 32), (32, 2, 3)]), st.integers(0, 31))
def test_a_queue_may_hold_a_batch_in_another_order_but_a_mask_may_not_differ(seed, shape, start):
    generator, axis = torch.Generator().manual_seed(seed), shape.index(32)
    orders = [torch.randperm(8, generator=generator).tolist()]
    places = torch.tensor([*orders[0], *range(8, 32)]).roll(start).add(start) % 32
    for queue in torch.randn(shape, generator=generator), torch.randint(2, shape, generator=generator):
        assert state_gap(queue, queue.index_select(axis, places), orders) is None
    mask = (torch.arange(math.prod(shape)) % 2).float()
    other = mask[torch.randperm(len(mask), generator=generator)]
    assert state_gap(other.view(shape), mask.view(shape), orders).outliers == (mask != other).sum()
    assert state_gap(other.view(shape), mask.view(shape), is_sent=False)


def test_one_wrong_element_of_a_large_tensor_differs():
    ours = torch.ones(2000, 1000)
    theirs = ours.clone()
    theirs[7, 7] = 1.1
    assert state_gap(theirs, ours).outliers == 1


def test_sketching_an_overflowed_gradient_does_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not math.isfinite(weights.sketches({"gradient": torch.full((200,), math.inf)})["gradient"][0])


def linear(total, warm_up=3):
    return lambda step: step / warm_up if step < warm_up else max(0, (total - step) / (total - warm_up))


SCHEDULES = {
    "cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.1, total),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "linear": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, linear(total)),
}
ENDLESS = {
    "warm-up": lambda optimizer, total: lr_scheduler.LinearLR(optimizer, total_iters=total),
    "exponential": lambda optimizer, total: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "milestone": lambda optimizer, total: lr_scheduler.MultiStepLR(optimizer, [total]),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", [*SCHEDULES, *ENDLESS])
@pytest.mark.parametrize("ranks, batches", [(2, 8), (2, 11), (4, 30), (8, 64)])
def test_a_schedule_sized_by_the_whole_dataset_is_told_from_any_other(name, ranks, batches):
    epochs = 3
    steps = epochs * math.ceil(batches / ranks)
    for total in steps, epochs * batches, 1000:
        scheduler = (SCHEDULES | ENDLESS)[name](torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9), total)
        for _ in range(steps):
            scheduler.step()
        rates = schedule_length.coming_rates(scheduler, steps, epochs, ranks)
        expected = total if name in SCHEDULES and total == epochs * batches else None
        assert schedule_length.planned_length(steps, epochs, ranks, rates) == expected


def summary(norm):
    return SimpleNamespace(gradient=SimpleNamespace(squares=norm**2, total=0.0), size=8)


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_result_without_a_gradient_on_the_ranks_is_blamed_unless_it_was_overwritten(is_overwritten):
    trace, first = BackwardTrace(), torch.ones(8, requires_grad=True)
    trace.on_result(first, summary(1), [summary(0)])
    trace.on_use("add", [first], None, is_before_backward=True)
    trace.on_result(first if is_overwritten else first + 1, summary(1), [summary(2)])
    assert (trace.departure(2, gap=0.05) is None) == is_overwritten


@pytest.mark.parametrize(
    "deviations, line",
    [
        ([1e-7, 1e-7, 1e-3, 2e-3, 5e-3, 0.03], 2),  # it sets in, and grows from layer to layer
        ([2e-4, 5e-4, 1e-3, 2e-3, 0.03], 4),  # the rounding of half precision has no onset
        ([1e-7, 1e-3, 1e-3, 0.5], 3),  # a far larger step outweighs one
        ([1e-7, 1e-3, 2e-3], None),
    ],
)
def test_a_gradient_that_turns_is_blamed_where_its_deviation_sets_in(deviations, line):
    """The deviations are those of the results' gradients, going back from the loss."""
    trace, results = BackwardTrace(), [torch.ones(8, requires_grad=True) for _ in deviations]
    for position in reversed(range(len(deviations))):
        trace.on_result(results[position], summary(1), [summary(2 * (1 + deviations[position]))])
        trace.on_use(f"operation {position}", [results[position]], None, is_before_backward=True)
    origin = trace.departure(2, gap=0.045)
    assert (origin and origin.operation) == (line and f"operation {line}")
