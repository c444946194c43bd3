"""Small summaries of results and gradients, by which a difference is followed back to its line."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dpaudit.core import numerics
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe import digests

TRACED_STEPS = 3

MOST_OPERATIONS = 5000  # of one step


class Summary(NamedTuple):
    """A few numbers about an operation's result, which do not depend on the order of the samples."""

    size: int
    total: float
    squares: float
    gain: float | None  # of a number on the way to backward: its ratio to the mean of its operand


def summary(result: Tensor, operands: Sequence[Tensor]) -> Summary | None:
    """Return the summary of a floating-point result, or None for any other."""
    with private_dispatcher.unobserved():
        if not (private_tensors.has_readable_values(result) and result.is_floating_point() and result.numel()):
            return None
        total, gain = float(result.float().sum()), None
        sources = [operand for operand in operands if operand.requires_grad and operand is not result]
        if result.numel() == 1 and result.requires_grad:
            mean = float(private_dtensor.local_part(sources[0]).float().mean()) if len(sources) == 1 else 0.0
            gain = total / mean if mean else math.nan
        return Summary(result.numel(), total, numerics.norm([result]) ** 2, gain)


def sketch(gradients: Sequence[Tensor]) -> list[float]:
    """Return one random projection of each gradient. It is linear, so the ranks' sketches can be averaged."""
    with private_dispatcher.unobserved():
        return [projection for projection, _ in digests.sketches([gradient.to_dense() for gradient in gradients])]
