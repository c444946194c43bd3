"""Private torch names for FSDP, DTensor and pipelining. None of those is imported, which would take seconds."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable_state import _get_module_state

from dpaudit.core import frames

FSDP1_CHILD = "_fsdp_wrapped_module"


def is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "device_mesh")


def is_flat(parameter: torch.Tensor) -> bool:
    """Whether it is a shard of FSDP1's, or a view of one."""
    return any(getattr(parameter, mark, False) for mark in ("_fsdp_flattened", "_is_flat_param"))


def is_sharded(parameter: torch.Tensor) -> bool:
    return is_dtensor(parameter) or is_flat(parameter)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike ``to_local``, it adds nothing to the graph."""
    return getattr(tensor, "_local_tensor", tensor)


def offsets(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard begins in the whole tensor."""
    tools = sys.modules.get("torch.distributed.tensor._utils") or sys.modules["torch.distributed._tensor._utils"]
    return tuple(tools.compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1])


def whole_shapes(parameter: Any) -> list[tuple[int, ...]]:
    """The shapes of the parameters that it was made from."""
    return list(map(tuple, getattr(parameter, "_shapes", [parameter.shape])))


def mesh_ranks(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def fsdp_ranks(model: nn.Module) -> tuple[int, ...]:
    """The ranks over which FSDP averages the model's gradients; none if it is not under FSDP."""
    groups: list[tuple[int, ...]] = []
    for state in map(_state, model.modules()):
        if (mesh := state.get("_device_mesh")) is not None and "process_group" in state:
            groups.append(mesh_ranks(mesh))
        elif "process_group" in state:  # hybrid sharding without a mesh spans the job
            group = dist.group.WORLD if state.get("_inter_node_pg") else state["process_group"]
            groups.append(tuple(dist.get_process_group_ranks(group)))
        for shards in filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]):
            groups.append(mesh_ranks(shards.mesh_info.mesh))
    return max(groups, key=len, default=())


def _state(layer: nn.Module) -> dict[str, Any]:
    return getattr(_get_module_state(layer), "__dict__", {})


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of FSDP1 and torch.compile."""
    inner = next((model._modules[name] for name in (FSDP1_CHILD, "_orig_mod") if name in model._modules), None)
    return model if inner is None else unwrapped(inner)


def class_name(model: nn.Module) -> str:
    """``fully_shard`` gives a module a class of its own making."""
    kind = type(unwrapped(model))
    return (kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind).__name__


def own_name(name: str) -> str:
    return name.replace(f"{FSDP1_CHILD}.", "").replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


def in_pipeline() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining") for frame in frames.outwards()
    )


def from_local(dtensor: Any) -> tuple[Any, str]:
    """Where a tensor is declared part of a DTensor: ``forward(ctx, tensor, mesh, placements, run_check, ...)``."""
    return type(dtensor).from_local.__globals__["_FromTorchTensor"], "forward"
