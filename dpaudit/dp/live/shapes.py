"""Collects evidence from the shapes and types of a call that has already run, with no comparison of values."""

from dataclasses import replace
from typing import Any

from dpaudit.core import trees
from dpaudit.core.batch import Axes, Batch, has_axis
from dpaudit.core.paths import OUTPUT
from dpaudit.dp import examples, structure
from dpaudit.dp.audit import time_major_layers
from dpaudit.dp.batch_axes import packed_inputs
from dpaudit.dp.chunk_shapes import scattered_shapes
from dpaudit.dp.evidence import Evidence, Failure, Output, WrongCut
from dpaudit.dp.live import real_call
from dpaudit.dp.wrappers import Target
from dpaudit.report import wording
from dpaudit.report.records import AxisSource, Call


def observe(
    target: Target,
    call: Call,
    batch: Batch,
    declared: Axes,
    seen: real_call.ObservedCall,
    output: Any,
    error: Exception | None,
) -> Evidence:
    """Return the evidence in a call's shapes.

    ``output`` is MISSING if the call raised, and ``call`` has the inputs' shapes from before the call.
    """
    failure, chunks = None, seen.chunks
    if call.runner == "emulated":  # it ran on one device
        slots = list(structure.slots([], [], output, structure.MISSING))
        try:
            chunks = scattered_shapes(target, batch)  # type: ignore[assignment]
        except (RuntimeError, IndexError, ValueError) as refusal:
            failure = Failure("scatter", wording.error(refusal))
    else:
        pieces = seen.outputs or []
        on_host = [[path for path, tensor in trees.tensors(piece, OUTPUT).items() if tensor.is_cpu] for piece in pieces]
        slots = list(structure.slots(pieces, on_host, structure.MISSING, output))
        if error is not None:
            stage = "gather" if pieces else "replica" if seen.applied else "scatter"
            failure = Failure(stage, wording.error(error))  # type: ignore[arg-type]
    by_name = [{str(path): shape for path, shape in chunk.items()} for chunk in chunks or ()]
    inputs = tuple(replace(record, chunks=tuple(chunk.get(record.path) for chunk in by_name)) for record in call.inputs)
    call = replace(call, inputs=inputs, outputs=structure.output_records(slots, {}), shapes_only=True)
    outputs = tuple(slot.output for slot in slots)
    per_replica = examples.per_replica_rows(batch, target.dim, target.replicas)
    layers = time_major_layers(target.module)
    cuts = (
        []
        if target.custom_scatter
        else packed_inputs(batch) or _suggested_cuts(call, batch, declared, outputs, bool(layers))
    )
    axes: dict[str, tuple[int | None, AxisSource]] = {
        str(path): (target.dim % tensor.dim(), "guessed")
        for path, tensor in batch.scattered().items()
        if has_axis(tensor, target.dim)
    }
    axes |= {str(cut.path): (cut.axis, cut.source) for cut in cuts}
    axes |= {str(path): (axis, "declared") for path, axis in declared.items() if not isinstance(axis, str)}
    inputs = tuple(
        replace(record, batch_dim=axes[record.path][0], batch_dim_source=axes[record.path][1])
        if record.path in axes
        else record
        for record in inputs
    )
    lead_input = next(
        (
            record
            for record in inputs
            if record.shape and record.batch_dim is not None and -len(record.shape) <= target.dim < len(record.shape)
        ),
        None,
    )
    return Evidence(
        replace(call, inputs=inputs),
        rows=tuple(chunk[target.dim] for chunk in lead_input.chunks if chunk) if lead_input else (),
        outputs=outputs,
        # An error inside a replica says nothing without a comparison: one device may raise it too.
        failure=None if failure and failure.stage == "replica" else failure,
        cuts=tuple(cuts),
        per_replica_inputs=tuple(per_replica),
        custom_scatter=target.custom_scatter,
        custom_gather=target.custom_gather,
        time_major_layers=layers,
    )


def _suggested_cuts(
    call: Call, batch: Batch, declared: Axes, outputs: tuple[Output, ...], time_major: bool
) -> list[WrongCut]:
    """Return the wrong cuts that declared axes, missing axes or a time-major layer suggest."""
    cuts, scattered = [], batch.scattered()
    for path, tensor in scattered.items():
        axis = declared.get(path, call.dim % max(tensor.dim(), 1))
        if axis is None or not tensor.dim():
            cuts.append(WrongCut(path, "shared", "declared" if path in declared else "absent"))
        elif isinstance(axis, int) and (not has_axis(tensor, call.dim) or axis != call.dim % tensor.dim()):
            cuts.append(WrongCut(path, "axis", "declared" if path in declared else "guessed", axis))
    paths = {str(path): path for path in scattered}
    lead_input = next((record for record in call.inputs if record.path in paths), None)
    if (
        cuts
        or declared
        or lead_input is None
        or not lead_input.shape
        or not lead_input.chunks
        or len(lead_input.shape) < 2
        or call.dim != 0
    ):
        return cuts
    # The first output's length stays that of the input's axis 1, however many rows there are on axis 0.
    first = next(
        (output for output in outputs if any(part and part.shape for part in (*output.parts, output.whole))), None
    )
    if first is None or not time_major:
        return []
    rows = [chunk[0] for chunk in lead_input.chunks if chunk] if first.parts else [lead_input.shape[0]]
    lengths = [part.shape[0] for part in first.parts or (first.whole,) if part and part.shape]
    if set(lengths) == {lead_input.shape[1]} and lengths != rows and max(rows) > 1:
        return [WrongCut(paths[lead_input.path], "axis", "guessed", 1)]
    return []


def with_measurements(call: Call, measured: Call) -> Call:
    """Return a call's record with its own shapes, and the axes that were measured on a call of its kind."""
    is_same_call = [record.shape for record in call.inputs] == [record.shape for record in measured.inputs]

    def merged(records: Any, known: Any) -> Any:
        by_path = {record.path: record for record in known}
        return tuple(
            replace(
                record,
                batch_dim=other.batch_dim,
                batch_dim_source=other.batch_dim_source,
                one_device_shape=other.one_device_shape if is_same_call else record.one_device_shape,
            )
            if (other := by_path.get(record.path))
            else record
            for record in records
        )

    if is_same_call and call.runner == "emulated":
        return measured
    outputs = merged(call.outputs, measured.outputs)
    if is_same_call:  # add what one device returns and the replicas do not
        missing = (record for record in measured.outputs if record.path not in {present.path for present in outputs})
        outputs += tuple(
            replace(record, shape=None, chunks=()) for record in missing if record.one_device_shape is not None
        )
    return replace(call, inputs=merged(call.inputs, measured.inputs), outputs=outputs, shapes_only=False)
