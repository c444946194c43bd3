"""Distances and norms of tensors. Every comparison of tensors goes through here; callers choose the tolerance."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpaudit.core import tolerances, trees
from dpaudit.core.batch import shape_of


class Gap(NamedTuple):
    """The difference between two tensors, as `gap` measures it."""

    outliers: int  # elements beyond the tolerance
    largest: float  # relative to the size of the values

    def within(self, noise: "Gap | None") -> bool:
        """Return whether there is no outlier, or no more than the measured rounding ``noise`` explains."""
        if not self.outliers or noise is None:
            return not self.outliers
        few_enough = self.outliers <= tolerances.NOISE_OUTLIER_FACTOR * noise.outliers
        return few_enough and self.largest <= tolerances.NOISE_SIZE_FACTOR * noise.largest


def is_inexact(tensor: Tensor) -> bool:
    """Return whether the dtype is floating-point or complex."""
    return tensor.is_floating_point() or tensor.is_complex()


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the double-precision counterpart of a dtype. Integer and bool dtypes stay as they are."""
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def dense(tensor: Tensor) -> Tensor:
    """Return a nested, quantized or sparse tensor as an ordinary strided one."""
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0.0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the elementwise absolute difference, in float32 at least.

    It is 0 between two NaNs, and infinite between a NaN and a number.
    """
    if not (is_inexact(first) or is_inexact(second)):  # large integers may round to the same double
        return (first.double() - second.double()).abs().clamp_(min=1).masked_fill_(first == second, 0)
    dtype = torch.promote_types(torch.promote_types(first.dtype, second.dtype), torch.float32)
    first, second = first.to(dtype), second.to(dtype)
    difference = (first - second).abs()
    if difference.sum().isfinite():
        return difference
    return difference.nan_to_num_(torch.inf, torch.inf).masked_fill_(
        (first == second) | (first.isnan() & second.isnan()), 0
    )


def magnitude(tensor: Tensor) -> float:
    """Return the largest finite absolute value, or 0 for an empty tensor."""
    return float(tensor.to(wide(tensor.dtype)).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def norm(tensors: Iterable[Tensor]) -> float:
    """Return the 2-norm of all the tensors together. It usually synchronizes with the device only once."""
    tensors = list(tensors)
    if not tensors:
        return 0.0
    norms = [
        torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors
    ]
    total = float(torch.stack([part.to(norms[0].device) for part in norms]).norm() if norms[1:] else norms[0])
    if 1e-15 < total < 1e15 or not any(tensor.any() for tensor in tensors):
        return total
    # Their squares may have left float32's range.
    return sum(float(tensor.cpu().abs().double().square().sum()) for tensor in tensors) ** 0.5


def gap(actual: Tensor, expected: Tensor, tolerance: float) -> Gap:
    """Return the difference of two tensors of one shape.

    Each element's error is relative to its own size plus the typical size in ``expected``.
    """
    actual, expected = dense(actual).to(expected.device), dense(expected)
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return Gap(0, 0.0)
    difference = distance(actual, expected)
    if not (is_inexact(actual) or is_inexact(expected)):
        outliers = int(difference.count_nonzero())
        return Gap(outliers, float(outliers > 0))
    size = expected.abs().to(difference.dtype).nan_to_num_(0, 0)
    typical = max(_typical(size), torch.finfo(size.dtype).tiny)
    relative = difference / (size + typical)
    largest = float(relative.max()) if relative.numel() else 0.0
    if largest > tolerance:
        return Gap(int((relative > tolerance).sum()), largest)
    if largest > tolerance * tolerances.COLUMN_CHECK_FROM and size.dim() > 1:
        short_axes = (axis for axis in range(2, size.dim()) if size.shape[axis] <= tolerances.MAX_FEATURE_COLUMNS)
        for axis in {1, size.dim() - 1, *short_axes}:
            if (column_gap := _in_small_columns(difference, size, axis, tolerance, typical)).outliers:
                return column_gap
    return Gap(0, largest)


def _in_small_columns(difference: Tensor, size: Tensor, axis: int, tolerance: float, typical: float) -> Gap:
    """Return the gap with each column along ``axis`` judged on its own scale, as scores beside pixels need."""
    difference, size = (values.movedim(axis, 0).flatten(1) for values in (difference, size))
    relative = difference / (size + size.mean(1, keepdim=True)).clamp_(min=typical * tolerances.COLUMN_SCALE_FLOOR)
    wrong = relative > tolerances.COLUMN_TOLERANCE_FACTOR * tolerance
    wrong &= wrong.sum(1, keepdim=True) >= max(wrong.shape[1] * tolerances.COLUMN_WRONG_SHARE, 2)
    return Gap(int(wrong.sum()), float((relative * wrong).max()))


def _typical(size: Tensor) -> float:
    """Return the mean of the absolute values ``size``, without a mask's fill values if those would dominate it."""
    if (mean := float(size.mean())) < tolerances.MEAN_WITHOUT_FILL:
        return mean
    nonzero = size[size > 0]
    ordinary = nonzero[nonzero < tolerances.HUGE]
    return float((ordinary if len(ordinary) else nonzero).mean()) if len(nonzero) else 0.0


def same_values(actual: Any, expected: Any, tolerance: float) -> bool:
    """Return whether two nested structures hold the same data, on whichever devices their tensors are."""
    left, right = (dict(trees.inside(value)) for value in (actual, expected))
    return left.keys() == right.keys() and all(_same_leaf(left[path], right[path], tolerance) for path in left)


def _same_leaf(actual: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(actual, float | np.generic) and isinstance(expected, float | np.generic):
        actual, expected = np.array(actual), np.array(expected)
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        if actual.dtype.kind not in "biufc" or expected.dtype.kind not in "biufc":
            return np.array_equal(actual, expected)
        actual, expected = torch.tensor(actual.copy()), torch.tensor(expected.copy())
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return (
            shape_of(actual) == shape_of(expected) and not gap(actual.detach(), expected.detach(), tolerance).outliers
        )
    if isinstance(actual, str | bytes | int | Enum | set | frozenset):
        return type(actual) is type(expected) and actual == expected
    return type(actual) is type(expected)
