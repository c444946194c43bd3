"""Measures whether two devices' results of one operation are further apart than rounding allows."""

from collections.abc import Iterable, Mapping

import torch

from dpaudit.core import tolerances
from dpaudit.core.numerics import distance, is_inexact, magnitude, wide
from dpaudit.ops.evidence import Discrepancy
from dpaudit.ops.replay.op_call import NamedTensors

_COMMON = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool)  # worth a quick test for equality


def coarsest_eps(tensors: Iterable[torch.Tensor]) -> float:
    """Return the machine epsilon of the least precise dtype, or 0 if all are integers."""
    return max((torch.finfo(tensor.dtype).eps for tensor in tensors if is_inexact(tensor)), default=0.0)


def relative_tolerance(eps: float) -> float:
    """Return the tolerance for one operation in a dtype with this machine epsilon."""
    return eps * (tolerances.OP_HALF_ROUNDINGS if eps >= tolerances.TF32_EPS else tolerances.OP_FULL_ROUNDINGS)


def first_gap(
    cpu: NamedTensors, gpu: NamedTensors, relative: float, slack: Mapping[str, torch.Tensor] = {}
) -> Discrepancy | None:
    """Return the first result that differs by more than ``relative`` to its scale, plus its ``slack``.

    Scale and slack are taken over the elements that differ, so that a mask's huge fill value hides nothing.
    """
    for name, on_cpu in cpu.items():
        on_gpu = gpu.get(name)
        if on_gpu is None:
            continue  # an optional result that was not asked for
        if on_cpu.shape != on_gpu.shape:
            return Discrepancy(name, tuple(on_cpu.shape), other_shape=tuple(on_gpu.shape))
        if on_cpu.dtype == on_gpu.dtype and on_cpu.dtype in _COMMON and torch.equal(on_cpu, on_gpu):
            continue
        on_cpu, on_gpu = on_cpu.to(wide(on_cpu.dtype)), on_gpu.to(wide(on_gpu.dtype))
        difference = distance(on_cpu, on_gpu)
        if not (differing := difference > 0).any():
            continue
        tolerance = 0.0
        if is_inexact(on_cpu):
            smallest = torch.finfo(cpu[name].dtype).tiny  # GPUs may flush what is below it to zero
            tolerance = max(relative * magnitude(on_cpu[differing]), smallest)
            if name in slack:
                tolerance += float(slack[name][differing].max())
        if count := int((difference > tolerance).sum()):
            position = (
                tuple(map(int, torch.unravel_index(difference.argmax(), difference.shape))) if difference.ndim else ()
            )
            return Discrepancy(name, tuple(on_cpu.shape), count, position, float(difference.max()), tolerance)
    return None
