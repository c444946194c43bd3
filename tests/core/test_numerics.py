"""The one comparer, against torch's own where they should agree; and paths, against Python's indexing."""

import collections
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpaudit.core import numerics, trees
from dpaudit.core.paths import root

entries = st.floats(width=32) | st.sampled_from([0.0, torch.nan, torch.inf, -torch.inf])
pairs = st.lists(st.tuples(entries, entries) | entries.map(lambda value: (value, value)), min_size=1, max_size=8)


@given(pairs)
def test_distance_is_zero_exactly_where_torch_finds_equality(values):
    one, other = torch.tensor(values).unbind(1)
    assert torch.equal(numerics.distance(one, other) == 0, torch.isclose(one, other, 0, 0, equal_nan=True))


@given(st.integers(0, 99), st.sampled_from([1e-20, 1.0, 1e3]), st.integers(0, 23))
def test_rounding_is_no_gap_and_one_wrong_entry_is(seed, scale, at):
    expected = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed)) * scale
    actual = expected * (1 + 1e-6)
    assert not numerics.gap(actual, expected, 1e-4).outliers
    actual.view(-1)[at] += scale / 100
    assert numerics.gap(actual, expected, 1e-4).outliers == 1


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_a_norm_holds_beyond_the_range_of_its_squares(scale):
    assert numerics.norm([torch.tensor([3.0]) * scale, torch.tensor([4.0]) * scale]) == pytest.approx(
        5 * scale, abs=0, rel=1e-6
    )


Pair = collections.namedtuple("Pair", "left right")
nestings = st.recursive(
    st.builds(object),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("a.[]'", max_size=3) | st.integers(0, 3), inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.builds(types.SimpleNamespace, left=inner)
    ),
    max_leaves=6,
)


@given(nestings)
def test_a_path_prints_as_the_code_that_reaches_it(value):
    nodes = dict(trees.walk(value, root("value")))
    for path, node in nodes.items():
        assert eval(str(path), {"value": value}) is node
        assert {other for other in nodes if path.is_within(other)} == {path[:n] for n in range(1, len(path) + 1)}
