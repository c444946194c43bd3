"""DataParallel's broadcast and gather, with the copies that real GPUs make and no others."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import data_parallel as private_data_parallel
from dpaudit.fit.evidence import Role
from dpaudit.fit.inside.gpus import ForecastGpus, gradient_on
from dpaudit.virtual.machine import EmulatedCall
from dpaudit.virtual.tags import DeviceTag, set_tag

__tracebackhide__ = True


class _Broadcast(torch.autograd.Function):
    """One node for all replicas, as torch's: each GPU keeps its gradients until the last replica has finished."""

    @staticmethod
    def forward(ctx: Any, gpus: ForecastGpus, devices: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.home = devices[0]
        copies = [gpus.replica_copy(tensor, device) for device in devices for tensor in tensors]
        needs_grad = ctx.needs_input_grad[2:] * len(devices)
        ctx.mark_non_differentiable(*(copy for copy, needed in zip(copies, needs_grad, strict=True) if not needed))
        ctx.set_materialize_grads(False)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.needs_input_grad) - 2
        by_parameter = (grads[position::count] for position in range(count))
        any_grads = (next((grad for grad in parts if grad is not None), None) for parts in by_parameter)
        return None, None, *(gradient_on(grad, ctx.home) for grad in any_grads)


class _Gather(torch.autograd.Function):
    """A concatenation that reads its pieces where they are, and whose backward sends each GPU its part."""

    @staticmethod
    def forward(ctx: Any, gpus: ForecastGpus, home: int, dim: int, *pieces: Tensor) -> Tensor:
        ctx.home, ctx.dim = home, dim
        ctx.sources = [(gpus.tag_of(piece).index, piece.shape[dim]) for piece in pieces]
        with gpus.placing_on(home):
            whole = torch.cat(pieces, dim)
        set_tag(tag_carrier(whole), DeviceTag(home))
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        devices, lengths = zip(*ctx.sources, strict=True)
        parts = zip(grad.split(lengths, ctx.dim), devices, strict=True)
        return None, None, None, *(part if gpu == ctx.home else gradient_on(part, gpu) for part, gpu in parts)


def _broadcast(
    gpus: ForecastGpus, original: Any, tensors: Sequence[Tensor], devices: Sequence[int], detach: bool = False
) -> list[Any]:
    """Return each replica's copies of the parameters or buffers."""
    ledger = gpus.recording.ledger
    ledger.trace.uses_data_parallel = ledger.trace.uses_nccl = True  # torch broadcasts and reduces with NCCL
    with ledger.making(Role.WEIGHTS):
        if not tensors or detach or not torch.is_grad_enabled():
            return original(tensors, devices, detach)
        copies = _Broadcast.apply(gpus, devices, *tensors)
    return [list(copies[start : start + len(tensors)]) for start in range(0, len(copies), len(tensors))]


def _gather(gpus: ForecastGpus, original: Any, device: Any, dim: int, *pieces: Any) -> Tensor:
    """Return the replicas' outputs as one tensor. Scalars, and whatever gather refuses, are left to the original."""
    with gpus.recording.ledger.making(Role.GATHERED):
        on_gpus = all(isinstance(piece, Tensor) and gpus.tag_of(piece).index is not None for piece in pieces)
        if not on_gpus or len({(piece.dim(), piece.dtype) for piece in pieces}) > 1 or not pieces[0].dim():
            return original(device, dim, *pieces)
        return _Gather.apply(gpus, gpus.index_of(device), dim, *pieces)


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the two emulations, which go over those of the virtual GPUs."""
    yield *private_data_parallel.BROADCAST, _broadcast
    yield private_data_parallel.scatter_gather_module.Gather, "apply", _gather
