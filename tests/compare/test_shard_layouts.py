"""Shards that nothing declares are put together again, by value and position."""

import random

import pytest
import torch
import torch.nn.functional as F

from dpaudit.compare.events import shards
from dpaudit.compare.events import weights as model_weights
from dpaudit.compare.reference import cuts, flat_shards, fused_layers
from dpaudit.observe.optimizers import StepParts


def random_model(rng):
    """Layers whose biases and norms start as constants, as most do."""
    weights = {}
    for layer in range(rng.randint(1, 5)):
        rows = rng.choice([3, 4, 4, 7])
        weights[f"{layer}.weight"] = (torch.zeros if rng.random() < 0.2 else torch.randn)(rows, rng.randint(5, 6))
        weights[f"{layer}.bias"] = torch.zeros(rows)
        weights[f"{layer}.norm"] = torch.ones(rows)
    return weights


def sharded(tensors, ranks, is_interleaved):
    pieces = [tensor.flatten() for tensor in tensors]
    pieces = pieces if is_interleaved else [torch.cat(pieces)]
    return list(torch.cat([F.pad(piece, (0, -len(piece) % ranks)).view(ranks, -1) for piece in pieces], 1))


@pytest.mark.parametrize("seed", range(40))
def test_a_flat_copy_of_a_parameter_group_gives_back_each_gradient(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    weights, ranks, is_interleaved = random_model(rng), rng.randint(2, 5), rng.random() < 0.5
    ndims = rng.choice([(1,), (1, 2)])
    group = {name: weight for name, weight in weights.items() if weight.ndim in ndims}
    gradients = {name: torch.randn_like(weight) for name, weight in group.items()}
    coarse = {name: weight.bfloat16() for name, weight in group.items()}
    layout = flat_shards.find(
        sharded(group.values(), ranks, is_interleaved),
        coarse,
        [],
        needs_all=True,
        may_be_in_sequence=not is_interleaved,
    )
    torch.testing.assert_close(layout.unpacked(sharded(gradients.values(), ranks, is_interleaved)), gradients)


def test_a_bias_of_zeros_is_not_taken_for_the_start_of_a_weight_of_zeros():
    weights = {"a": torch.randn(2, 3), "bias": torch.zeros(2), "b": torch.zeros(2, 3), "c": torch.randn(3, 3)}
    layout = flat_shards.find(sharded([weights[name] for name in "abc"], 1, False), weights, [])
    assert [(piece.name, piece.start) for piece in layout.pieces] == [("a", 0), ("b", 6), ("c", 12)]


def test_views_of_one_buffer_give_the_order_and_the_padding_that_values_cannot():
    buffer = torch.zeros(16)
    weights = {"a": buffer[8:11].requires_grad_(), "b": buffer[:3].requires_grad_()}
    layout = flat_shards.find(buffer.chunk(2), weights, shards.shared_storages(weights))
    assert [(piece.name, piece.start) for piece in layout.pieces] == [("b", 0), ("a", 8)]


def test_other_values_are_no_flat_copy():
    assert flat_shards.find(torch.randn(2, 3).unbind(), {"a": torch.randn(2, 3)}, []) is None


@pytest.mark.parametrize("seed", range(40))
def test_a_cut_is_found_by_value_in_any_order_and_its_bias_follows(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    count, copies, blocks, dim = rng.randint(2, 3), rng.randint(1, 2), rng.randint(1, 3), rng.randint(0, 1)
    places = [*range(count)] * copies
    rng.shuffle(places)
    length = blocks * rng.choice([2 * count, 2 * count + 1])

    def parts(whole, dim):
        return [torch.cat([b.tensor_split(count, dim)[at] for b in whole.chunk(blocks, dim)], dim) for at in places]

    weight, gradient = torch.randn(2, length, 5).movedim(1, 1 + dim)
    cut = cuts.find(parts(weight, dim), weight)
    assert cut.is_by_value
    assert torch.equal(cut.joined(parts(gradient, dim)), gradient)
    assert all(torch.equal(cut.part(weight, rank), part) for rank, part in enumerate(parts(weight, dim)))
    bias, gradient = torch.zeros(length), torch.randn(length)
    assert torch.equal(cuts.find(parts(bias, 0), bias, [cut]).joined(parts(gradient, 0)), gradient)


def test_padding_is_left_out():
    whole = torch.randn(7, 3)
    parts = F.pad(whole, (0, 0, 0, 1)).chunk(2)
    assert torch.equal(cuts.find(parts, whole).joined(parts), whole)


@pytest.mark.parametrize("places", [(0, 1), (0, 1, 0, 1), (0, 0, 1, 1)])
def test_parts_that_each_rank_draws_follow_in_the_order_of_the_ranks(places):
    drawn = torch.randn(2, 3, 5)
    cut = cuts.find(parts := [drawn[place] for place in places], torch.randn(6, 5))
    assert not cut.is_by_value and not cuts.is_repeated(cut, parts)
    assert torch.equal(cut.joined(parts), drawn.flatten(0, 1))


@pytest.mark.parametrize("shape", [(2, 5), (3, 3), (15,)])
def test_parts_that_make_up_no_whole(shape):
    assert cuts.find([torch.randn(shape), torch.randn(shape)], torch.randn(6, 5)) is None


@pytest.mark.parametrize(
    ("split", "sizes"),
    [
        (lambda out: out.chunk(3, -1), (4, 4, 4)),
        (lambda out: out.split([8, 2, 2], -1), (8, 2, 2)),
        (lambda out: out.view(2, 5, 3, 2, 2).permute(2, 0, 3, 1, 4)[0], (4, 4, 4)),
        (lambda out: out.view(2, 5, 2, 6).chunk(3, -1), None),  # each head has its query, key and value together
        (lambda out: out.split(2, -1), None),
        (lambda out: out.chunk(2, 0), None),
        (lambda out: out.transpose(0, 1), None),
    ],
)
def test_the_blocks_of_a_fused_layer(split, sizes):
    inputs, weight = torch.randn(2, 5, 3), torch.randn(12, 3)
    fused_layers.watch("qkv", weight, cuts.find(torch.randn(2, 6, 3).unbind(), weight))
    assert fused_layers.blocks_in([inputs, weight], output := F.linear(inputs, weight)) == {}
    assert fused_layers.blocks_in([output], split(output)).get("qkv") == sizes


def test_a_weight_whose_storage_the_script_has_freed_is_not_read():
    models, layer = model_weights.Models(), torch.nn.Linear(2, 2)
    models.made(layer)
    layer.weight.untyped_storage().resize_(0)
    assert [list(models.tensors(name)) for name in models.discover()] == [["bias"]]


def test_steps_on_other_tensors_of_one_optimizer_are_parts_of_one_step():
    optimizer, other = (torch.optim.SGD([{"params": torch.zeros(1, requires_grad=True)} for _ in "ab"]) for _ in "ab")
    groups, parts, seen = optimizer.param_groups, StepParts(), []
    for optimizer.param_groups in (groups[:1], groups[1:], groups[:1], groups[1:], groups, groups):
        seen.append(parts.continues(optimizer))
    assert seen == [False, True, False, True, False, False]
    assert not parts.continues(other)
