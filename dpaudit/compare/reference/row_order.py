"""Puts the devices' pieces of a tensor together in the order in which the reference has its samples."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import tolerances

MOST_BLOCKS = 16


@dataclass(frozen=True)
class BatchLayout:
    """A global batch: each rank's number of samples, and which of all those, counted rank by rank, is in each row."""

    sizes: tuple[int, ...] = ()
    order: tuple[int, ...] | None = None  # None: all, as they come


def order_of(own: Sequence[Hashable], theirs: Sequence[Hashable]) -> tuple[int, ...] | None:
    """Where each of ``own`` is among ``theirs``, if both are the same samples."""
    places: dict[Hashable, deque[int]] = defaultdict(deque)
    for at, sample in enumerate(theirs):
        places[sample].append(at)
    order = tuple(places[sample].popleft() for sample in own if places[sample])
    return order if len(order) == len(own) == len(theirs) else None


def positions(lengths: Sequence[int], rows: BatchLayout, blocks: int = 1) -> Tensor | None:
    """For each place along the reference's axis, the place along the pieces laid end to end.

    The axis may have several places for each sample (heads, tokens), and several ``blocks`` of all samples (views).
    """
    if any(length % blocks for length in lengths):
        return None
    starts = [0, *accumulate(lengths)]
    pieces = [torch.arange(start, start + n, device="cpu") for start, n in zip(starts, lengths, strict=False)]
    each = lengths[0] // (blocks * rows.sizes[0]) if rows.sizes and rows.sizes[0] else 0
    if rows.order is None or not each or list(lengths) != [blocks * size * each for size in rows.sizes]:
        return torch.cat([piece.view(blocks, len(piece) // blocks) for piece in pieces], 1).flatten()
    whole = torch.cat([piece.view(blocks, len(piece) // (blocks * each), each) for piece in pieces], 1)
    return whole[:, list(rows.order)].flatten()


def best_positions(
    lengths: Sequence[int], rows: BatchLayout, marks: Sequence[Tensor | None], own: Tensor | None
) -> Tensor:
    """As ``positions``, with the number of blocks that makes the pieces' marks, one for each place, match our own."""
    usual = positions(lengths, rows)
    assert usual is not None
    known = [mark for mark in marks if mark is not None]
    if own is None or [len(mark) for mark in known] != list(lengths) or len(own) != len(usual):
        return usual
    theirs, common = torch.cat(known), math.gcd(*lengths)

    def error(places: Tensor) -> float:
        return float((theirs[places] - own).abs().sum())

    if (usual_error := error(usual)) <= tolerances.SAME_ROW_SUMS * float(own.abs().sum()):
        return usual
    others = [positions(lengths, rows, blocks) for blocks in range(2, MOST_BLOCKS + 1) if not common % blocks]
    # BatchLayout that were routed or sorted have no pattern, and are matched one by one.
    if len(theirs) == len(own):
        matched = theirs.argsort(stable=True)[own.argsort(stable=True).argsort()]
        others += [matched] if error(matched) <= tolerances.SAME_SORTED_ROW_SUMS * float(own.abs().sum()) else []
    good_enough = usual_error * tolerances.BETTER_ROW_ORDER
    return next((places for places in others if places is not None and error(places) < good_enough), usual)


def batch_axis(shapes: Sequence[Sequence[int]], whole: Sequence[int], rows: BatchLayout) -> int | None:
    """The axis along which these pieces make up the whole. On the others they may be shorter, as padding is."""
    if any(len(shape) != len(whole) for shape in shapes):
        return None
    for axis, size in enumerate(whole):
        places = positions([shape[axis] for shape in shapes], rows)
        fits = all(shape[at] <= whole[at] for shape in shapes for at in range(len(whole)) if at != axis)
        is_split = len(shapes) == 1 or any(shape[axis] != size for shape in shapes) or len(rows.order or ()) == size
        if places is not None and len(places) == size and fits and is_split:
            return axis
    return None


def joined(pieces: Sequence[Tensor], axis: int, places: Tensor, padding: Tensor | None = None) -> Tensor:
    """``padding`` has the result's shape, and gives the values that a shorter piece lacks."""
    pieces = [piece.movedim(axis, 0) for piece in pieces]
    if padding is None or all(piece.shape[1:] == padding.movedim(axis, 0).shape[1:] for piece in pieces):
        return torch.cat(pieces)[places].movedim(0, axis).contiguous()
    result, start = padding.detach().to(pieces[0], copy=True), 0
    for piece in pieces:
        mine = ((places >= start) & (places < start + len(piece))).nonzero().flatten()
        corner: Any = (mine, *map(slice, piece.shape[1:]))
        result.movedim(axis, 0)[corner] = piece[places[mine] - start]
        start += len(piece)
    return result


def all_equal(pieces: Sequence[Tensor]) -> bool:
    return all(torch.equal(piece, pieces[0]) for piece in pieces[1:])
