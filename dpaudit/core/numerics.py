"""How far apart two results are. Every comparison of tensors goes through here; callers choose the tolerance."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpaudit.core import trees
from dpaudit.core.batch import shape_of

_FEW_COLUMNS = 8
HUGE = 1e4  # from here on a value is taken for a mask's fill, which must not set the scale


@dataclass(frozen=True)
class Precision:
    rounding: float  # of one operation
    tolerance: float  # of a whole forward
    gradient_tolerance: float  # wider, as a rounded activation can fall on the other side of a kink


FLOAT64 = Precision(2**-52, 1e-9, 1e-6)
FLOAT32 = Precision(2**-23, 1e-4, 1e-2)
TEN_BITS = Precision(2**-11, 8e-3, 8e-2)  # float16 and TF32
BFLOAT16 = Precision(2**-8, 5e-2, 2e-1)


class Gap(NamedTuple):
    outliers: int  # elements beyond the tolerance
    largest: float  # relative to the size of the values

    def within(self, noise: "Gap | None") -> bool:
        """Whether it is nil, or of the size that rounding was measured to cause."""
        if not self.outliers or noise is None:
            return not self.outliers
        return self.outliers <= 4 * noise.outliers and self.largest <= 8 * noise.largest


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0.0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def distance(one: Tensor, other: Tensor) -> Tensor:
    """Entry by entry, in float32 at least. It is 0 between two NaNs, and infinite between a NaN and a number."""
    if not (is_inexact(one) or is_inexact(other)):  # large integers may round to the same double
        return (one.double() - other.double()).abs().clamp_(min=1).masked_fill_(one == other, 0)
    dtype = torch.promote_types(torch.promote_types(one.dtype, other.dtype), torch.float32)
    one, other = one.to(dtype), other.to(dtype)
    apart = (one - other).abs()
    if apart.sum().isfinite():
        return apart
    return apart.nan_to_num_(torch.inf, torch.inf).masked_fill_((one == other) | (one.isnan() & other.isnan()), 0)


def magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    return float(tensor.to(wide(tensor.dtype)).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def norm(tensors: Iterable[Tensor]) -> float:
    """Of all the tensors together. It waits for the device once."""
    tensors = list(tensors)
    if not tensors:
        return 0.0
    norms = [torch.linalg.vector_norm(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in tensors]
    total = float(torch.stack([one.to(norms[0].device) for one in norms]).norm())
    if 1e-15 < total < 1e15 or not any(tensor.any() for tensor in tensors):
        return total
    # Their squares may have left float32's range.
    return sum(float(tensor.cpu().abs().double().square().sum()) for tensor in tensors) ** 0.5


def gap(actual: Tensor, expected: Tensor, tolerance: float) -> Gap:
    """How far apart two tensors of one shape are, each entry relative to its own size plus the typical one."""
    actual, expected = dense(actual).to(expected.device), dense(expected)
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return Gap(0, 0.0)
    apart = distance(actual, expected)
    if not (is_inexact(actual) or is_inexact(expected)):
        outliers = int(apart.count_nonzero())
        return Gap(outliers, float(outliers > 0))
    size = expected.abs().to(apart.dtype).nan_to_num_(0, 0)
    typical = max(_typical(size), torch.finfo(size.dtype).tiny)
    relative = apart / (size + typical)
    largest = float(relative.max()) if relative.numel() else 0.0
    if largest > tolerance:
        return Gap(int((relative > tolerance).sum()), largest)
    if largest > tolerance / 100 and size.dim() > 1:
        for axis in {1, size.dim() - 1, *(axis for axis in range(2, size.dim()) if size.shape[axis] <= _FEW_COLUMNS)}:
            if (found := _in_small_columns(apart, size, axis, tolerance, typical)).outliers:
                return found
    return Gap(0, largest)


def _in_small_columns(apart: Tensor, size: Tensor, axis: int, tolerance: float, typical: float) -> Gap:
    """Scores beside pixels have a scale of their own. Rounding spoils few entries of a column; a fault, most."""
    apart, size = (values.movedim(axis, 0).flatten(1) for values in (apart, size))
    relative = apart / (size + size.mean(1, keepdim=True)).clamp_(min=typical / 1000)
    wrong = relative > 10 * tolerance
    wrong &= wrong.sum(1, keepdim=True) >= max(wrong.shape[1] / 2, 2)
    return Gap(int(wrong.sum()), float((relative * wrong).max()))


def _typical(size: Tensor) -> float:
    if (mean := float(size.mean())) < HUGE / 100:
        return mean
    finite = size[size > 0]
    ordinary = finite[finite < HUGE]
    return float((ordinary if len(ordinary) else finite).mean()) if len(finite) else 0.0


def same_values(actual: Any, expected: Any, tolerance: float) -> bool:
    """Whether two nestings hold the same data, wherever their tensors live."""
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
