"""Whether two devices' results of one operation are further apart than rounding allows."""

from collections.abc import Iterable, Mapping

import torch

from dpaudit.core.numerics import distance, is_inexact, magnitude, wide
from dpaudit.ops.evidence import Discrepancy
from dpaudit.ops.replay.op_call import NamedTensors

TF32_EPS = 2.0**-10
_COMMON = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool)  # worth a quick test for equality


def coarsest_eps(tensors: Iterable[torch.Tensor]) -> float:
    return max((torch.finfo(tensor.dtype).eps for tensor in tensors if is_inexact(tensor)), default=0.0)


def relative_tolerance(eps: float) -> float:
    """Short types add up in float32 and round once. Longer ones round at each step of an algorithm."""
    return 4 * eps if eps >= TF32_EPS else 800 * eps


def first_gap(
    cpu: NamedTensors, gpu: NamedTensors, relative: float, slack: Mapping[str, torch.Tensor] = {}
) -> Discrepancy | None:
    """The first result that differs by more than ``relative`` to its scale, plus its ``slack``.

    Scale and slack are taken over the entries that differ, so that a mask's huge fill value hides nothing.
    """
    for name, ours in cpu.items():
        theirs = gpu.get(name)
        if theirs is None:
            continue  # an optional result that was not asked for
        if ours.shape != theirs.shape:
            return Discrepancy(name, tuple(ours.shape), other_shape=tuple(theirs.shape))
        if ours.dtype == theirs.dtype and ours.dtype in _COMMON and torch.equal(ours, theirs):
            continue
        ours, theirs = ours.to(wide(ours.dtype)), theirs.to(wide(theirs.dtype))
        apart = distance(ours, theirs)
        if not (differing := apart > 0).any():
            continue
        tolerance = 0.0
        if is_inexact(ours):
            smallest = torch.finfo(cpu[name].dtype).tiny  # GPUs may flush what is below it to zero
            tolerance = max(relative * magnitude(ours[differing]), smallest)
            if name in slack:
                tolerance += float(slack[name][differing].max())
        if count := int((apart > tolerance).sum()):
            position = tuple(map(int, torch.unravel_index(apart.argmax(), apart.shape))) if apart.ndim else ()
            return Discrepancy(name, tuple(ours.shape), count, position, float(apart.max()), tolerance)
    return None
