"""Observes calls of torch's loss functions, and of its batch norm."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from dpaudit.core import taps
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private import tensors as private_tensors


class LossCall(NamedTuple):
    """A finished call of one of torch's loss functions."""

    function: str  # its name in torch.nn.functional
    reduction: str  # "none", "mean" or "sum"
    args: tuple[Any, ...]  # the input first, then the target
    result: torch.Tensor

    def term_sizes(self) -> torch.Tensor | None:
        """Return what each term adds to the divisor of a mean; None where every element of the input adds one."""
        if self.function not in ("cross_entropy", "nll_loss"):
            return None
        scores, target, class_weights, _, ignored = map(private_dtensor.local_part, self.args[:5])
        if target.is_floating_point():
            return torch.ones_like(scores.select(min(1, scores.ndim - 1), 0), dtype=torch.float32)
        kept = target != ignored
        return kept.float() if class_weights is None else class_weights[target.long() * kept].float() * kept


def observing_losses(listener: Callable[[LossCall], object]) -> patched:
    """Tell ``listener`` of each loss, once it is computed. Compiled code and recomputation in backward are left out."""

    def computed(function: str, reduction_index: int, args: tuple[Any, ...], result: torch.Tensor) -> None:
        if len(args) > reduction_index:
            listener(LossCall(function, private_operators.REDUCTIONS[args[reduction_index]], args, result))

    return patched(
        Patch(owner, name, _after(partial(computed, function, reduction_index)))
        for owner, name, function, reduction_index in private_operators.LOSS_KERNELS
    )


def observing_batch_norm(listener: Callable[[torch.Size], object]) -> patched:
    """Tell ``listener`` the shape of each batch whose statistics are taken."""
    return patched(
        [Patch(torch, "batch_norm", _after(lambda args, result: args[5:6] == (True,) and listener(result.shape)))]
    )


def _after(observer: Callable[[tuple[Any, ...], torch.Tensor], object]) -> Callable[[Any], Any]:
    """Return a replacement for a kernel that tells ``observer`` the arguments and result of the script's own calls."""

    def computed(result: Any, /, *args: Any, **kwargs: Any) -> None:
        is_repetition = torch.compiler.is_compiling() or taps.is_paused() or private_autograd.in_backward()
        if not is_repetition and private_tensors.has_readable_values(result):
            observer(args, result)

    return notifying(after=computed)
