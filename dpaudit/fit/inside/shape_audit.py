"""The parts of the audit that need only shapes: DataParallel's chunks and their rules, and the table of shards."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from dpaudit.core import trees
from dpaudit.core.session import Session
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.core.unwrapping import unwrap
from dpaudit.distributed import shards
from dpaudit.dp.live.monitor import SHAPES_ONLY
from dpaudit.dp.live.watching import watch_data_parallel
from dpaudit.fit.inside.process import Process
from dpaudit.report.records import WHOLE, Call, Mesh, Shape, TensorRecord


@contextmanager
def auditing_data_parallel(session: Session) -> Iterator[None]:
    """Check the shapes of each DataParallel call in the block."""
    try:
        with watch_data_parallel(session, deep=False):
            yield
    finally:
        session.withdraw(SHAPES_ONLY)  # it names an option of `wrap`
        # Only values show whether the script reduces them rightly. If it does not reduce them at all, backward raises.
        for finding in session.report().findings:
            if (finding.rule, finding.severity) == ("scalar-gather", "warning"):
                session.withdraw(finding)
                what = f"how the script reduces the replicas' values of {finding.path}"
                session.skip(what, "fit makes values up; `dpaudit run` checks it")


def list_shards(process: Process, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Add a sharded model's first call to the report, with the shards of all ranks where arithmetic gives them."""
    trace = process.ledger.trace
    with private_dispatcher.unobserved():
        parameters = shards.parameters_of(model)
        if (mesh := shards.mesh_of(parameters, private_fsdp.data_parallel_ranks(model))) is None:
            return
        trace.is_sharded = True
        if trace.rank != min(mesh.ranks):
            return
        records = shards.parameter_records(parameters)
        values = {(record.shape, record.placement): parameter.value for parameter in parameters
                  for record in shards.parameter_records([parameter])}  # fmt: skip
        completed = [_on_all_ranks(record, values[record.shape, record.placement], mesh) for record in records]
        call = Call(
            process.session.model_name(unwrap(model)),
            shards.records(trees.call_tensors(args, kwargs)),
            rank=trace.rank,
            runner="ddp",
            replicas=trace.world_size,
            training=model.training,
            parameters=tuple(filter(None, completed)) if all(completed) else records,
            mesh=mesh if all(completed) else None,
            shapes_only=True,
        )
    process.session.put_call(id(model), call)


def _on_all_ranks(record: TensorRecord, value: Any, mesh: Mesh) -> TensorRecord | None:
    """Return a parameter's record with every rank's shard, or None if only running those ranks would tell."""
    if record.placement == WHOLE:
        return replace(record, chunks=record.chunks * len(mesh.ranks), offsets=record.offsets * len(mesh.ranks))
    if not private_dtensor.is_dtensor(value) or not record.shape:
        return None
    names = value.device_mesh.mesh_dim_names or ()
    if tuple(value.device_mesh.shape) == mesh.shape:
        axes = list(range(len(mesh.shape)))
    elif names and set(names) <= set(mesh.axes):
        axes = [mesh.axes.index(name) for name in names]
    else:
        return None
    # Where two axes of the mesh cut one of the tensor, FSDP cuts what tensor parallelism has left.
    cuts = [
        (axis, placement) for axis, placement in zip(axes, value.placements, strict=True) if hasattr(placement, "dim")
    ]
    cuts.sort(key=lambda cut: hasattr(cut[1], "split_factor"))
    by_rank = {
        rank: _shard(record.shape, [(placement.dim, place[axis], mesh.shape[axis]) for axis, placement in cuts])
        for rank, place in zip(mesh.ranks, itertools.product(*map(range, mesh.shape)), strict=True)
    }
    chunks, offsets = zip(*(by_rank[rank] for rank in sorted(by_rank)), strict=True)
    return replace(record, chunks=chunks, offsets=offsets)


def _shard(shape: Shape, cuts: list[tuple[int, int, int]]) -> tuple[Shape, Shape]:
    """Return the shape and the offset that remain after each cut: an axis, and which of how many chunks is kept."""
    lengths, offsets = list(shape), [0] * len(shape)
    for dim, index, count in cuts:
        step = -(-lengths[dim] // count)
        start = min(index * step, lengths[dim])
        offsets[dim], lengths[dim] = offsets[dim] + start, min(step, lengths[dim] - start)
    return tuple(lengths), tuple(offsets)
