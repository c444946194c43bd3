"""Emulates the parts of nn.DataParallel that need real GPUs: scatter, broadcast, gather and ``parallel_apply``.

Everything else, above all the handling of containers, stays torch's own.
"""

import importlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from dpaudit.core.torch_private import data_parallel as private_data_parallel
from dpaudit.core.torch_private.data_parallel import data_parallel_module, scatter_gather_module
from dpaudit.core.torch_private.modes import no_autocast, no_function_modes
from dpaudit.virtual.machine import EmulatedCall, Machine

__tracebackhide__ = True

# torch's own words, which scripts filter by.
_SCALARS_GATHERED = (
    "Was asked to gather along dimension 0, but all input tensors were scalars; "
    "will instead unsqueeze and return a vector."
)


def _scatter(machine: Machine, original: Any, devices: Sequence[Any], sizes: Any, dim: int, tensor: Tensor) -> Any:
    """Emulate ``Scatter.apply``: return a tensor's chunks, each on its device."""
    with no_function_modes():
        chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return tuple(machine.move(chunk, machine.index_of(device)) for chunk, device in zip(chunks, devices, strict=False))


def _gather(machine: Machine, original: Any, device: Any, dim: int, *pieces: Tensor) -> Tensor:
    """Emulate ``Gather.apply``: return the replicas' outputs, concatenated on one device."""
    if not all(isinstance(piece, Tensor) for piece in pieces):
        raise AttributeError("gather expected a tensor from every replica")
    if any(machine.tag_of(piece).index is None for piece in pieces):
        raise AssertionError("Gather function not implemented for CPU tensors")
    if dim == 0 and all(piece.dim() == 0 for piece in pieces):
        warnings.warn(_SCALARS_GATHERED, stacklevel=3)
        pieces = tuple(piece.view(1) for piece in pieces)
    for piece in pieces:
        piece.size(dim)  # raises IndexError where the axis is missing
    if len({piece.dim() for piece in pieces}) > 1:  # torch.cat would let an empty vector through
        raise RuntimeError("Expected all input tensors to have the same number of dimensions")
    index = machine.index_of(device)
    with no_autocast():
        return torch.cat([machine.move(piece, index).to(pieces[0].dtype) for piece in pieces], dim)


class Broadcast(torch.autograd.Function):
    """torch's Broadcast for one replica. Its backward gives zeros, not None, to parameters that were not used."""

    @staticmethod
    def forward(ctx: Any, machine: Machine, index: int, at_home: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.is_broadcast = True
        copies = [(machine.replica_copy(tensor, index), tensor.requires_grad) for tensor in tensors]
        ctx.mark_non_differentiable(*(copy for copy, needs_grad in copies if not needs_grad))
        # On the weights' own GPU torch hands out views, which autograd refuses to use after an in-place write.
        return tuple(
            copy.view_as(copy) if at_home and needs_grad and copy.layout is torch.strided else copy
            for copy, needs_grad in copies
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, None, *grads)


def _broadcast(
    machine: Machine, original: Any, tensors: Sequence[Tensor], devices: Sequence[int], detach: bool = False
) -> list[list[Tensor]]:
    """Return, for each device, its replica's copies of the parameters or buffers."""
    if not tensors:
        return []
    with no_function_modes():
        home = machine.tag_of(tensors[0]).index
        if detach or not torch.is_grad_enabled():
            # The source device is handed the tensors themselves, so its replica has real parameters.
            return [
                [tensor if detach and index == home else machine.replica_copy(tensor, index) for tensor in tensors]
                for index in devices
            ]
        sources = [machine.replica_source(tensor) for tensor in tensors]
        return [list(Broadcast.apply(machine, index, index == home, *sources)) for index in devices]


def _parallel_apply(
    machine: Machine, original: Any, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None
) -> list[Any]:
    return machine.apply_replicas(original, modules, inputs, kwargs_tup, devices)


def _comm_broadcast(machine: Machine, original: Any, tensor: Tensor, devices: Any) -> tuple[Tensor, ...]:
    return tuple(machine.move(tensor.detach(), machine.index_of(device)) for device in devices)


def _comm_scatter(
    machine: Machine,
    original: Any,
    tensor: Tensor,
    devices: Any,
    chunk_sizes: Any = None,
    dim: int = 0,
    streams: Any = None,
) -> Any:
    return _scatter(machine, None, devices, chunk_sizes, dim, tensor)


def _comm_gather(
    machine: Machine, original: Any, tensors: Sequence[Tensor], dim: int = 0, destination: Any = None
) -> Tensor:
    return _gather(machine, None, destination, dim, *tensors)


def _comm_broadcast_coalesced(
    machine: Machine, original: Any, tensors: Sequence[Tensor], devices: Any, buffer_size: int = 0
) -> Any:
    return [[machine.move(tensor.detach(), machine.index_of(device)) for tensor in tensors] for device in devices]


def _comm_reduce_add(machine: Machine, original: Any, inputs: Sequence[Tensor], destination: Any = None) -> Tensor:
    return torch.stack([machine.move(tensor, machine.index_of(destination)) for tensor in inputs]).sum(0)


def _comm_reduce_add_coalesced(
    machine: Machine, original: Any, inputs: Any, destination: Any = None, buffer_size: int = 0
) -> Any:
    return tuple(_comm_reduce_add(machine, None, tensors, destination) for tensors in zip(*inputs, strict=True))


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the emulations of nn.DataParallel's parts and of ``torch.cuda.comm``."""
    yield scatter_gather_module.Scatter, "apply", _scatter
    yield scatter_gather_module.Gather, "apply", _gather
    yield *private_data_parallel.BROADCAST, _broadcast
    for owner in (data_parallel_module, torch.nn.parallel, importlib.import_module("torch.nn.parallel.parallel_apply")):
        yield owner, "parallel_apply", _parallel_apply
    # For hand-written variants of DataParallel.
    for owner in (comm, importlib.import_module("torch.cuda.comm")):
        yield owner, "broadcast", _comm_broadcast
        yield owner, "broadcast_coalesced", _comm_broadcast_coalesced
        yield owner, "scatter", _comm_scatter
        yield owner, "gather", _comm_gather
        yield owner, "reduce_add", _comm_reduce_add
        yield owner, "reduce_add_coalesced", _comm_reduce_add_coalesced
