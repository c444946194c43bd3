"""Computes nn.SyncBatchNorm on the CPU, where torch has only GPU kernels for it."""

import math
from typing import Any

import torch
import torch.distributed as dist


class _Sum(torch.autograd.Function):
    """A differentiable ``all_reduce``."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        dist.all_reduce(total := values.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient.contiguous(), ctx.group), None


class SyncBatchNorm:
    """A stand-in for torch's autograd function of that name."""

    @staticmethod
    def apply(
        values: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        eps: float,
        momentum: float,
        group: Any,
        world_size: int,
    ) -> torch.Tensor:
        """Return the values normalized by the statistics of all ranks, and update the running statistics."""
        rows = values.movedim(1, -1).double()
        axes = tuple(range(rows.ndim - 1))
        local_count = rows.new_full(rows.shape[-1:], math.prod(rows.shape[:-1]))
        count, total, squares = _Sum.apply(torch.stack([local_count, rows.sum(axes), rows.square().sum(axes)]), group)
        mean = total / count
        variance = squares / count - mean.square()
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).detach().to(running_var.dtype), momentum)
        rows = (rows - mean) * (variance + eps).rsqrt()
        rows = rows if weight is None else rows * weight
        rows = rows if bias is None else rows + bias
        return rows.to(values.dtype).movedim(-1, 1).contiguous()
