"""Emulates what DTensor needs from a real GPU: fake CUDA operands, RNG offsets for shards, and sharded attention."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from dpaudit.core.imports import Row
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.virtual import rng
from dpaudit.virtual.machine import Machine, active

__tracebackhide__ = True

# On an emulated RNG tracker: for each state of the generator, the number of the first draw from it.
_DRAW_NUMBERS = "dpaudit_draw_numbers"


def _is_emulated(mesh: Any) -> bool:
    """Return whether a DeviceMesh is on virtual GPUs that the CPU backs."""
    return (machine := active()) is not None and machine.on_cpu and mesh.device_type == "cuda"


def _fake_operand_on_cpu(original: Any) -> Any:
    """Return a replacement that makes the fake operands of sharding propagation on the CPU."""

    def operand(spec: Any) -> Any:
        if not _is_emulated(spec.mesh) or (meta := spec.tensor_meta) is None:
            return original(spec)
        return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu")

    return operand


def _under_function_mode(original: Any) -> Any:
    """Return a replacement that runs the original under the function mode, so that its tensors get tags."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with machine.mode(inner=True) if (machine := active()) else nullcontext():
            return original(*args, **kwargs)

    return call


def _init_rng_tracker(original: Any) -> Any:
    """Return an ``__init__`` for DTensor's RNG tracker that does not read CUDA's RNG state."""

    def initialise(tracker: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_emulated(mesh):
            original(tracker, mesh, *args, **kwargs)
        else:
            tracker.distribute_region_enabled = True
            setattr(tracker, _DRAW_NUMBERS, {})

    return initialise


def _distribute_region(original: Any) -> Any:
    """Return a replacement for the tracker's context in which a DTensor's random operation runs."""

    def region(tracker: Any, spec: Any, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        draw_numbers = getattr(tracker, _DRAW_NUMBERS, None)
        return (
            original(tracker, spec, *args, **kwargs) if draw_numbers is None else _seeded_for_shard(draw_numbers, spec)
        )

    return region


def _seeded_for_shard(draw_numbers: dict[int, int], spec: Any) -> AbstractContextManager[None]:
    """Return a block in which the host's generator is seeded for this rank's shard.

    Replicated tensors get the same numbers whatever their ranks' seeds, different shards get different ones, and an
    activation checkpoint gets the same again.
    """
    draw_number = draw_numbers.setdefault(rng.host_digest(), len(draw_numbers))
    positions = zip(spec.mesh.get_coordinate(), spec.placements, strict=True)
    shard = [coordinate for coordinate, placement in positions if not placement.is_replicate()]
    return rng.as_one_draw(zlib.crc32(repr((draw_number, shard)).encode()), always=True)  # a shard may be empty


def attends_by_head(args: Sequence[Any]) -> bool:
    """Return whether query, key and value are DTensors whose shards hold the same whole heads."""
    if len(args) < 3 or not all(map(private_dtensor.is_dtensor, args[:3])):
        return False
    is_whole = all(
        placement.is_replicate() or placement.is_shard(0) or placement.is_shard(1) for placement in args[0].placements
    )
    return is_whole and args[0].ndim == 4 and all(other.placements == args[0].placements for other in args[1:3])


def by_shard(machine: Machine, attend: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run attention on the local shards and return a DTensor. DTensor has no sharding rule for the CPU's kernel."""
    query, shape = args[0], torch.Size((*args[0].shape[:-1], args[2].shape[-1]))
    local = private_pytree.tree_map(
        lambda value: value.to_local() if private_dtensor.is_dtensor(value) else value, (tuple(args), kwargs)
    )
    strides = torch.empty(shape, device="meta").stride()
    result = attend(*local)
    with machine.mode(inner=True):
        return type(query).from_local(
            result.contiguous(), query.device_mesh, query.placements, shape=shape, stride=strides
        )


def rows() -> Iterator[Row]:
    """Yield the patches to apply when DTensor's modules are imported."""
    yield *private_dtensor.FAKE_OPERAND, _fake_operand_on_cpu
    yield *private_dtensor.WRAP_TARGET, _under_function_mode
    yield from ((*name, _init_rng_tracker) for name in private_dtensor.INIT_RNG_TRACKER)
    yield from ((*name, _distribute_region) for name in private_dtensor.DISTRIBUTE_REGION)
