"""Infers the replicas' output shapes for a call that ran on one device, from a compared call of the same kind."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dpaudit.report.records import Call, TensorRecord


def with_inferred_outputs(call: Call, measured: Call) -> Call:
    """Return the record of a call that ran on one device, with the shapes that replicas would return and gather.

    They are those of the compared call if its shapes were the same. Otherwise they follow for each output that there
    had a fixed number of rows for each sample, or the one-device shape in every replica.
    """
    rows, measured_rows = _samples_per_replica(call), _samples_per_replica(measured)
    has_same_inputs = [record.shape for record in call.inputs] == [record.shape for record in measured.inputs]
    measured_outputs = {record.path: record for record in measured.outputs}

    def inferred(record: TensorRecord) -> TensorRecord:
        known = measured_outputs.get(record.path)
        if known and has_same_inputs and known.one_device_shape == record.one_device_shape:
            return known
        if known is None or known.shape is None or not (rows and measured_rows):
            return record
        chunks = _shares(record, known.batch_dim, rows)
        if not chunks or _shares(known, known.batch_dim, measured_rows) != known.chunks:
            return record
        if known.shape != _concatenated(known.chunks, call.dim):  # a subclass gathers in its own way
            is_like_one_device = known.shape == known.one_device_shape
            return replace(record, chunks=chunks, shape=record.one_device_shape) if is_like_one_device else record
        return replace(record, chunks=chunks, shape=_concatenated(chunks, call.dim))

    return replace(call, outputs=tuple(map(inferred, call.outputs)))


def _samples_per_replica(call: Call) -> list[int]:
    """Return the chunks' lengths along the first batch axis, or nothing if that is not the axis that was cut."""
    for record in call.inputs:
        if record.shape and record.batch_dim is not None:
            rows = [chunk[record.batch_dim] for chunk in record.chunks if chunk]
            return rows if sum(rows) == record.shape[record.batch_dim] > 0 else []
    return []


def _shares(record: TensorRecord, axis: int | None, rows: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Return each replica's share of the one-device shape, or nothing if it does not divide among the samples."""
    if (whole := record.one_device_shape) is None:
        return ()
    if axis is None:
        return (whole,) * len(rows)
    if axis >= len(whole) or whole[axis] % sum(rows):
        return ()
    return tuple((*whole[:axis], whole[axis] // sum(rows) * samples, *whole[axis + 1 :]) for samples in rows)


def _concatenated(chunks: Sequence[Any], dim: int) -> tuple[int, ...] | None:
    """Return the shape that torch's gather makes of these, or None if it fails."""
    shapes = [chunk or (1,) for chunk in chunks]
    if not -len(shapes[0]) <= dim < len(shapes[0]):
        return None
    axis = dim % len(shapes[0])
    if len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        return None
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
