"""Puts the devices' pieces of a tensor together in the order in which the reference has its samples."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import tolerances

MOST_BLOCKS = 16


@dataclass(frozen=True)
class BatchLayout:
    """The rows of a global batch: each rank's number of samples, and which of them, counted rank by rank, is in each
    row.
    """

    sizes: tuple[int, ...] = ()
    order: tuple[int, ...] | None = None  # None: all, as they come


def order_of(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> tuple[int, ...] | None:
    """Return where each of ``ours`` is among ``theirs``, or None if they are not the same samples."""
    places: dict[Hashable, deque[int]] = defaultdict(deque)
    for place, sample in enumerate(theirs):
        places[sample].append(place)
    order = tuple(places[sample].popleft() for sample in ours if places[sample])
    return order if len(order) == len(ours) == len(theirs) else None


def positions(lengths: Sequence[int], layout: BatchLayout, blocks: int = 1) -> Tensor | None:
    """Return the index that puts ``torch.cat(pieces)`` of these lengths in the reference's row order.

    The axis may have several rows for each sample (heads, tokens), and several ``blocks`` of all samples (views).
    Return None if the lengths do not divide into the blocks.
    """
    return _positions(tuple(lengths), layout, blocks)


@lru_cache(maxsize=MOST_BLOCKS)  # each dropout layer of a step asks the same
def _positions(lengths: tuple[int, ...], layout: BatchLayout, blocks: int) -> Tensor | None:
    if any(length % blocks for length in lengths):
        return None
    starts = [0, *accumulate(lengths)]
    pieces = [torch.arange(start, start + length, device="cpu") for start, length in zip(starts, lengths, strict=False)]
    per_sample = lengths[0] // (blocks * layout.sizes[0]) if layout.sizes and layout.sizes[0] else 0
    if layout.order is None or not per_sample or list(lengths) != [blocks * size * per_sample for size in layout.sizes]:
        return torch.cat([piece.view(blocks, len(piece) // blocks) for piece in pieces], 1).flatten()
    whole = torch.cat([piece.view(blocks, len(piece) // (blocks * per_sample), per_sample) for piece in pieces], 1)
    return whole[:, list(layout.order)].flatten()


def best_positions(
    lengths: Sequence[int], layout: BatchLayout, sums: Sequence[Tensor | None], our_sums: Tensor | None
) -> Tensor:
    """Return ``positions`` for the number of blocks that makes the pieces' row sums match the reference's."""
    usual = positions(lengths, layout)
    assert usual is not None
    known = [piece_sums for piece_sums in sums if piece_sums is not None]
    if our_sums is None or [len(piece_sums) for piece_sums in known] != list(lengths) or len(our_sums) != len(usual):
        return usual
    theirs, common = torch.cat(known), math.gcd(*lengths)

    def error(places: Tensor) -> float:
        return float((theirs[places] - our_sums).abs().sum())

    if (usual_error := error(usual)) <= tolerances.SAME_ROW_SUMS * float(our_sums.abs().sum()):
        return usual
    others = [positions(lengths, layout, blocks) for blocks in range(2, MOST_BLOCKS + 1) if not common % blocks]
    # Rows that were routed or sorted have no pattern, and are matched one by one.
    if len(theirs) == len(our_sums):
        matched = theirs.argsort(stable=True)[our_sums.argsort(stable=True).argsort()]
        others += [matched] if error(matched) <= tolerances.SAME_SORTED_ROW_SUMS * float(our_sums.abs().sum()) else []
    good_enough = usual_error * tolerances.BETTER_ROW_ORDER
    return next((places for places in others if places is not None and error(places) < good_enough), usual)


def batch_axis(shapes: Sequence[Sequence[int]], whole: Sequence[int], layout: BatchLayout) -> int | None:
    """Return the axis along which these pieces make up the whole, or None.

    On the other axes they may be shorter, for lack of padding.
    """
    if any(len(shape) != len(whole) for shape in shapes):
        return None
    for axis, size in enumerate(whole):
        places = positions([shape[axis] for shape in shapes], layout)
        fits = all(shape[other] <= whole[other] for shape in shapes for other in range(len(whole)) if other != axis)
        is_split = len(shapes) == 1 or any(shape[axis] != size for shape in shapes) or len(layout.order or ()) == size
        if places is not None and len(places) == size and fits and is_split:
            return axis
    return None


def joined(pieces: Sequence[Tensor], axis: int, places: Tensor, padding: Tensor | None = None) -> Tensor:
    """Return the pieces concatenated along this axis, in the order of ``places``.

    ``padding`` has the result's shape, and gives the values that a shorter piece lacks.
    """
    pieces = [piece.movedim(axis, 0) for piece in pieces]
    if padding is None or all(piece.shape[1:] == padding.movedim(axis, 0).shape[1:] for piece in pieces):
        return torch.cat(pieces)[places].movedim(0, axis).contiguous()
    result, start = padding.detach().to(pieces[0], copy=True), 0
    for piece in pieces:
        rows = ((places >= start) & (places < start + len(piece))).nonzero().flatten()
        corner: Any = (rows, *map(slice, piece.shape[1:]))
        result.movedim(axis, 0)[corner] = piece[places[rows] - start]
        start += len(piece)
    return result


def all_equal(pieces: Sequence[Tensor]) -> bool:
    """Return whether all pieces have the same shape and values."""
    return all(torch.equal(piece, pieces[0]) for piece in pieces[1:])
