"""Puts sharded tensors together again. Each rank puts its own shard on the tape, so no collective is needed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.compare.events import weights
from dpaudit.compare.events.weights import Tensors
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor


class Shard(NamedTuple):
    """One rank's part of a DTensor or of an FSDP1 flat parameter."""

    values: Tensor
    offsets: tuple[int, ...] | None  # None: the ranks' shards follow each other in the flattened tensor
    weight: float | None = None  # in the sum of the ranks' values, if each has only a part of every element


class Spare(NamedTuple):
    """A later rank's tensor, which counts only if the first rank's turns out not to stand for it."""

    values: Tensor


def plain(value: Any) -> Any:
    """Return a value from the tape, or the tensor in it if it is a ``Spare``."""
    return value.values if isinstance(value, Spare) else value


def for_tape(tensors: Tensors, is_first: bool, *, gradients: bool = False) -> dict[str, Any]:
    """Return this rank's values or shards of the tensors, or of their gradients."""
    values: dict[str, Any] = {}
    with private_dispatcher.unobserved():
        for name, tensor in tensors.items():
            if (value := tensor.grad if gradients else tensor) is None:
                continue
            local = private_dtensor.local_part(value).detach()
            if private_dtensor.is_dtensor(value):
                values[name] = Shard(local, private_dtensor.offsets(value), _weight(value))
            elif private_dtensor.is_flat(tensor):
                values[name] = Shard(local, None)
            else:
                values[name] = local if is_first else Spare(local)
    return values


def _weight(dtensor: Any) -> float | None:
    """Return the factor of this rank's values in the sum over the ranks, or None if no placement is Partial."""
    axes = list(zip(dtensor.placements, dtensor.device_mesh.shape, strict=True))
    if not any(placement.is_partial() for placement, _ in axes):
        return None
    averaged = (
        size for placement, size in axes if placement.is_replicate() or getattr(placement, "reduce_op", "") == "avg"
    )
    return 1 / math.prod(averaged)


def joined(ranks: Iterable[Mapping[str, Any]], reference: Tensors) -> dict[str, Tensor]:
    """Return the ranks' tensors by name, with the sharded ones put together in the shapes of the ``reference``.

    One is left out if a shard of it is missing: as a script ends, one rank may have let go of its model already.
    """
    parts: dict[str, list[Any]] = {}
    for values in ranks:
        for name, value in values.items():
            parts.setdefault(name, []).append(value)
    with private_dispatcher.unobserved():
        unsharded = {name: shards[0] for name, shards in parts.items() if not isinstance(shards[0], Shard)}
        wholes = {
            name: _whole(parts[name], reference[name].shape)
            for name in parts
            if name in reference and name not in unsharded
        }
    return unsharded | {name: whole for name, whole in wholes.items() if whole is not None}


Squares = dict[str, tuple[float, int]]  # for each tensor: the sum of its squares, and its number of elements


def squares(tensors: Tensors) -> Squares:
    """Return each tensor's sum of squares and number of elements."""
    with private_dispatcher.unobserved():
        return {name: (norm**2, tensors[name].numel()) for name, norm in weights.norms(tensors).items()}


def have_the_norms(reference: Squares, ranks: Sequence[Squares], tolerance: float) -> bool:
    """Return whether the ranks' shards together have the reference's norms.

    Mean squares are compared, since they do not depend on which rank holds what.
    """
    theirs = []
    for name, (_, size) in reference.items():
        parts = [rank[name] for rank in ranks if name in rank]
        theirs.append(math.sqrt(size * sum(part[0] for part in parts) / max(sum(part[1] for part in parts), 1)))
    ours = [math.sqrt(total) for total, _ in reference.values()]
    return bool(reference) and math.dist(ours, theirs) <= tolerance * math.hypot(*ours)


SharedStorage = dict[str, int]  # the tensors that are views of one buffer, in its order, each with its start


def shared_storages(tensors: Tensors) -> list[SharedStorage]:
    """Return the buffers that several of the trainable tensors are views of."""
    starts: dict[Any, list[tuple[int, str]]] = {}
    with private_dispatcher.unobserved():
        for name, tensor in tensors.items():
            if tensor.requires_grad and tensor.layout == torch.strided and not private_dtensor.is_dtensor(tensor):
                starts.setdefault(id(tag_carrier(tensor)), []).append((int(tensor.storage_offset()), name))
    return [{name: start - min(views)[0] for start, name in sorted(views)} for views in starts.values() if views[1:]]


def _whole(shards: list[Shard], shape: torch.Size) -> Tensor | None:
    """Return the tensor that these shards make up, or None if one is missing."""
    if shards[0].offsets is None:  # padding and further copies come last
        flat = torch.cat([shard.values.flatten() for shard in shards])[: shape.numel()]
        return flat.view(shape) if len(flat) == shape.numel() else None
    shards = [shard for shard in shards if shard.values.numel()]
    if not shards or sum({shard.offsets: shard.values.numel() for shard in shards}.values()) != shape.numel():
        return None
    whole = shards[0].values.new_zeros(shape)
    for values, offsets, weight in reversed(shards):  # so that the first rank's copy counts
        place = whole[
            tuple(slice(start, start + size) for start, size in zip(offsets or (), values.shape, strict=True))
        ]
        if weight is None:
            place.copy_(values)
        else:
            place.add_(values, alpha=weight)
    return whole
