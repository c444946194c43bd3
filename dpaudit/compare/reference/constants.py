"""Notes the constants by which the script scales, where the reference cannot know what they stand for.

``loss.sum() / 32`` is a mean over one rank's batch, and twice a mean over the global one. ``gradient /= 2`` is right on
two ranks, and wrong in a reference that the script takes for one of two. Nothing is changed: the rules are told.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpaudit.compare.events.lines import here
from dpaudit.compare.evidence import Constant, Constants, MetricResults
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import tolerances

MOST_NUMBERS = 256


class ConstantLog:
    """The first constant of each kind that the reference has met."""

    def __init__(self, state: ReplayState) -> None:
        self._state = state
        self._batch_size: Constant | None = None
        self._world_size: Constant | None = None
        self._in_metrics: Constant | None = None
        self._loss_divisor: Constant | None = None
        self._numbers: deque[float] = deque(maxlen=MOST_NUMBERS)  # the latest that were taken out of tensors
        self._counts: deque[tuple[int, float]] = deque(maxlen=MOST_NUMBERS)  # the same, each with its moment

    def on_division(
        self, result: Any, divisor: float, believed_ranks: int, in_model: bool, is_sum: Callable[[], bool]
    ) -> None:
        """Note a division, or a multiplication by the inverse. ``is_sum`` asks if the ranks' results add up to it."""
        state, sizes = self._state, self._state.batch.layout.sizes
        is_scalar = isinstance(result, Tensor) and result.numel() == 1
        is_loss = is_scalar and result.requires_grad
        may_count_samples = state.batch.is_enlarged and len(sizes) > 1 and sum(sizes) != divisor >= max(sizes[0], 2)
        is_computed = (state.moment, divisor) in self._counts
        if is_loss and may_count_samples and not is_computed and self._batch_size is None and is_sum():
            self._batch_size = Constant(divisor, here())
        if (in_model and not is_scalar) or not is_multiple(divisor, believed_ranks):
            return
        is_process_count = isinstance(divisor, int) and divisor == believed_ranks != state.expected_backwards
        if is_loss and is_process_count and self._loss_divisor is None and result.grad_fn is not None:
            result.grad_fn.register_prehook(partial(self._on_backward_through, Constant(divisor, here())))
        is_before_backward = torch.is_grad_enabled() and state.backwards < state.expected_backwards
        if is_loss or (is_before_backward if is_scalar else state.backwards > 0):
            self._world_size = self._world_size or Constant(divisor, here())
        else:
            self._in_metrics = self._in_metrics or Constant(divisor, here())

    def _on_backward_through(self, division: Constant, gradients: object) -> None:
        """Note that a divided loss is trained on. One that is divided only to be logged never gets here."""
        self._loss_divisor = self._loss_divisor or division

    def on_number(self, number: float) -> None:
        """Note a number that has left a tensor, and that Python may divide out of our sight."""
        self._numbers.append(number)
        self._counts.append((self._state.moment, number))

    def constants(self, metrics: MetricResults, believed_ranks: int) -> Constants:
        """Return what has been met so far."""
        gaps = [*metrics.gaps.values(), *(candidate.gap for candidate in metrics.candidates if candidate.gap)]
        for gap in (gap.first for gap in gaps if believed_ranks > 1):
            undivided = [gap.values.one_device * believed_ranks / percent for percent in (1, 100)]
            if self._in_metrics is None and any(
                math.isclose(number, value, rel_tol=tolerances.EXACT_FACTOR)
                for number in self._numbers
                for value in undivided
            ):
                self._in_metrics = Constant(believed_ranks, gap.computed_at or gap.reported_at)
        return Constants(self._batch_size, self._world_size, self._in_metrics, self._loss_divisor)


def is_multiple(divisor: float, world_size: int) -> bool:
    """Return whether the divisor or its inverse is a multiple of a world size of several ranks."""
    times = max(abs(divisor), 1 / abs(divisor)) / world_size
    return world_size > 1 and math.isfinite(times) and math.isclose(times, round(times))
