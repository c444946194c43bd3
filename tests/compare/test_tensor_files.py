"""Tensors on their way through the tape's files, and the distances between them."""

import math
import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpaudit.compare.checks import differences
from dpaudit.compare.events import tensor_files

LARGE = tensor_files.LEAST_MAPPED
sizes = st.sampled_from([0, 1, 7, LARGE // 4 - 1, LARGE + 3])
dtypes = st.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex64])


@given(st.lists(st.lists(st.tuples(sizes, dtypes), max_size=2), min_size=1, max_size=2), st.booleans())
def test_each_read_gives_a_copy_of_what_was_written(layouts, to_be_mapped):
    values = [[(torch.arange(size) % 5).to(dtype) for size, dtype in layout] for layout in layouts]
    with tempfile.TemporaryFile() as file:
        positions = [tensor_files.append(file, value, to_be_mapped=to_be_mapped) for value in values]
        for value, position in zip(values, positions, strict=True):
            assert len(position.buffers) == (sum(tensor.nbytes >= LARGE for tensor in value) if to_be_mapped else 0)
            for tensor in tensor_files.read(file, position):
                tensor.fill_(1)
            torch.testing.assert_close(tensor_files.read(file, position), value, rtol=0, atol=0)


@given(st.integers(0, 3), st.integers(1, 3), dtypes)
def test_a_column_of_any_length_is_written(rows, columns, dtype):
    column = torch.arange(rows * columns).view(rows, columns).to(dtype)[:, -1]
    assert torch.equal(tensor_files.loads(tensor_files.dumps(column)), column)


@pytest.mark.parametrize("size", [5, LARGE])
def test_a_snapshot_keeps_the_values_and_leaves_no_file(size, tmp_path):
    weight = torch.ones(size)
    snapshot = tensor_files.snapshot({"weight": weight}, tmp_path)
    weight.zero_()
    assert snapshot["weight"].sum() == size
    assert not list(tmp_path.iterdir())


@given(st.sampled_from([1, 9, 2**18 + 5]), st.integers(-30, 30), st.sampled_from([0.5, 1.0, 2.0]))
def test_a_factor_is_measured_at_any_size_and_scale(size, exponent, factor):
    ours = torch.linspace(1, 2, size) * 10.0**exponent
    difference = differences.difference({"weight": ours * factor}, {"weight": ours}, 2**-24)
    assert difference.factor == (None if factor == 1 else pytest.approx(factor, rel=1e-4))
    assert difference.totals.one_device == pytest.approx(float(ours.double().norm()), rel=1e-4, abs=0)


@pytest.mark.parametrize("theirs, names", [(math.nan, []), (1.0, ["weight"]), (math.inf, ["weight"])])
def test_nan_equals_only_nan(theirs, names):
    both = ({"weight": torch.tensor([1.0, value])} for value in (theirs, math.nan))
    assert differences.difference(*both, 2**-24).names == names
