"""Measures how the replicas' values for an output relate to the one-device value: joined, summed, averaged or not."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from types import GeneratorType

import torch
from torch import Tensor

from dpaudit.core import tolerances, trees
from dpaudit.core.batch import has_axis, shape_of
from dpaudit.core.numerics import Gap, dense, gap, norm, same_values
from dpaudit.core.paths import KeyPath, root
from dpaudit.dp.emulator.trace import sketch
from dpaudit.dp.evidence import Output, Relation
from dpaudit.dp.structure import MISSING, Slot

Noise = Mapping[KeyPath, Gap]  # how far rounding alone moves each output
EXTREMA: tuple[Relation, ...] = ("max", "min")


def relate(slot: Slot, rows: Sequence[int], dim: int, tolerance: float, noise: Noise) -> Output:
    """Return the slot's output record, with its relation measured. ``rows`` has each replica's number of samples."""
    output = _relate(slot, rows, dim, tolerance, noise)
    return replace(output, is_right=True) if output.relation == "equal" else output


def as_mean_or_sum(slot: Slot, output: Output, rows: Sequence[int], tolerance: float, noise: Gap | None) -> Output:
    """Return an output related anew, once "same", "max" or "min" has turned out to hold only by chance."""
    pieces = [dense(piece).to(slot.whole.device) for piece in slot.pieces]
    return _relate_reductions(output, pieces, dense(slot.whole), rows, tolerance, noise, excluded=EXTREMA)


def _relate(slot: Slot, rows: Sequence[int], dim: int, tolerance: float, noise_by_path: Noise) -> Output:
    output, whole, noise = slot.output, slot.whole, noise_by_path.get(slot.output.path)
    if isinstance(whole, Tensor):
        is_only_chunk = slot.gathered is MISSING and len(slot.pieces) == 1
        is_right = _agree(slot.pieces[0] if is_only_chunk else slot.gathered, whole, tolerance, noise)
        shapes = [part.shape for part in output.parts if part and part.shape is not None]
        if isinstance(slot.gathered, Tensor):
            output = replace(output, is_right=is_right, joined_on=joining_axis(shapes, shape_of(slot.gathered)))
        # A subclass may reduce as it gathers, and then it still matters how the replicas' values combine.
        if is_right and (len(shapes) < 2 or set(shapes) != {shape_of(whole)} or not whole.numel()):
            axis = dim % whole.dim() if has_axis(whole, dim) else None
            return replace(output, relation="equal", axis=axis if output.joined_on is None else output.joined_on)
        if len(shapes) == len(slot.pieces):
            pieces = [dense(piece) for piece in slot.pieces]
            return _relate_tensors(output, pieces, dense(whole), rows, dim, tolerance, noise)
    elif isinstance(whole, list | tuple) and all(isinstance(piece, list | tuple) for piece in slot.pieces):
        lengths = [len(piece) for piece in slot.pieces]
        if lengths != [len(whole)] * len(lengths):
            if same_values(slot.gathered, whole, tolerance):
                return replace(output, relation="equal")
            if sum(lengths) == len(whole):
                items = [item for piece in slot.pieces for item in piece]
                is_right = same_output(items, list(whole), output.path, tolerance, noise_by_path)
                return replace(output, relation="items" if is_right else "different")
            return replace(output, relation="different" if len(set(lengths)) == 1 else "unknown")
    elif isinstance(slot.gathered, dict) and slot.pieces and isinstance(first := slot.pieces[0], dict):
        kept = (type(slot.gathered.get(key)) is not GeneratorType and key in slot.gathered for key in first)
        return replace(output, is_garbled=not all(kept))
    elif output.whole and output.whole.kind not in ("dict", "none") and slot.gathered is not MISSING:
        # An object that gather rebuilt is judged by its tensors, one by one.
        inside = trees.tensors(whole, root())
        rebuilt = type(slot.gathered) is type(whole) and inside.keys() == trees.tensors(slot.gathered, root()).keys()
        if rebuilt and (inside or same_values(slot.gathered, whole, tolerance)):
            return replace(output, relation="equal")
    return output


def same_output(
    actual: object, expected: object, path: KeyPath, tolerance: float, noise: Noise, ignored: Container[KeyPath] = ()
) -> bool:
    """Return whether two values at this path have one structure and, but for the ``ignored`` tensors, equal data."""
    left, right = (trees.tensors(value, path) for value in (actual, expected))
    skeletons = (
        trees.mapped(value, path, lambda _, node: None if isinstance(node, Tensor) else node)
        for value in (actual, expected)
    )
    # Which sample's entry rounding tips over, as in a detector's top boxes, is chance.
    worst = {place.without_positions(): noise[place] for place in sorted(right.keys() & noise, key=noise.__getitem__)}
    noise = {place: worst[key] for place in right if (key := place.without_positions()) in worst}
    return (
        left.keys() == right.keys()
        and same_values(next(skeletons), next(skeletons), tolerance)
        and all(place in ignored or _agree(left[place], right[place], tolerance, noise.get(place)) for place in right)
    )


def _agree(actual: object, expected: Tensor, tolerance: float, noise: Gap | None) -> bool:
    """Return whether a value is a tensor of the expected shape and, within tolerance and noise, the expected values."""
    if not isinstance(actual, Tensor) or shape_of(actual) != shape_of(expected):
        return False
    return gap(actual, expected, tolerance).within(noise)


def joining_axis(pieces: Sequence[Sequence[int]], whole: Sequence[int]) -> int | None:
    """Return the axis along which these shapes add up to the whole one, or None."""
    if any(len(piece) != len(whole) for piece in pieces):
        return None
    differing = {axis for piece in pieces for axis in range(len(whole)) if piece[axis] != whole[axis]}
    if len(differing) != 1:
        return None
    (axis,) = differing
    return axis if sum(piece[axis] for piece in pieces) == whole[axis] else None


def _relate_tensors(
    output: Output,
    pieces: list[Tensor],
    whole: Tensor,
    rows: Sequence[int],
    dim: int,
    tolerance: float,
    noise: Gap | None,
) -> Output:
    """Return the output with the first relation that fits: joined, reordered, same, a reduction, or padded."""
    pieces = [piece.to(whole.device) for piece in pieces]
    axis = joining_axis([piece.shape for piece in pieces], whole.shape)
    if axis is not None:
        joined = torch.cat(pieces, axis)
        difference = gap(joined, whole, tolerance)
        relation: Relation = "joined" if difference.within(noise) else "different"
        if relation == "different" and _interleaved(pieces, whole, axis, rows, tolerance):
            relation = "reordered"
        return replace(output, relation=relation, axis=axis, gap=difference.largest)
    if all(piece.shape == whole.shape for piece in pieces):
        if all(_agree(piece, whole, tolerance, noise) for piece in pieces):
            return replace(output, relation="same", is_zero=not whole.any())
        return _relate_reductions(output, pieces, whole, rows, tolerance, noise)
    for axis in sorted(range(whole.dim()), key=lambda axis: axis != dim):
        if _padded(pieces, whole, axis, tolerance):
            return replace(output, relation="padded", axis=axis)
    return replace(output, relation="different")


def _relate_reductions(
    output: Output,
    pieces: list[Tensor],
    whole: Tensor,
    rows: Sequence[int],
    tolerance: float,
    noise: Gap | None,
    excluded: Sequence[Relation] = (),
) -> Output:
    """Return the output with the reduction over the replicas that gives the one-device value, if one does."""
    stacked, whole = (
        tensor.abs() if tensor.is_complex() else tensor.double() for tensor in (torch.stack(pieces), whole)
    )
    shares = stacked.new_tensor(rows) / max(sum(rows), 1)
    candidates: dict[Relation, Tensor] = {
        "mean": stacked.mean(0),
        "sum": stacked.sum(0),
        "max": stacked.amax(0),
        "min": stacked.amin(0),
    }
    if len(set(rows)) > 1:
        candidates["weighted"] = (stacked.movedim(0, -1) * shares).sum(-1)
    gaps = {relation: gap(value, whole, tolerance) for relation, value in candidates.items()}
    # Among values that are nearly equal, rounding alone can put the largest closer than the mean.
    if gaps["mean"].largest <= tolerance * tolerances.DP_TIE_SHARE:
        excluded = EXTREMA
    gaps = {relation: distance for relation, distance in gaps.items() if relation not in excluded}
    best = min(gaps, key=lambda relation: gaps[relation].largest)
    between = ~(whole < candidates["min"]) & ~(whole > candidates["max"])
    bias = float((candidates["mean"] - whole).abs().max() / whole.abs().max())
    return replace(
        output, relation=best if gaps[best].within(noise) else "reduced", gap=bias, bracketed=bool(between.all())
    )


def _interleaved(pieces: list[Tensor], whole: Tensor, axis: int, rows: Sequence[int], tolerance: float) -> bool:
    """Return whether the rows are right and only their order is not, as when (time, batch) was flattened."""
    size = sum(rows)
    if not size or any(
        piece.shape[axis] * size != whole.shape[axis] * samples for piece, samples in zip(pieces, rows, strict=True)
    ):
        return False
    # The usual order is tried exactly. Sketches cannot tell rows apart that are nearly equal, as a fresh model's are.
    if all(rows) and whole.shape[axis] and not whole.shape[axis] % size:
        by_step = [piece.unflatten(axis, (-1, samples)) for piece, samples in zip(pieces, rows, strict=True)]
        if _agree(torch.cat(by_step, axis + 1).flatten(axis, axis + 1), whole, tolerance, None):
            return True
    joined = torch.cat(pieces, axis)
    # Comparing the norms is quick, and settles most cases.
    if whole.is_floating_point() and not math.isclose(norm([joined]), norm([whole]), rel_tol=tolerance):
        return False
    sketches = sketch(joined), sketch(whole)
    if sketches[0] is None or sketches[1] is None:
        return False
    joined, single = (summary.profiles[axis] for summary in sketches if summary)
    is_out_of_order = gap(joined, single, tolerance).largest > tolerances.DP_REORDERED_GAP
    return is_out_of_order and not gap(joined.sort().values, single.sort().values, tolerance).outliers


def _padded(pieces: list[Tensor], whole: Tensor, axis: int, tolerance: float) -> bool:
    """Return whether each replica's value is the start, or the end, of its samples' rows on one device."""
    if any(piece.dim() != whole.dim() for piece in pieces):
        return False
    sizes = [piece.shape[axis] for piece in pieces]
    others = {piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}
    if sum(sizes) != whole.shape[axis] or whole.shape[:axis] + whole.shape[axis + 1 :] not in others:
        return False
    for piece, share in zip(pieces, whole.split(sizes, axis), strict=True):
        start = share[tuple(slice(size) for size in piece.shape)]
        end = share[tuple(slice(full - size, None) for size, full in zip(piece.shape, share.shape, strict=True))]
        if not any(_agree(piece, corner, tolerance, None) for corner in (start, end)):
            return False
    return True
