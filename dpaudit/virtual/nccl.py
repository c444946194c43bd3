"""Lets a script written for NCCL run on gloo, while its GPUs are virtual."""

import inspect
import math
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import distributed as private
from dpaudit.virtual.machine import Machine


def nccl_on_gloo(machine: Machine) -> patched:
    """NCCL refuses two ranks on one GPU, so gloo stands in even where a real GPU backs the virtual ones."""
    patches = [
        Patch(*private.MAKE_GROUP, _on_gloo),
        Patch(*private.DEFAULT_TIMEOUT, lambda original: lambda _: original("gloo")),
        Patch(dist, "is_nccl_available", lambda original: lambda: True),
        Patch(dist.ProcessGroup, "barrier", _on_host),
        Patch(dist.ProcessGroup, "allreduce", _averaging),
    ]
    if machine.on_cpu:
        patches.append(Patch(*private.SYNC_BATCH_NORM, lambda original: _SyncBatchNorm, is_class=True))
    return patched(patches)


def _on_gloo(make_group: Any) -> Any:
    signature = inspect.signature(make_group)

    @wraps(make_group)
    def make(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.arguments["backend"] = dist.Backend("gloo")
        for name in ("device_id", "backend_options", "pg_options"):
            call.arguments.pop(name, None)
        return make_group(*call.args, **call.kwargs)

    return make


def _on_host(barrier: Any) -> Any:
    def wait(group: Any, opts: Any = None, **kwargs: Any) -> Any:
        if opts is None:
            return barrier(group, **kwargs)
        opts.device, opts.device_ids = torch.device("cpu"), []
        return barrier(group, opts)

    return wait


def _averaging(allreduce: Any) -> Any:
    """ReduceOp.AVG is NCCL's alone."""

    def reduce(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if args and getattr(args[0], "reduceOp", None) == dist.ReduceOp.AVG:
            args[0].reduceOp = dist.ReduceOp.SUM
            for tensor in tensors:
                tensor.detach().div_(group.size())
        return allreduce(group, tensors, *args, **kwargs)

    return reduce


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        dist.all_reduce(total := values.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient.contiguous(), ctx.group), None


class _SyncBatchNorm:
    """What nn.SyncBatchNorm computes, for which torch has only GPU kernels."""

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
        rows = values.movedim(1, -1).double()
        axes = tuple(range(rows.ndim - 1))
        own = rows.new_full(rows.shape[-1:], math.prod(rows.shape[:-1]))
        count, total, squares = _Sum.apply(torch.stack([own, rows.sum(axes), rows.square().sum(axes)]), group)
        mean = total / count
        variance = squares / count - mean.square()
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).detach().to(running_var.dtype), momentum)
        rows = (rows - mean) * (variance + eps).rsqrt()
        rows = rows if weight is None else rows * weight
        rows = rows if bias is None else rows + bias
        return rows.to(values.dtype).movedim(-1, 1).contiguous()
