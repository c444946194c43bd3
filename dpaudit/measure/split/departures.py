"""Names what goes wrong inside a replica that was given the right chunk, and the place of each output."""

import dis
import inspect
import operator
from dataclasses import replace
from typing import Any

from torch import nn

from dpaudit.measure.split.batch_axes import could_be_share, first_fault
from dpaudit.measure.split.trial import Attempt, Trial
from dpaudit.rules.split.evidence import Departure, DepartureKind, Output, Spot
from dpaudit.run import frames

_MOST_OUTPUTS = 8
_NUMBER_ROWS = ("nonzero", "argwhere", "arange")


def _departure(attempt: Attempt, kind: DepartureKind, index: int, spot: Spot, **details: Any) -> Departure:
    failure = attempt.run.pieces[index].failure
    return Departure(kind, spot, index, len(attempt.rows[index]), attempt.size, failure=failure, **details)


def fault_spot(trial: Trial, attempt: Attempt) -> Spot:
    if fault := first_fault(trial, attempt):
        return fault.spot
    return attempt.run.failure.spot if attempt.run.failure else Spot()


def only_in_replica(trial: Trial, attempt: Attempt) -> Departure | None:
    """If the model itself handles the failing chunk in another way than its replica did."""
    index = attempt.failing()
    piece = attempt.run.pieces[index]
    plain = trial.lab.parts([piece.inputs], replace(trial.setup, no_replicas=True)).pieces[0]
    if plain.failure or trial.same_outcome([piece], [plain]):
        return None
    return _departure(attempt, "replica", index, fault_spot(trial, attempt))


def squeezed(trial: Trial, attempt: Attempt) -> Departure | None:
    """If only chunks of one sample go wrong, and a larger chunk with the same sample does not."""
    crashed = [index for index, piece in enumerate(attempt.run.pieces) if piece.failure]
    failing = crashed or attempt.wrong or [index for index, rows in enumerate(attempt.rows) if len(rows) == 1]
    if attempt.size < 2 or not attempt.axes or not failing or any(len(attempt.rows[i]) != 1 for i in failing):
        return None
    index = failing[0]
    row = attempt.rows[index][0]
    # Not the size of the whole batch, which a model with a fixed batch size would accept too.
    larger = [row, (row + 1) % attempt.size, row][: 3 if attempt.size == 2 else 2]
    control = trial.cut(attempt.axes, attempt.size, [larger])
    if control.run.crashed:
        return None
    is_mended = could_be_share(trial, control, all)
    alignment = trial.alignment(attempt, index)
    if (crashed or is_mended) and (node := alignment.lost_axis()):
        return _departure(attempt, "squeeze", index, node.spot, shapes=alignment.shapes(node))
    if crashed and is_mended and not ((filled := trial.filled_with(attempt, [row])) and filled.failure):
        return _departure(attempt, "squeeze", index, fault_spot(trial, attempt))
    return None


def mark_mixed_reductions(trial: Trial, attempt: Attempt) -> None:
    """A loss that no combination recovers is either a plain reduction, or the end of a forward that mixed samples."""
    for at, output in enumerate(attempt.outputs):
        if output.relation == "reduced":
            alignment = trial.alignment(attempt)
            if (node := alignment.trace.outputs.get(output.path)) and alignment.mixing(node):
                attempt.outputs[at] = replace(output, relation="different")


def mark_ragged(attempt: Attempt, dim: int) -> None:
    """Where the replicas' outputs cannot even be joined, that comes before any difference in their values."""
    for at, output in enumerate(attempt.outputs):
        shapes = [part.shape for part in output.parts if part and part.shape]
        whole = output.whole.shape if output.whole else None
        if output.relation == "different" and whole and len(shapes) > 1 and {len(whole)} == set(map(len, shapes)):
            adds_up = [sum(sizes) == full for sizes, full in zip(zip(*shapes, strict=True), whole, strict=True)]
            uneven = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)]
            if -len(whole) <= dim < len(whole) and adds_up[dim] and any(map(operator.gt, uneven, adds_up)):
                attempt.outputs[at] = replace(output, relation="padded", axis=dim % len(whole))


def departures(trial: Trial, attempt: Attempt, independent: bool | None) -> list[Departure]:
    index = attempt.failing()
    alignment = trial.alignment(attempt)
    if attempt.run.crashed:
        if (lost := alignment.lost_axis()) and lost.operation.startswith("squeeze"):
            return [_departure(attempt, "squeeze", index, lost.spot, shapes=alignment.shapes(lost))]
        filled = trial.filled_with(attempt, attempt.rows[index])
        fault = first_fault(trial, attempt)
        # A statistic over the chunk can be what brings a later line down.
        mixed = independent is False and fault is not None and (s := alignment.shapes(fault)) and s[0] == s[1]
        kind: DepartureKind = "data" if filled is None or filled.failure else "mixing" if mixed else "size"
        shapes = fault and alignment.shapes(fault)
        return [_departure(attempt, kind, index, fault_spot(trial, attempt), shapes=shapes)]
    found: dict[object, Departure] = {}
    for output in [output for output in attempt.outputs if output.relation == "different"][:_MOST_OUTPUTS]:
        node = alignment.trace.outputs.get(output.path)
        is_reduction = output.whole in output.parts
        root = node and ((is_reduction and alignment.mixing(node)) or alignment.root(node))
        spot = root.spot if root else returning_line(trial.lab.module)
        numbers_rows = independent is None and root and root.operation in _NUMBER_ROWS
        kind = "size" if independent or numbers_rows else "mixing" if root or independent is False else "data"
        details = {"gap": output.gap, "tolerance": trial.tolerance, "shapes": root and alignment.shapes(root)}
        found.setdefault(spot.location, _departure(attempt, kind, index, spot, path=output.path, **details))
    return list(found.values())


def with_spot(trial: Trial, attempt: Attempt, output: Output) -> Output:
    """The output with the line that made it, or that made it what it is."""
    tensors = [index for index, part in enumerate(output.parts) if part and part.kind == "tensor"]
    alignment = trial.alignment(attempt, tensors[-1]) if tensors else None
    node = alignment.trace.outputs.get(output.path) if alignment else None
    if alignment is None or node is None:
        return replace(output, spot=returning_line(trial.lab.module))
    if output.relation in ("joined", "reordered") and output.axis is not None:
        node = alignment.laid_out(node, output.axis)
    elif output.relation not in ("same", "padded", "unknown"):
        node = alignment.root(node)
    return replace(output, spot=node.spot)


def returning_line(module: nn.Module) -> Spot:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None or frames.standing(code.co_filename) >= frames.TORCH:
        return Spot()
    returns = [step.offset for step in dis.get_instructions(code) if step.opname.startswith("RETURN_")]
    lines = [line for start, stop, line in code.co_lines() if line and any(start <= at < stop for at in returns)]
    return Spot(frames.location((code, max(lines, default=code.co_firstlineno))))
