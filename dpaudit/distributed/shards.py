"""How a sharded model's tensors lie on the ranks."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from dpaudit.core import trees
from dpaudit.core.batch import tensor_records
from dpaudit.core.paths import KeyPath
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.report.records import WHOLE, Mesh, TensorRecord

MOST_TENSORS = 32  # listed for one call
MOST_PARAMETERS = 128  # kinds of them


class Parameter(NamedTuple):
    name: str
    value: Any  # never what FSDP has gathered for a while
    held: private_fsdp.Held | None

    @property
    def trained_as(self) -> torch.Tensor:
        return self.held.trained_as if self.held else self.value

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole one."""
        return self.held.shape if self.held else tuple(self.value.shape)


def parameters_of(model: nn.Module) -> list[Parameter]:
    held = {id(one.shard): one for one in private_fsdp.held_by(model.modules())}
    shards, found = private_fsdp.by_layer(held.values()), dict[int, Parameter]()
    for prefix, layer in model.named_modules():
        for name, value in private_fsdp.own_parameters(layer, shards).items():
            path = private_modules.own_name(f"{prefix}.{name}" if prefix else name)
            found.setdefault(id(value), Parameter(path, value, held.get(id(value))))
    return list(found.values())


def records(tensors: Mapping[KeyPath, torch.Tensor]) -> tuple[TensorRecord, ...]:
    """A DTensor's shape is the whole one, and its one chunk is this rank's."""
    return tuple(
        replace(record, placement=_placement(tensor), chunks=(tuple(private_dtensor.local_part(tensor).shape),))
        if private_dtensor.is_dtensor(tensor)
        else record
        for record, tensor in zip(tensor_records(tensors, MOST_TENSORS), tensors.values(), strict=False)
    )


def parameter_records(parameters: Iterable[Parameter]) -> tuple[TensorRecord, ...]:
    """Layers that differ only in their number share an entry, on all ranks or on none."""
    groups: dict[Hashable, tuple[TensorRecord, list[list[str]]]] = {}
    for parameter in parameters:
        record, parts = _parameter_record(parameter), parameter.name.split(".")
        pattern = tuple("" if part.isdigit() else part for part in parts)
        key = pattern, record.shape, record.dtype, record.placement, parameter.held and parameter.held.slot
        groups.setdefault(key, (record, []))[1].append(parts)
    return tuple(replace(record, path=_spanned(names)) for record, names in groups.values())[:MOST_PARAMETERS]


def _parameter_record(parameter: Parameter) -> TensorRecord:
    value, held = parameter.value, parameter.held
    local, offset, placement = tuple(private_dtensor.local_part(value).shape), (0,) * value.ndim, WHOLE
    if private_dtensor.is_dtensor(value):
        offset, placement = private_dtensor.offsets(value), _placement(value)
    elif held and held.turn and held.turn[1] > 1:
        local, offset, placement = (value.numel(),), (held.start,), "flattened"
    return TensorRecord("", parameter.shape, trees.dtype_name(value), (local,), placement=placement, offsets=(offset,))


def _spanned(names: list[list[str]]) -> str:
    """``layers.{0-31}.weight``."""

    def span(parts: tuple[str, ...]) -> str:
        if len(set(parts)) == 1:
            return parts[0]
        numbers = sorted(set(map(int, parts)))
        is_run = numbers[-1] - numbers[0] == len(numbers) - 1
        return f"{{{numbers[0]}-{numbers[-1]}}}" if is_run else f"{{{','.join(map(str, numbers))}}}"

    return ".".join(map(span, zip(*names, strict=True)))


def _placement(dtensor: Any) -> str:
    axes = dtensor.device_mesh.mesh_dim_names or [""] * len(dtensor.placements)
    return ", ".join(
        f"{axis}: {_word(placement)}".removeprefix(": ")
        for axis, placement in zip(axes, dtensor.placements, strict=True)
    )


def _word(placement: Any) -> str:
    return (
        "replicated" if placement.is_replicate() else "partial" if placement.is_partial() else f"shard({placement.dim})"
    )


def mesh_of(parameters: list[Parameter], ranks: tuple[int, ...]) -> Mesh | None:
    """The largest that a parameter lies on, or else FSDP1's over those ``ranks``; None if nothing is sharded."""
    meshes = {one.value.device_mesh for one in parameters if private_dtensor.is_dtensor(one.value)}
    if mesh := max(meshes, key=lambda mesh: (mesh.size(), mesh.ndim, str(mesh.mesh_dim_names)), default=None):
        return Mesh(tuple(mesh.mesh.flatten().tolist()), tuple(mesh.shape), tuple(mesh.mesh_dim_names or ()))
    parts = max((one.held.turn[1] for one in parameters if one.held and one.held.turn), default=len(ranks))
    if parts < len(ranks):
        return Mesh(ranks, (len(ranks) // parts, parts), ("replicate", "shard"))
    return Mesh(ranks, (parts,)) if ranks else None


def copy_of(parameter: Parameter, holders: int) -> str | None:
    """What those of the ``holders`` that must have the same values have in common; None if no other rank must."""
    value, held = parameter.value, parameter.held
    if held and held.turn:
        return f"part {held.turn[0]}" if held.turn[1] < holders else None
    if not private_dtensor.is_dtensor(value):
        return ""
    # A tensor is also the same along the axes that its own mesh leaves out.
    mesh = value.device_mesh
    axes = [at for at, placement in enumerate(value.placements) if not placement.is_replicate()]
    parts = torch.Size(mesh.shape[at] for at in axes).numel()
    return f"part {[mesh.get_coordinate()[at] for at in axes]}" if parts < holders else None
