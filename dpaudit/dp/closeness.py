"""When two results count as the same: tolerances follow the dtype and the scale of the values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpaudit.core import trees
from dpaudit.core.batch import shape_of
from dpaudit.dp.emulator.runs import HALF, Forward
from dpaudit.virtual.tensor_calls import function_name

_HUGE = 1e4  # from here on a value is taken for a mask's fill, which must not set the scale


@dataclass(frozen=True)
class Precision:
    rounding: float  # of one operation
    tolerance: float  # of a whole forward
    gradient_tolerance: float  # wider, as a rounded activation can fall on the other side of a kink


_FLOAT64 = Precision(2**-52, 1e-9, 1e-6)
FLOAT32 = Precision(2**-23, 1e-4, 1e-2)
_TEN_BITS = Precision(2**-11, 8e-3, 8e-2)  # float16 and TF32
_BFLOAT16 = Precision(2**-8, 5e-2, 2e-1)


def precision_of(forward: Forward, device: torch.device, widened: bool) -> Precision:
    """That of the coarsest arithmetic in a forward; if ``widened``, with float32 in place of half precision."""
    if torch.bfloat16 in forward.dtypes and not widened:
        return _BFLOAT16
    if torch.float16 in forward.dtypes and not widened:
        return _TEN_BITS
    if torch.float64 in forward.dtypes and not forward.dtypes & {torch.float32, torch.complex64, *HALF}:
        return _FLOAT64
    if device.type == "cuda":
        uses_cudnn = any(function_name(func).startswith(("conv", "lstm", "gru", "rnn")) for func in forward.operations)
        if uses_cudnn or _multiplies_in_tf32(device):
            return _TEN_BITS
    return FLOAT32


def _multiplies_in_tf32(device: torch.device) -> bool:
    """Measured, as torch has two sets of flags for it and refuses to read one after the other was set."""
    fine = torch.full((128, 128), 1 + 2**-20, device=device, dtype=torch.float32)
    return not torch.equal(fine @ torch.eye(128, device=device, dtype=torch.float32), fine)


class Gap(NamedTuple):
    outliers: int  # elements beyond the tolerance
    largest: float  # relative to the size of the values

    def within(self, noise: "Gap | None") -> bool:
        """Whether it is nil, or of the size that rounding was measured to cause."""
        if not self.outliers or noise is None:
            return not self.outliers
        return self.outliers <= 4 * noise.outliers and self.largest <= 8 * noise.largest


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0.0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def gap(actual: Tensor, expected: Tensor, tolerance: float) -> Gap:
    """How far apart two tensors of one shape are. NaN equals NaN."""
    actual, expected = dense(actual).to(expected.device), dense(expected)
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return Gap(0, 0.0)
    if not any(t.is_floating_point() or t.is_complex() for t in (actual, expected)):
        outliers = int((actual != expected).sum())
        return Gap(outliers, float(outliers > 0))
    common = torch.promote_types(torch.promote_types(actual.dtype, expected.dtype), torch.float32)
    actual, expected = actual.to(common), expected.to(common)
    size = expected.abs()
    scale = float(size.mean())
    if not scale < _HUGE / 100:
        finite = size[size.isfinite() & (size > 0)]
        ordinary = finite[finite < _HUGE]
        scale = float((ordinary if len(ordinary) else finite).mean()) if len(finite) else 0.0
    relative = (actual - expected).abs().div_(size.add_(max(scale, torch.finfo(size.dtype).tiny)))
    if not (largest := float(relative.max())) <= tolerance:
        agree = (actual == expected) | (actual.isnan() & expected.isnan())
        relative = relative.nan_to_num_(torch.inf, torch.inf).masked_fill_(agree, 0)
        return Gap(int((relative > tolerance).sum()), float(relative.max()))
    return Gap(0, largest)


def same_values(actual: Any, expected: Any, tolerance: float) -> bool:
    """Whether two nestings hold the same data, wherever their tensors live."""
    left, right = (dict(trees.inside(value)) for value in (actual, expected))
    return left.keys() == right.keys() and all(_same_leaf(left[path], right[path], tolerance) for path in left)


def _same_leaf(actual: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(actual, float) and isinstance(expected, float):
        actual, expected = np.array(actual), np.array(expected)
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        if actual.dtype.kind not in "biufc" or expected.dtype.kind not in "biufc":
            return np.array_equal(actual, expected)
        actual, expected = torch.tensor(actual.copy()), torch.tensor(expected.copy())
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return (
            shape_of(actual) == shape_of(expected) and not gap(actual.detach(), expected.detach(), tolerance).outliers
        )
    if isinstance(actual, str | bytes | int | set | frozenset):
        return type(actual) is type(expected) and actual == expected
    return type(actual) is type(expected)


def rows_found(rows: Tensor, among: Tensor, allowed: float) -> bool:
    """Whether every number in one vector is, within ``allowed``, in the other."""
    ordered = among.sort().values
    at = torch.searchsorted(ordered, rows.contiguous()).clamp(max=len(ordered) - 1)
    nearest = torch.minimum((ordered[at] - rows).abs(), (ordered[(at - 1).clamp(min=0)] - rows).abs())
    return bool((nearest <= allowed).all())
