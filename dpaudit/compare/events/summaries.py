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
    """The same however the samples are ordered."""

    size: int
    total: float
    squares: float
    gain: float | None  # of a number on the way to backward: its ratio to the mean of its operand


def summary(result: Tensor, operands: Sequence[Tensor]) -> Summary | None:
    with private_dispatcher.unobserved():
        if not (private_tensors.has_readable_values(result) and result.is_floating_point() and result.numel()):
            return None
        total, gain = float(result.float().sum()), None
        sources = [one for one in operands if one.requires_grad and one is not result]
        if result.numel() == 1 and result.requires_grad:
            mean = float(private_dtensor.local_part(sources[0]).float().mean()) if len(sources) == 1 else 0.0
            gain = total / mean if mean else math.nan
        return Summary(result.numel(), total, numerics.norm([result]) ** 2, gain)


def sketch(gradients: Sequence[Tensor]) -> list[float]:
    """Linear in the gradients, so that the ranks' can be averaged."""
    with private_dispatcher.unobserved():
        return [projection for projection, _ in digests.sketches([one.to_dense() for one in gradients])]
