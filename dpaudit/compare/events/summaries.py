"""Small summaries of results and gradients, by which a difference is followed back to its line."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe import digests

TRACED_STEPS = 3
MOST_TRACED_STEPS = 48  # while a GradScaler skips every step of one optimizer, and another's go on

MOST_OPERATIONS = 5000  # of one step


@dataclass
class GradientSummary:
    """The sum and the sum of squares of a result's gradient. Backward fills them in."""

    total: float = 0.0
    squares: float = 0.0


class Summary(NamedTuple):
    """A few numbers about an operation's result, which do not depend on the order of the samples."""

    size: int
    total: float
    squares: float
    gain: float | None  # of a number on the way to backward: its ratio to the mean of its operand
    gradient: GradientSummary


def _sums(tensor: Tensor) -> tuple[float, float]:
    """Return the sum and the sum of squares, in float64 so that the order of the samples adds no rounding."""
    return float(tensor.sum(dtype=torch.float64)), float(torch.linalg.vector_norm(tensor, dtype=torch.float64).square())


def summary(result: Tensor, operands: Sequence[Tensor]) -> Summary | None:
    """Return the summary of a floating-point result, or None for any other."""
    with private_dispatcher.unobserved():
        if not (private_tensors.has_readable_values(result) and result.is_floating_point() and result.numel()):
            return None
        (total, squares), gain = _sums(result), None
        sources = [operand for operand in operands if operand.requires_grad and operand is not result]
        if result.numel() == 1 and result.requires_grad:
            mean = float(private_dtensor.local_part(sources[0]).float().mean()) if len(sources) == 1 else 0.0
            gain = total / mean if mean else math.nan
        return Summary(result.numel(), total, squares, gain, GradientSummary())


def follow_gradient(result: Tensor, sums: GradientSummary, loss_scale: Callable[[], float | None]) -> None:
    """Add the result's gradient to ``sums`` in each backward for which there is a ``loss_scale``.

    That scale is divided out, since the runs' may differ.
    The hook is on the graph's node, since one on the tensor would make ``torch.save`` warn.
    """

    def add(gradients: Sequence[Tensor]) -> None:
        with private_dispatcher.unobserved():
            if (scale := loss_scale()) and private_tensors.has_readable_values(gradient := gradients[number]):
                total, squares = _sums(gradient)
                sums.total += total / scale
                sums.squares += squares / scale**2

    with private_modes.no_function_modes():
        number = result.output_nr
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(add)


def sketch(gradients: Sequence[Tensor]) -> list[float]:
    """Return one random projection of each gradient. It is linear, so the ranks' sketches can be averaged."""
    with private_dispatcher.unobserved():
        return [projection for projection, _ in digests.sketches([gradient.to_dense() for gradient in gradients])]
