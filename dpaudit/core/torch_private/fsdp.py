"""Private names of FSDP: what it knows of its parameters, in one form for FSDP1 and FSDP2."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _get_module_state, _module_state_mapping
from torch.nn.parameter import is_lazy

from dpaudit.core import frames
from dpaudit.core.torch_private.dispatcher import unobserved
from dpaudit.core.torch_private.dtensor import mesh_ranks
from dpaudit.core.torch_private.modes import no_function_modes


def own_tensors(module: nn.Module, shards: dict[int, dict[str, Tensor]] | None = None) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers that have values. FSDP's ``shards`` stand in for what it has put in their places."""
    parameters = vars(module).get("_parameters", {}) if shards is None else own_parameters(module, shards)
    for table in (parameters, vars(module).get("_buffers", {})):
        for name, tensor in table.items():
            if tensor is not None and not is_lazy(tensor):
                with no_function_modes():
                    has_values = not (tensor.is_meta or tensor.is_quantized)
                if has_values:
                    yield name, tensor


# The methods that stop the reduction of gradients.
SYNC_SWITCHES = [
    ("torch.distributed.fsdp", "FullyShardedDataParallel.no_sync"),
    ("torch.distributed.fsdp", "FSDPModule.set_requires_gradient_sync"),
    ("torch.distributed.fsdp", "FSDPModule.set_requires_all_reduce"),
]


@dataclass(frozen=True, eq=False)
class Held:
    """A parameter that FSDP manages. Between a forward and its backward, the layer has a gathered copy in its place."""

    unit: nn.Module  # whose call gathers it
    places: list[tuple[nn.Module, str]]  # the layers that have it, each with its name there
    shard: torch.Tensor
    trained_as: torch.Tensor  # what an optimizer is given: the shard, or the flat parameter that it is a part of
    shape: tuple[int, ...]
    is_gathered: bool
    is_in_use: bool  # its unit is running
    is_unreduced: bool  # it has a gradient that has not reached the shard
    # These two for FSDP1 only.
    start: int = 0  # of the shard, in the flattened parameter
    turn: tuple[int, int] | None = None  # this rank's place among those that divide it, and their number
    slot: tuple[int, int] | None = None  # its place in its flat parameter, and the length of that


def held_by(modules: Iterable[nn.Module]) -> list[Held]:
    """Of those modules that are units of FSDP. Those that a unit contains must be listed too."""
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    units = {id(state): (module, state) for module in modules if (state := _state(module))}
    with unobserved():
        return [held for unit in units.values() for held in (*_held_flat(*unit), *_held_singly(*unit))]


def _state(module: nn.Module) -> dict[str, Any]:
    return getattr(_get_module_state(module), "__dict__", {})


def _groups(state: dict[str, Any]) -> list[Any]:
    return list(filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]))


def _held_singly(unit: nn.Module, state: dict[str, Any]) -> Iterator[Held]:
    for group in _groups(state):
        is_in_use = group._training_state.name != "IDLE"
        halfway = group._partial_reduce_output  # hybrid sharding has reduced it over the shards, and not the copies
        for one in group.fsdp_params:
            info, shard = one._module_info, one.sharded_param
            places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
            gradients = one.unsharded_accumulated_grad, getattr(getattr(one, "_unsharded_param", None), "grad", None)
            is_unreduced = any(gradient is not None for gradient in (*gradients, halfway))
            yield Held(unit, places, shard, shard, tuple(shard.shape), group.is_unsharded, is_in_use, is_unreduced)


def _held_flat(unit: nn.Module, state: dict[str, Any]) -> Iterator[Held]:
    if (handle := state.get("_handle")) is None:
        return
    flat = handle.flat_param
    local = getattr(flat, "_local_shard", flat).detach()
    is_unreduced = flat.grad is not None and flat.grad.shape != local.shape
    turn = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
    is_in_use = handle._training_state.name != "IDLE"
    is_gathered = is_in_use or (turn[1] > 1 and flat.shape != local.shape)
    for at, (info, shape, part) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        tied = (one for one in flat._shared_param_infos if (one.prim_module, one.prim_param_name) == (info[1], info[0]))
        places = [(one.module, one.param_name) for one in (info, *tied)]
        if flat._params is not None:
            shard = trained_as = flat._params[at]
        else:
            span = slice(part.offset_in_shard or 0, (part.offset_in_shard or 0) + (part.numel_in_shard or 0))
            shard, trained_as = _piece(local, None if is_unreduced else flat.grad, span, shape), flat
        facts = is_gathered, is_in_use, is_unreduced, part.intra_param_start_idx or 0, turn
        yield Held(unit, places, shard, trained_as, tuple(shape), *facts, (sum(flat._numels[:at]), sum(flat._numels)))


def _piece(values: torch.Tensor, gradient: torch.Tensor | None, span: slice, whole: torch.Size) -> torch.Tensor:
    """A view of a flat parameter that is like one of ``use_orig_params``."""
    shape = whole if span.stop - span.start == math.prod(whole) else (-1,)
    piece: Any = values[span].view(shape).detach()
    piece.grad = None if gradient is None else gradient[span].view(shape).to(piece)
    piece._fsdp_flattened = True
    return piece


def own_parameters(layer: nn.Module, shards: dict[int, dict[str, torch.Tensor]]) -> dict[str, Any]:
    """By the names that the script gave them, and never gathered. ``shards`` comes from ``by_layer``."""
    own = vars(layer).get("_parameters", {}) | shards.get(id(layer), {})
    return {name: value for name, value in own.items() if value is not None and not hasattr(value, "_param_infos")}


def by_layer(held: Iterable[Held]) -> dict[int, dict[str, torch.Tensor]]:
    shards: dict[int, dict[str, torch.Tensor]] = {}
    for one in held:
        for layer, name in one.places:
            shards.setdefault(id(layer), {})[name] = one.shard
    return shards


def is_unit(module: nn.Module) -> bool:
    return not {"_handle", "_fsdp_param_group", "_fsdp_param_groups"}.isdisjoint(_state(module))


def units(known: Iterable[nn.Module]) -> list[nn.Module]:
    """All those of FSDP2, and those of FSDP1 that are among the ``known`` modules."""
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    return list(filter(is_unit, [*_module_state_mapping, *known]))


def communicating_unit() -> str:
    """The name of the FSDP2 unit for which the running collective gathers weights or reduces gradients, if any."""
    near = (frame for frame in islice(frames.outwards(), 40) if frame.f_code.co_name in ("unshard", "post_backward"))
    return next(filter(None, (getattr(frame.f_locals.get("self"), "_module_fqn", None) for frame in near)), "")


def data_parallel_ranks(model: nn.Module) -> tuple[int, ...]:
    """The ranks over which FSDP averages the model's gradients; none if it is not under FSDP."""
    groups: list[tuple[int, ...]] = []
    for state in map(_state, model.modules()):
        if (mesh := state.get("_device_mesh")) is not None and "process_group" in state:
            groups.append(mesh_ranks(mesh))
        elif "process_group" in state:  # hybrid sharding without a mesh spans the job
            group = dist.group.WORLD if state.get("_inter_node_pg") else state["process_group"]
            groups.append(tuple(dist.get_process_group_ranks(group)))
        groups += [mesh_ranks(shards.mesh_info.mesh) for shards in _groups(state)]
    return max(groups, key=len, default=())
