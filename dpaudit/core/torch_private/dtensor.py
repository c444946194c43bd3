"""Private names of DTensor, device meshes, tensor parallelism and pipelining.

None of those is imported here, since that takes seconds.
"""

from functools import cache
from typing import Any

import torch
from torch import nn

from dpaudit.core import frames
from dpaudit.core.torch_private.lookup import Feature, PatchPoint, find

# These are named from their public packages, so that it is noticed if a whole private module has gone.
_ON_VIRTUAL_GPUS = Feature("DTensor on virtual GPUs", since="2.5")
# Makes the fake tensors on which DTensor works out an operator's shapes.
FAKE_OPERAND = _ON_VIRTUAL_GPUS.on_import("torch.distributed.tensor", "_op_schema._rebuild_tensor_from_dtensor_meta")
# Makes DTensors of the targets under loss_parallel, from inside an operator.
WRAP_TARGET = _ON_VIRTUAL_GPUS.on_import("torch.distributed.tensor.parallel", "loss._cast_to_dtensor")
# Where DTensor's random numbers come from: in torch 2.5 and later, and in torch 2.4.
INIT_RNG_TRACKER, DISTRIBUTE_REGION = (
    [
        _ON_VIRTUAL_GPUS.on_import("torch.distributed.tensor", f"_random.OffsetBasedRNGTracker.{method}"),
        ("torch.distributed._tensor.random", f"OffsetBasedRNGTracker.{method}"),
    ]
    for method in ("__init__", "_distribute_region")
)

_CONVERSIONS = Feature("DTensor.from_local and to_local")


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Return whether it is a DTensor, without importing that class."""
    return hasattr(type(tensor), "device_mesh")


def is_flat(parameter: torch.Tensor) -> bool:
    """Return whether it is a flat parameter of FSDP1, or a view of one."""
    return any(getattr(parameter, mark, False) for mark in ("_fsdp_flattened", "_is_flat_param"))


def is_sharded(parameter: torch.Tensor) -> bool:
    """Return whether FSDP or tensor parallelism manages the parameter."""
    return is_dtensor(parameter) or is_flat(parameter)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or the result of a functional collective, or else the tensor itself.

    Unlike ``to_local``, it adds nothing to the graph. Those wrappers have no values of their own, so arithmetic on them
    under ``dispatcher.unobserved`` crashes the process.
    """
    local: Any = getattr(tensor, "_local_tensor", tensor)
    return local.trigger_wait() if hasattr(type(local), "trigger_wait") else local


def offsets(dtensor: Any) -> tuple[int, ...]:
    """Return where this rank's shard begins in the whole tensor."""
    package = _defining_module(dtensor).rpartition(".")[0]  # it differs between releases
    shape_and_offset = _shape_and_offset_function(package)
    return tuple(shape_and_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1])


def _defining_module(dtensor: Any) -> str:
    """Return the name of the module that defines DTensor. ``__module__`` gives the public package instead."""
    return type(dtensor).from_local.__globals__["__name__"]


@cache
def _shape_and_offset_function(package: str) -> Any:
    return find(f"{package}._utils.compute_local_shape_and_global_offset")


def mesh_ranks(mesh: Any) -> tuple[int, ...]:
    """Return the ranks of a DeviceMesh, in ascending order."""
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def in_pipeline() -> bool:
    """Return whether this code was called by a schedule or a stage of ``torch.distributed.pipelining``."""
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining") for frame in frames.outwards()
    )


def from_local(dtensor: Any) -> PatchPoint:
    """Return the patch point behind ``from_local``: ``forward(ctx, tensor, mesh, placements, run_check, ...)``."""
    return _CONVERSIONS.patch_point(f"{_defining_module(dtensor)}._FromTorchTensor.forward")


def to_local(dtensor: Any) -> PatchPoint:
    """Return the patch point behind ``to_local``: ``forward(ctx, dtensor, grad_placements)``."""
    return _CONVERSIONS.patch_point(f"{_defining_module(dtensor)}._ToTorchTensor.forward")


def converts_inputs(layer: nn.Module) -> bool:
    """Return whether it is tensor-parallel, with hooks that make DTensors of its inputs."""
    return bool(layer._forward_pre_hooks) and any(map(is_dtensor, layer.parameters(recurse=False)))
