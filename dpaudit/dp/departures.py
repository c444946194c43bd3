"""Classifies what goes wrong inside a replica that was given the right chunk, and finds the line of each output."""

import dis
import inspect
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dpaudit.core import frames, trees
from dpaudit.core.batch import shape_of
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.dp import independence
from dpaudit.dp.batch_axes import could_be_share, first_fault
from dpaudit.dp.divergence import rows_among
from dpaudit.dp.emulator.trace import Node, sketch
from dpaudit.dp.evidence import Departure, DepartureKind, Output, Spot
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.splits import Split
from dpaudit.report.records import Shape

_MAX_OUTPUTS = 8


def _departure(split: Split, kind: DepartureKind, index: int, spot: Spot, **details: Any) -> Departure:
    failure = split.run.forwards[index].failure
    return Departure(kind, spot, index, len(split.rows[index]), split.size, failure=failure, **details)


def fault_spot(experiment: Experiment, split: Split) -> Spot:
    """Return the line at which the failing replica first goes wrong, or else the one that raised."""
    if fault := first_fault(experiment, split):
        return fault.spot
    return split.run.failure.spot if split.run.failure else Spot()


def only_in_replica(experiment: Experiment, split: Split) -> Departure | None:
    """Return a departure if the model itself handles the failing chunk otherwise than its replica did."""
    index = split.failing()
    forward = split.run.forwards[index]
    plain = experiment.emulator.parts([forward.inputs], replace(experiment.setup, no_replicas=True)).forwards[0]
    if plain.failure or experiment.same_outcome([forward], [plain]):
        return None
    if forward.failure and forward.parameter_writes:
        return _departure(split, "weight-write", index, forward.parameter_writes[0])
    return _departure(split, "replica", index, fault_spot(experiment, split))


def squeezed(experiment: Experiment, split: Split) -> Departure | None:
    """Return a departure if only chunks of one sample go wrong, and a larger chunk with that sample does not."""
    crashed = [index for index, forward in enumerate(split.run.forwards) if forward.failure]
    failing = crashed or split.wrong or [index for index, rows in enumerate(split.rows) if len(rows) == 1]
    if split.size < 2 or not split.axes or not failing or any(len(split.rows[i]) != 1 for i in failing):
        return None
    index = failing[0]
    row = split.rows[index][0]
    # Not the size of the whole batch, which a model with a fixed batch size would accept too.
    larger = [row, (row + 1) % split.size, row][: 3 if split.size == 2 else 2]
    control = experiment.cut(split.axes, split.size, [larger])
    if control.run.crashed:
        return None
    is_mended = could_be_share(experiment, control, all)
    alignment = experiment.alignment(split, index)
    if (crashed or is_mended) and (node := alignment.lost_axis()):
        return _departure(split, "squeeze", index, node.spot, shapes=alignment.shapes(node))
    if (
        crashed
        and is_mended
        and not ((filled := independence.filled_with(experiment, split, [row])) and filled.failure)
    ):
        return _departure(split, "squeeze", index, fault_spot(experiment, split))
    return None


def mark_mixed_reductions(experiment: Experiment, split: Split) -> None:
    """Mark as different each loss whose per-sample values were already wrong.

    A loss that no combination recovers is either a plain reduction, or the end of a forward that mixed samples.
    """
    for index, output in enumerate(split.outputs):
        if output.relation == "reduced":
            alignment = experiment.alignment(split)
            if (node := alignment.trace.outputs.get(output.path)) and alignment.mixing(node):
                split.outputs[index] = replace(output, relation="different")


def mark_mixed_rows(experiment: Experiment, split: Split) -> None:
    """Mark as different each reordered output whose rows are made of several samples.

    That shows when replacing one sample changes too many rows.
    """
    reordered = [index for index, output in enumerate(split.outputs) if output.relation == "reordered"]
    if not reordered or not split.axes:
        return
    inputs = experiment.reference_inputs.select(split.axes, split.size, [1, *range(1, split.size)])
    runs = experiment.whole.output, experiment.emulator.whole(inputs, experiment.setup).output
    for index in reordered:
        output = split.outputs[index]
        before, after = (
            (tensor := trees.tensors(run, OUTPUT).get(output.path)) is not None and sketch(tensor) for run in runs
        )
        if before and after and before.shape == after.shape and output.axis is not None:
            rows = before.profiles[output.axis], after.profiles[output.axis]
            kept = rows_among(*rows, experiment.tolerance * float(rows[0].abs().mean()))
            if (~kept).sum() > len(kept) / split.size:
                split.outputs[index] = replace(output, relation="different")


def mark_ragged(split: Split, dim: int) -> None:
    """Mark as padded each output whose shapes cannot be joined. That comes before any difference in its values."""
    for index, output in enumerate(split.outputs):
        shapes = [part.shape for part in output.parts if part and part.shape]
        whole = output.whole.shape if output.whole else None
        if output.relation == "different" and whole and len(shapes) > 1 and {len(whole)} == set(map(len, shapes)):
            adds_up = [sum(sizes) == full for sizes, full in zip(zip(*shapes, strict=True), whole, strict=True)]
            uneven = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)]
            if -len(whole) <= dim < len(whole) and adds_up[dim] and any(map(operator.gt, uneven, adds_up)):
                split.outputs[index] = replace(output, relation="padded", axis=dim % len(whole))


def wrong_outputs(split: Split) -> list[Output]:
    """Return the first few outputs whose values differ, which are the ones that get traced."""
    return [output for output in split.outputs if output.relation == "different"][:_MAX_OUTPUTS]


def departures(experiment: Experiment, split: Split, independent: bool | None) -> list[Departure]:
    """Return where and how the failing replica goes wrong, once for each line.

    ``independent`` is the result of ``independence.samples_are_independent``.
    """
    index = split.failing()
    alignment = experiment.alignment(split)
    if split.run.crashed:
        lost = alignment.lost_axis()
        if (
            lost
            and (shape_pair := alignment.shapes(lost))
            and 1 not in shape_pair[0]
            and len(shape_pair[0]) < len(shape_pair[1])
        ):
            return [_departure(split, "squeeze", index, lost.spot, shapes=shape_pair)]
        filled = independence.filled_with(experiment, split, split.rows[index])
        fault = first_fault(experiment, split)
        # A statistic over the chunk can be what brings a later line down.
        mixed = (
            independent is False
            and fault is not None
            and (fault_shapes := alignment.shapes(fault))
            and fault_shapes[0] == fault_shapes[1]
        )
        kind: DepartureKind = "mixing" if mixed else "size"
        if filled is None or filled.failure:
            kind = "data"
        shapes = fault and alignment.shapes(fault)
        links = _linking_input(experiment, split, fault)
        return [_departure(split, kind, index, fault_spot(experiment, split), shapes=shapes, links=links)]
    by_location: dict[object, Departure] = {}
    for output in wrong_outputs(split):
        node = alignment.trace.outputs.get(output.path)
        is_reduction = output.whole in output.parts
        root = node and ((is_reduction and alignment.mixing(node)) or alignment.root(node))
        spot = root.spot if root else returning_line(experiment.emulator.module)
        is_counted = root and not root.is_float and _has_one_batch_axis(alignment.shapes(root))
        numbers_rows = root and ((is_counted and independent is None) or alignment.numbers_rows(root))
        if independent or numbers_rows:
            kind = "size"
        elif root or independent is False:
            kind = "mixing"
        else:
            kind = "data"
        details = {
            "gap": output.gap,
            "tolerance": experiment.tolerance,
            "shapes": root and alignment.shapes(root),
            "independent": bool(independent),
        }
        by_location.setdefault(spot.location, _departure(split, kind, index, spot, path=output.path, **details))
    return list(by_location.values())


def _has_one_batch_axis(shapes: tuple[Shape, Shape] | None) -> bool:
    """Return whether a result's shape changes with the batch, but not on two axes, as a table of all pairs does."""
    return shapes is not None and shapes[0] != shapes[1] and sum(map(operator.ne, *shapes)) < 2


def _linking_input(experiment: Experiment, split: Split, fault: Node | None) -> KeyPath | None:
    """Return an input that the failing operation reads and that may link rows of the batch, or None.

    That is a list of row numbers without a row for each sample, or a table with two axes as long as the batch.
    """
    for path, tensor in experiment.scattered.items():
        if fault and {path} in fault.operands and path != experiment.lead_input:
            shape = shape_of(tensor)
            is_index = tensor.dtype in (torch.int64, torch.int32) and path not in experiment.scatter_axes
            if is_index or shape.count(split.size) > 1:
                return path
    return None


def with_spots(experiment: Experiment, split: Split, outputs: list[Output]) -> list[Output]:
    """Return the outputs, with a line added to each that may get a finding."""
    return [
        _with_spot(experiment, split, output) if _may_be_reported(output, experiment.dim) else output
        for output in outputs
    ]


def _may_be_reported(output: Output, dim: int) -> bool:
    """Return whether an output may get a finding.

    Finding an output's line takes a traced run, which a correct model should not pay for.
    """
    if output.is_right or output.relation == "different" or output.joins_along(dim):
        return any(part and part.on_host for part in output.parts)
    is_uniform = set(output.parts) == {output.whole}
    return not (is_uniform and output.whole and output.whole.kind in ("dict", "sequence", "none"))


def _with_spot(experiment: Experiment, split: Split, output: Output) -> Output:
    """Return the output with the line that computed it, or that gave it its layout or its wrong value."""
    tensors = [index for index, part in enumerate(output.parts) if part and part.kind == "tensor"]
    alignment = experiment.alignment(split, tensors[-1]) if tensors else None
    node = alignment.trace.outputs.get(output.path) if alignment else None
    if alignment is None or node is None:
        return replace(output, spot=returning_line(experiment.emulator.module))
    if output.relation in ("joined", "reordered") and output.axis is not None:
        node = alignment.laid_out(node, output.axis)
    elif output.relation not in ("same", "padded", "unknown"):
        node = alignment.root(node)
    return replace(output, spot=node.spot)


def returning_line(module: nn.Module) -> Spot:
    """Return the last return statement of a module's forward, or an empty spot if torch defines it."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None or frames.code_owner(code.co_filename) >= frames.TORCH:
        return Spot()
    returns = [step.offset for step in dis.get_instructions(code) if step.opname.startswith("RETURN_")]
    lines = [
        line for start, stop, line in code.co_lines() if line and any(start <= offset < stop for offset in returns)
    ]
    return Spot(frames.location((code, max(lines, default=code.co_firstlineno))))
