"""Computes nn.SyncBatchNorm on the CPU, where torch has only GPU kernels for it."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _sum_by_channel(rows: Tensor) -> Tensor:
    return rows.sum(tuple(range(rows.ndim - 1)))


class SyncBatchNorm(torch.autograd.Function):
    """A stand-in for torch's autograd function of that name. Like that, it is one operation to whoever observes it."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        eps: float,
        momentum: float,
        group: Any,
        world_size: int,
    ) -> Tensor:
        """Return the values normalized by the statistics of all ranks, and update the running statistics."""
        rows = values.movedim(1, -1).double()
        local_count = rows.new_full(rows.shape[-1:], math.prod(rows.shape[:-1]))
        sums = torch.stack([local_count, _sum_by_channel(rows), _sum_by_channel(rows.square())])
        dist.all_reduce(sums, group=group)
        count, total, squares = sums
        mean = total / count
        variance = squares / count - mean.square()
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        inverse_std = (variance + eps).rsqrt()
        ctx.save_for_backward(values, weight, mean, inverse_std, count)
        ctx.group = group
        rows = (rows - mean) * inverse_std
        rows = rows if weight is None else rows * weight
        rows = rows if bias is None else rows + bias
        return values.new_empty(values.shape).copy_(rows.movedim(-1, 1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the values, the weight and the bias. The latter two are this rank's share."""
        values, weight, mean, inverse_std, count = ctx.saved_tensors
        normalized = (values.movedim(1, -1).double() - mean) * inverse_std
        grad_rows = grad_output.movedim(1, -1).double()
        grad_weight, grad_bias = _sum_by_channel(normalized * grad_rows), _sum_by_channel(grad_rows)
        grad_values = None
        if ctx.needs_input_grad[0]:
            dist.all_reduce(sums := torch.stack([grad_weight, grad_bias]), group=ctx.group)
            centred = grad_rows - (normalized * sums[0] + sums[1]) / count
            grad_values = (centred * (inverse_std if weight is None else inverse_std * weight)).movedim(-1, 1)
        gradients = zip((grad_values, grad_weight, grad_bias), ctx.needs_input_grad, strict=False)
        return *(gradient if is_needed else None for gradient, is_needed in gradients), *[None] * 6
