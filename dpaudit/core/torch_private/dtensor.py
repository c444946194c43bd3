"""Private names of DTensor, device meshes, tensor parallelism and pipelining.

None of those is imported here, since that takes seconds.
"""

import sys
from typing import Any

import torch
from torch import nn

from dpaudit.core import frames

# Where DTensor's random numbers come from, under the names of two releases.
RANDOM_MODULES = ("torch.distributed.tensor._random", "torch.distributed._tensor.random")
START_TRACKER, DRAW_SHARDS = "OffsetBasedRNGTracker.__init__", "OffsetBasedRNGTracker._distribute_region"
# What makes the stand-ins on which DTensor works out an operator's shapes.
FAKE_OPERAND = ("torch.distributed.tensor._op_schema", "_rebuild_tensor_from_dtensor_meta")
# What makes DTensors of the targets under loss_parallel, from inside an operator.
WRAP_TARGET = ("torch.distributed.tensor.parallel.loss", "_cast_to_dtensor")


def is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "device_mesh")


def is_flat(parameter: torch.Tensor) -> bool:
    """Whether it is a shard of FSDP1's, or a view of one."""
    return any(getattr(parameter, mark, False) for mark in ("_fsdp_flattened", "_is_flat_param"))


def is_sharded(parameter: torch.Tensor) -> bool:
    return is_dtensor(parameter) or is_flat(parameter)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike ``to_local``, it adds nothing to the graph. The result of a functional collective is waited for.

    Those wrappers have no values of their own, so arithmetic on them under ``ops.unobserved`` crashes the process.
    """
    local: Any = getattr(tensor, "_local_tensor", tensor)
    return local.trigger_wait() if hasattr(type(local), "trigger_wait") else local


def offsets(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard begins in the whole tensor."""
    tools = sys.modules.get("torch.distributed.tensor._utils") or sys.modules["torch.distributed._tensor._utils"]
    return tuple(tools.compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1])


def mesh_ranks(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def in_pipeline() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining") for frame in frames.outwards()
    )


def from_local(dtensor: Any) -> tuple[Any, str]:
    """Where a tensor is declared part of a DTensor: ``forward(ctx, tensor, mesh, placements, run_check, ...)``."""
    return type(dtensor).from_local.__globals__["_FromTorchTensor"], "forward"


def to_local(dtensor: Any) -> tuple[Any, str]:
    """Where a DTensor's part is taken out of it: ``forward(ctx, dtensor, grad_placements)``."""
    return type(dtensor).to_local.__globals__["_ToTorchTensor"], "forward"


def converts_inputs(layer: nn.Module) -> bool:
    """Whether it is tensor-parallel, with hooks that make DTensors of its inputs."""
    return bool(layer._forward_pre_hooks) and any(map(is_dtensor, layer.parameters(recurse=False)))
