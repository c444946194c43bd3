"""Private names of FSDP: what it knows of its parameters, in one form for FSDP1, FSDP2 and ZeRO-3.

A *unit* is a module that FSDP wraps, and whose call gathers its parameters. FSDP1 joins a unit's parameters in one flat
parameter, and shards that. FSDP2 shards each parameter on its own, as a DTensor. DeepSpeed's ZeRO-3 flattens and shards
each parameter on its own, and every layer is a unit.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dpaudit.core import frames
from dpaudit.core.torch_private import deepspeed as private_deepspeed
from dpaudit.core.torch_private.dispatcher import unobserved
from dpaudit.core.torch_private.dtensor import mesh_ranks
from dpaudit.core.torch_private.lookup import Feature, find
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.tensors import is_freed

# Where both FSDPs keep each unit's state. Only a script that has imported FSDP gets to them.
_get_module_state = find("torch.distributed._composable_state._get_module_state")
_module_state_mapping = find("torch.distributed._composable_state._module_state_mapping")
_SHARDS = Feature("FSDP's shards")

# The methods that stop the reduction of gradients.
SYNC_SWITCHES = [
    ("torch.distributed.fsdp", "FullyShardedDataParallel.no_sync"),
    ("torch.distributed.fsdp", "FSDPModule.set_requires_gradient_sync"),
    ("torch.distributed.fsdp", "FSDPModule.set_requires_all_reduce"),
]


@dataclass(frozen=True, eq=False)
class ShardedParameter:
    """A parameter that FSDP manages. Between a forward and its backward, the layer has a gathered copy in its place."""

    unit: nn.Module  # whose call gathers it
    places: list[tuple[nn.Module, str]]  # the layers that have it, each with its name there
    shard: torch.Tensor
    trained_as: torch.Tensor  # what an optimizer is given: the shard, or the flat parameter that it is a part of
    shape: tuple[int, ...]
    is_gathered: bool
    is_in_use: bool  # its unit is running
    is_unreduced: bool  # it has a gradient that has not reached the shard
    # These three are for flattened shards only.
    start: int = 0  # of the shard, in the flattened parameter
    rank_and_size: tuple[int, int] | None = None  # this rank's index in the sharding group, and that group's size
    slot: tuple[int, int] | None = None  # its offset in the flat parameter, and that parameter's length


def _may_have_units() -> bool:
    """Return whether the script has imported FSDP, and its state can be read."""
    return "torch.distributed.fsdp" in sys.modules and _SHARDS.has(_get_module_state, _module_state_mapping)


def sharded_parameters(modules: Iterable[nn.Module]) -> list[ShardedParameter]:
    """Return the parameters of the units among ``modules``. Units inside a unit must be listed too."""
    if not (_may_have_units() or private_deepspeed.is_imported()):
        return []
    modules = list(modules)
    units = {id(state): (module, state) for module in modules if (state := _state(module))}
    with unobserved():
        by_fsdp = [held for unit in units.values() for held in (*_fsdp1_parameters(*unit), *_fsdp2_parameters(*unit))]
        return [*by_fsdp, *_zero3_parameters(modules)]


def _state(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of FSDP's state for a unit, and none for any other module."""
    return getattr(_get_module_state(module), "__dict__", {}) if _may_have_units() else {}


def _groups(state: dict[str, Any]) -> list[Any]:
    """Return the parameter groups of an FSDP2 unit. Older releases have at most one."""
    return list(filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]))


def _fsdp2_parameters(unit: nn.Module, state: dict[str, Any]) -> Iterator[ShardedParameter]:
    for group in _groups(state):
        is_in_use = group._training_state.name != "IDLE"
        # Hybrid sharding has reduced this gradient over the shards, and not yet over the replicas.
        half_reduced = group._partial_reduce_output
        for parameter in group.fsdp_params:
            info, shard = parameter._module_info, parameter.sharded_param
            places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
            gathered = getattr(parameter, "_unsharded_param", None)
            gradients = parameter.unsharded_accumulated_grad, getattr(gathered, "grad", None), half_reduced
            is_unreduced = any(gradient is not None for gradient in gradients)
            yield ShardedParameter(
                unit, places, shard, shard, tuple(shard.shape), group.is_unsharded, is_in_use, is_unreduced
            )


def _fsdp1_parameters(unit: nn.Module, state: dict[str, Any]) -> Iterator[ShardedParameter]:
    if (handle := state.get("_handle")) is None:
        return
    flat = handle.flat_param
    local = getattr(flat, "_local_shard", flat).detach()
    is_unreduced = flat.grad is not None and flat.grad.shape != local.shape
    rank_and_size = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
    is_in_use = handle._training_state.name != "IDLE"
    is_gathered = is_in_use or (rank_and_size[1] > 1 and flat.shape != local.shape)
    layout = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    for index, (info, shape, part) in enumerate(layout):
        places = [(info.module, info.param_name)]
        places += [
            (tied.module, tied.param_name)
            for tied in flat._shared_param_infos
            if (tied.prim_module, tied.prim_param_name) == places[0]
        ]
        if flat._params is not None:  # use_orig_params
            shard = trained_as = flat._params[index]
        else:
            offset = part.offset_in_shard or 0
            span = slice(offset, offset + (part.numel_in_shard or 0))
            shard, trained_as = _piece(local, None if is_unreduced else flat.grad, span, shape), flat
        yield ShardedParameter(
            unit,
            places,
            shard,
            trained_as,
            tuple(shape),
            is_gathered,
            is_in_use,
            is_unreduced,
            start=part.intra_param_start_idx or 0,
            rank_and_size=rank_and_size,
            slot=(sum(flat._numels[:index]), sum(flat._numels)),
        )


def _zero3_parameters(layers: Iterable[nn.Module]) -> Iterator[ShardedParameter]:
    found: dict[int, tuple[Any, Any, list[tuple[nn.Module, str]]]] = {}
    for layer in layers if private_deepspeed.is_imported() else ():
        for name, parameter in vars(layer).get("_parameters", {}).items():
            if partition := private_deepspeed.partition(parameter):
                found.setdefault(id(parameter), (parameter, partition, []))[2].append((layer, name))
    for parameter, (padded, shape, group), places in found.values():
        start = group.rank() * len(padded)
        span = slice(0, min(max(math.prod(shape) - start, 0), len(padded)))
        shard: Any = nn.Parameter(_piece(padded, None, span, shape), parameter.requires_grad)
        shard._fsdp_flattened = True
        is_gathered = parameter.shape == shape
        yield ShardedParameter(
            places[0][0],
            places,
            shard,
            parameter,
            tuple(shape),
            is_gathered,
            is_in_use=is_gathered,
            is_unreduced=False,
            start=start,
            rank_and_size=(group.rank(), group.size()),
        )


def _piece(values: torch.Tensor, gradient: torch.Tensor | None, span: slice, whole: torch.Size) -> torch.Tensor:
    """Return a view of a flat parameter, with its gradient, like those that ``use_orig_params`` makes."""
    shape = whole if span.stop - span.start == math.prod(whole) else (-1,)
    piece: Any = values[span].view(shape).detach()
    piece.grad = None if gradient is None else gradient[span].view(shape).to(piece)
    piece._fsdp_flattened = True
    return piece


def own_parameters(layer: nn.Module, shards: dict[int, dict[str, torch.Tensor]]) -> dict[str, Any]:
    """Return a layer's direct parameters by the script's names, with shards in place of gathered or flat parameters.

    ``shards`` comes from ``by_layer``.
    """
    parameters = vars(layer).get("_parameters", {}) | shards.get(id(layer), {})
    return {
        name: value for name, value in parameters.items() if value is not None and not hasattr(value, "_param_infos")
    }


def own_tensors(module: nn.Module, shards: dict[int, dict[str, Tensor]] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's direct parameters and buffers that have values, with their names. See ``own_parameters``."""
    parameters = vars(module).get("_parameters", {}) if shards is None else own_parameters(module, shards)
    for table in (parameters, vars(module).get("_buffers", {})):
        for name, tensor in table.items():
            if tensor is not None and not is_lazy(tensor):
                with no_function_modes():
                    has_values = not (tensor.is_meta or tensor.is_quantized or is_freed(tensor))
                if has_values:
                    yield name, tensor


def by_layer(held: Iterable[ShardedParameter]) -> dict[int, dict[str, torch.Tensor]]:
    """Return the shards by the id of each layer that has them, and by their names there."""
    shards: dict[int, dict[str, torch.Tensor]] = {}
    for parameter in held:
        for layer, name in parameter.places:
            shards.setdefault(id(layer), {})[name] = parameter.shard
    return shards


def is_unit(module: nn.Module) -> bool:
    """Return whether FSDP1 or FSDP2 wraps this very module."""
    return not {"_handle", "_fsdp_param_group", "_fsdp_param_groups"}.isdisjoint(_state(module))


def units(known: Iterable[nn.Module]) -> list[nn.Module]:
    """Return all the units of FSDP2, and those of FSDP1 that are among the ``known`` modules."""
    if not _may_have_units():
        return []
    return list(filter(is_unit, [*_module_state_mapping, *known]))


def as_gathered(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each of FSDP2's shards replaced by the parameter that its unit computes with."""
    parameters = (parameter for unit in units(()) for group in _groups(_state(unit)) for parameter in group.fsdp_params)
    gathered = {id(each.sharded_param): getattr(each, "_unsharded_param", each.sharded_param) for each in parameters}
    return {name: gathered.get(id(tensor), tensor) for name, tensor in tensors.items()}


def is_of_fsdp2(module_name: str) -> bool:
    """Return whether this is a module of FSDP2's, whose hooks and autograd functions allow a repeated backward."""
    return module_name.startswith("torch.distributed.fsdp._fully_shard")


@contextmanager
def kept_gathered() -> Iterator[None]:
    """Gather those of FSDP2's units again that a backward inside the block has freed."""
    gathered: list[Any] = [unit for unit in units(()) if any(group.is_unsharded for group in _groups(_state(unit)))]
    try:
        yield
    finally:
        for unit in gathered:
            unit.unshard()


def communicating_unit() -> str:
    """Return the name of the FSDP2 unit whose weights or gradients the running collective carries, or else ""."""
    near = (frame for frame in islice(frames.outwards(), 40) if frame.f_code.co_name in ("unshard", "post_backward"))
    return next(filter(None, (getattr(frame.f_locals.get("self"), "_module_fqn", None) for frame in near)), "")


def data_parallel_ranks(model: nn.Module) -> tuple[int, ...]:
    """Return the ranks over which FSDP averages the model's gradients, or none if it is not under FSDP."""
    partitions = map(private_deepspeed.partition, model.parameters() if private_deepspeed.is_imported() else ())
    zero3_groups = {partition[2] for partition in partitions if partition}
    groups = [tuple(dist.get_process_group_ranks(group)) for group in zero3_groups]
    for state in map(_state, model.modules()):
        if (mesh := state.get("_device_mesh")) is not None and "process_group" in state:
            groups.append(mesh_ranks(mesh))
        elif "process_group" in state:  # hybrid sharding without a mesh spans the job
            group = dist.group.WORLD if state.get("_inter_node_pg") else state["process_group"]
            groups.append(tuple(dist.get_process_group_ranks(group)))
        groups += [mesh_ranks(shards.mesh_info.mesh) for shards in _groups(state)]
    return max(groups, key=len, default=())
