"""How a sharded model's tensors lie on the ranks."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from dpaudit.core import trees
from dpaudit.core.batch import tensor_records
from dpaudit.core.paths import KeyPath
from dpaudit.core.torch_private import sharding
from dpaudit.report.records import TensorRecord

MOST_TENSORS = 32  # listed for one call
MOST_PARAMETERS = 64


def records(tensors: Mapping[KeyPath, torch.Tensor]) -> tuple[TensorRecord, ...]:
    """A DTensor's shape is the whole one, and its one chunk is this rank's."""
    return tuple(
        replace(record, placement=_placement(tensor), chunks=(tuple(sharding.local_part(tensor).shape),))
        if sharding.is_dtensor(tensor)
        else record
        for record, tensor in zip(tensor_records(tensors, MOST_TENSORS), tensors.values(), strict=False)
    )


def parameter_records(named: Iterable[tuple[str, torch.Tensor]]) -> tuple[TensorRecord, ...]:
    """Layers that differ only in their number share an entry."""
    groups: dict[tuple[tuple[str, ...], TensorRecord], list[list[str]]] = {}
    for name, tensor in named:
        parts = name.split(".")
        whole = None if sharding.is_flat(tensor) else tuple(tensor.shape)
        local = tuple(sharding.local_part(tensor).shape)
        record = TensorRecord("", whole, trees.dtype_name(tensor), (local,), placement=_placement(tensor))
        pattern = tuple("" if part.isdigit() else part for part in parts)
        groups.setdefault((pattern, record if whole is not None else replace(record, path=name)), []).append(parts)
    return tuple(replace(record, path=_spanned(names)) for (_, record), names in groups.items())[:MOST_PARAMETERS]


def _spanned(names: list[list[str]]) -> str:
    """``layers.{0-31}.weight``."""

    def span(parts: tuple[str, ...]) -> str:
        if len(set(parts)) == 1:
            return parts[0]
        numbers = sorted(set(map(int, parts)))
        is_run = numbers[-1] - numbers[0] == len(numbers) - 1
        return f"{{{numbers[0]}-{numbers[-1]}}}" if is_run else f"{{{','.join(map(str, numbers))}}}"

    return ".".join(map(span, zip(*names, strict=True)))


def _placement(tensor: Any) -> str:
    if not sharding.is_dtensor(tensor):
        return "flattened" if sharding.is_flat(tensor) else "whole"
    axes = tensor.device_mesh.mesh_dim_names or [""] * len(tensor.placements)
    return ", ".join(
        f"{axis}: {_word(placement)}".removeprefix(": ")
        for axis, placement in zip(axes, tensor.placements, strict=True)
    )


def _word(placement: Any) -> str:
    return (
        "replicated" if placement.is_replicate() else "partial" if placement.is_partial() else f"shard({placement.dim})"
    )


def copy_of(tensor: Any) -> str | None:
    """What the ranks that must hold the same values have in common; None if no other rank must."""
    if not sharding.is_dtensor(tensor):
        return None if sharding.is_flat(tensor) else ""
    mesh = tensor.device_mesh
    replicated = [placement.is_replicate() for placement in tensor.placements]
    if not any(is_copied and size > 1 for is_copied, size in zip(replicated, mesh.shape, strict=True)):
        return None
    place = [0 if is_copied else at for is_copied, at in zip(replicated, mesh.get_coordinate(), strict=True)]
    return f"rank {int(mesh.mesh[tuple(place)])}"
