"""Describes how a sharded model's tensors lie on the ranks."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from dpaudit.core import trees
from dpaudit.core.batch import tensor_records
from dpaudit.core.paths import KeyPath
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.report.records import WHOLE, Mesh, TensorRecord

MAX_TENSORS = 32  # listed for one call
MAX_PARAMETERS = 128  # kinds of them
PROBE = 8  # the elements by which a copy of the weights is recognised


class Parameter(NamedTuple):
    """A parameter as this rank holds it, with FSDP's facts about it (``held``) if FSDP manages it."""

    name: str
    value: Any  # never what FSDP has gathered for a while
    held: private_fsdp.ShardedParameter | None

    @property
    def trained_as(self) -> torch.Tensor:
        """The tensor that an optimizer is given for it, which under FSDP1 may be a flat parameter."""
        return self.held.trained_as if self.held else self.value

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole parameter, not of this rank's shard."""
        return self.held.shape if self.held else tuple(self.value.shape)


def parameters_of(model: nn.Module) -> list[Parameter]:
    """Return a model's parameters, each once, with shards in place of what FSDP has gathered."""
    held = {id(entry.shard): entry for entry in private_fsdp.sharded_parameters(model.modules())}
    shards, parameters = private_fsdp.by_layer(held.values()), dict[int, Parameter]()
    for prefix, layer in model.named_modules():
        for name, value in private_fsdp.own_parameters(layer, shards).items():
            path = private_modules.unwrapped_name(f"{prefix}.{name}" if prefix else name)
            parameters.setdefault(id(value), Parameter(path, value, held.get(id(value))))
    return list(parameters.values())


def records(tensors: Mapping[KeyPath, torch.Tensor]) -> tuple[TensorRecord, ...]:
    """Return the report's records of a call's tensors. A DTensor has its whole shape, and this rank's shard as its
    chunk.
    """
    return tuple(
        replace(record, placement=_placement(tensor), chunks=(tuple(private_dtensor.local_part(tensor).shape),))
        if private_dtensor.is_dtensor(tensor)
        else record
        for record, tensor in zip(tensor_records(tensors, MAX_TENSORS), tensors.values(), strict=False)
    )


def parameter_records(parameters: Iterable[Parameter]) -> tuple[TensorRecord, ...]:
    """Return the report's records of the parameters."""
    return by_kind((_parameter_record(parameter), parameter.held and parameter.held.slot) for parameter in parameters)


def by_kind(records: Iterable[tuple[TensorRecord, Hashable]]) -> tuple[TensorRecord, ...]:
    """Return one record for the layers that differ only in their number, on all ranks or on none.

    Each record comes with whatever else must be equal for that.
    """
    groups: dict[Hashable, tuple[TensorRecord, list[list[str]]]] = {}
    for record, slot in records:
        parts = record.path.split(".")
        key = without_numbers(parts), record.shape, record.dtype, record.placement, slot
        groups.setdefault(key, (record, []))[1].append(parts)
    return tuple(replace(record, path=spanned(names)) for record, names in groups.values())[:MAX_PARAMETERS]


def _parameter_record(parameter: Parameter) -> TensorRecord:
    value, held = parameter.value, parameter.held
    local, offset, placement = tuple(private_dtensor.local_part(value).shape), (0,) * value.ndim, WHOLE
    if private_dtensor.is_dtensor(value):
        offset, placement = private_dtensor.offsets(value), _placement(value)
    elif held and held.rank_and_size and held.rank_and_size[1] > 1:
        local, offset, placement = (value.numel(),), (held.start,), "flattened"
    dtype = trees.dtype_name(value)
    return TensorRecord(parameter.name, parameter.shape, dtype, (local,), placement=placement, offsets=(offset,))


def begins_in(copy: torch.Tensor, parameters: list[Parameter]) -> bool:
    """Return whether a tensor begins with a stretch of a parameter's values, as a shard of a flat copy does.

    If the parameters have all been emptied, their values can only be in such a copy.
    """
    with private_dispatcher.unobserved():
        if not (private_tensors.has_readable_values(copy) and copy.numel()):
            return False
        if any(private_tensors.is_freed(parameter.value) for parameter in parameters):
            return False
        if parameters and not any(parameter.value.numel() for parameter in parameters):
            return True
        probe = copy.reshape(-1)[:PROBE]
        if not probe.any() and (copy.ndim != 1 or len(probe) < PROBE):  # such as a learnt input or temperature
            return False
        for parameter in parameters:
            if private_tensors.has_readable_values(parameter.value):
                values = parameter.value.reshape(-1)
                starts = torch.arange(0)
                for index, value in enumerate(probe.to(values)):
                    if not index:
                        starts = (values == value).nonzero().flatten()
                    places = starts + index  # past the parameter's end, the copy goes on with another
                    starts = starts[(places >= len(values)) | (values[places.clamp(max=len(values) - 1)] == value)]
                if len(starts):
                    return True
    return False


def flat_copy_records(parameters: list[Parameter], size: int, copy: torch.Tensor) -> tuple[TensorRecord, ...]:
    """Return the report's records of whole parameters, and of an optimizer's shard of them with ``size`` elements."""
    total = sum(parameter.value.numel() for parameter in parameters)
    if size >= total:
        return ()
    rows = (
        ("the trained parameters", parameters[0].value, total, WHOLE),
        ("the optimizer's copy", copy, size, "flattened"),
    )
    return tuple(
        TensorRecord(path, (total,), trees.dtype_name(tensor), ((local,),), placement=placement, offsets=(None,))
        for path, tensor, local, placement in rows
    )


def without_numbers(name: list[str]) -> tuple[str, ...]:
    """Return the parts of a dotted name, with "" for each layer's number."""
    return tuple("" if part.isdigit() else part for part in name)


def spanned(names: list[list[str]]) -> str:
    """Join names that differ in their numbers into one, such as ``layers.{0-31}.weight``."""

    def span(parts: tuple[str, ...]) -> str:
        if len(set(parts)) == 1:
            return parts[0]
        numbers = sorted(set(map(int, parts)))
        is_run = numbers[-1] - numbers[0] == len(numbers) - 1
        return f"{{{numbers[0]}-{numbers[-1]}}}" if is_run else f"{{{','.join(map(str, numbers))}}}"

    return ".".join(map(span, zip(*names, strict=True)))


def _placement(dtensor: Any) -> str:
    """Return a DTensor's placements as text, such as ``dp: replicated, tp: shard(0)``."""
    axes = dtensor.device_mesh.mesh_dim_names or [""] * len(dtensor.placements)
    return ", ".join(
        f"{axis}: {_word(placement)}".removeprefix(": ")
        for axis, placement in zip(axes, dtensor.placements, strict=True)
    )


def _word(placement: Any) -> str:
    if placement.is_replicate():
        return "replicated"
    return "partial" if placement.is_partial() else f"shard({placement.dim})"


def mesh_of(parameters: list[Parameter], ranks: tuple[int, ...]) -> Mesh | None:
    """Return the largest mesh that a parameter lies on, or else FSDP1's over ``ranks``; None if nothing is sharded."""
    meshes = {parameter.value.device_mesh for parameter in parameters if private_dtensor.is_dtensor(parameter.value)}
    if mesh := max(meshes, key=lambda mesh: (mesh.size(), mesh.ndim, str(mesh.mesh_dim_names)), default=None):
        return Mesh(tuple(mesh.mesh.flatten().tolist()), tuple(mesh.shape), tuple(mesh.mesh_dim_names or ()))
    parts = max(
        (
            parameter.held.rank_and_size[1]
            for parameter in parameters
            if parameter.held and parameter.held.rank_and_size
        ),
        default=len(ranks),
    )
    if parts < len(ranks):
        return Mesh(ranks, (len(ranks) // parts, parts), ("replicate", "shard"))
    return Mesh(ranks, (parts,)) if ranks else None


def copy_of(parameter: Parameter, holders: int) -> str | None:
    """Return the parameter's replica group: a label that is equal on the ranks whose shards must be equal.

    It is None if no other of the model's ``holders`` ranks has this shard.
    """
    value, held = parameter.value, parameter.held
    if held and held.rank_and_size:
        return f"part {held.rank_and_size[0]}" if held.rank_and_size[1] < holders else None
    if not private_dtensor.is_dtensor(value):
        return ""
    # A tensor is also the same along the axes that its own mesh leaves out.
    mesh = value.device_mesh
    axes = [axis for axis, placement in enumerate(value.placements) if not placement.is_replicate()]
    parts = torch.Size(mesh.shape[axis] for axis in axes).numel()
    return f"part {[mesh.get_coordinate()[axis] for axis in axes]}" if parts < holders else None
