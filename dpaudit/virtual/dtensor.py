"""What DTensor asks of a real GPU, out of the function mode's sight: offsets into its generator, and the like."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import default_generator

from dpaudit.core import taps
from dpaudit.core.imports import Row
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.virtual.machine import Machine, active

__tracebackhide__ = True

_TURNS = "dpaudit_turns"  # on an emulated tracker: for each state of the generator, when it was first drawn from


def _is_emulated(mesh: Any) -> bool:
    return (machine := active()) is not None and machine.on_cpu and mesh.device_type == "cuda"


def _faking(original: Any) -> Any:
    def operand(spec: Any) -> Any:
        if not _is_emulated(spec.mesh) or (meta := spec.tensor_meta) is None:
            return original(spec)
        return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu")

    return operand


def _in_sight(original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with machine.mode(inner=True) if (machine := active()) else nullcontext():
            return original(*args, **kwargs)

    return call


def _starting(original: Any) -> Any:
    def initialise(tracker: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_emulated(mesh):
            original(tracker, mesh, *args, **kwargs)
        else:
            tracker.distribute_region_enabled = True
            setattr(tracker, _TURNS, {})

    return initialise


def _distributing(original: Any) -> Any:
    def region(tracker: Any, spec: Any, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        turns = getattr(tracker, _TURNS, None)
        return original(tracker, spec, *args, **kwargs) if turns is None else _drawing(turns, spec)

    return region


@contextmanager
def _drawing(turns: dict[int, int], spec: Any) -> Iterator[None]:
    """Copies get the same numbers whatever their ranks' seeds, shards get others, and a checkpoint the same again."""
    state = default_generator.get_state()
    with private_modes.no_function_modes():
        turn = turns.setdefault(zlib.crc32(state.numpy().tobytes()), len(turns))
    places = zip(spec.mesh.get_coordinate(), spec.placements, strict=True)
    shard = [at for at, placement in places if not placement.is_replicate()]
    default_generator.manual_seed(zlib.crc32(repr((turn, shard)).encode()))
    try:
        yield
    finally:
        default_generator.set_state(state)
        with taps.paused(), private_modes.no_function_modes():
            torch.rand(1, device="cpu")


def attends_by_head(args: Sequence[Any]) -> bool:
    """Whether query, key and value are DTensors whose shards hold whole heads, and the same ones."""
    if len(args) < 3 or not all(map(private_dtensor.is_dtensor, args[:3])):
        return False
    is_whole = all(one.is_replicate() or one.is_shard(0) or one.is_shard(1) for one in args[0].placements)
    return is_whole and args[0].ndim == 4 and all(one.placements == args[0].placements for one in args[1:3])


def by_shard(machine: Machine, attend: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """DTensor knows how to shard a GPU's kernels of attention, and not the CPU's."""
    query, shape = args[0], torch.Size((*args[0].shape[:-1], args[2].shape[-1]))
    local = private_pytree.tree_map(
        lambda one: one.to_local() if private_dtensor.is_dtensor(one) else one, (tuple(args), kwargs)
    )
    strides = torch.empty(shape, device="meta").stride()
    result = attend(*local)
    with machine.mode(inner=True):
        return type(query).from_local(
            result.contiguous(), query.device_mesh, query.placements, shape=shape, stride=strides
        )


def rows() -> Iterator[Row]:
    yield *private_dtensor.FAKE_OPERAND, _faking
    yield *private_dtensor.WRAP_TARGET, _in_sight
    for module in private_dtensor.RANDOM_MODULES:
        yield module, private_dtensor.START_TRACKER, _starting
        yield module, private_dtensor.DRAW_SHARDS, _distributing
