"""Collates the ranks' samples into a global batch with the script's own ``collate_fn``, and checks the result.

Only that function knows how to pad a larger batch and to number its samples. It is trusted if each rank's own samples
give back that rank's batch. If it draws random numbers, as for masking, what it draws is taken from the ranks' rows.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpaudit.compare.events.rng import HostRngState
from dpaudit.compare.events.samples import Samples
from dpaudit.compare.reference import row_order
from dpaudit.compare.reference.joining import Joined, in_order, is_numeric
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.core import numerics, trees
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe import digests

Collate = Callable[[Sequence[int]], Any]  # makes a batch of these samples, which are counted rank by rank


class _Unjoinable(Exception):
    """A part of the batch is random, and the ranks' values have no place in the global one."""


class _Versions(NamedTuple):
    """One part of a batch: as the ranks had it, as their samples gave it again, and twice in the global batch."""

    pieces: Sequence[Any]
    again: Sequence[Any]
    whole: Any
    whole_again: Any

    @property
    def is_repeatable(self) -> bool:
        pairs = zip([*self.pieces, self.whole], [*self.again, self.whole_again], strict=True)
        return all(numerics.same_values(first, second, 0) for first, second in pairs)

    def children(self) -> dict[Any, "_Versions"]:
        """Return the versions of each field."""
        pieces, again = ([dict(trees.children(node)) for node in nodes] for nodes in (self.pieces, self.again))
        whole, whole_again = dict(trees.children(self.whole)), dict(trees.children(self.whole_again))
        if any(fields.keys() != whole.keys() for fields in (*pieces, *again, whole_again)):
            raise _Unjoinable
        return {
            key: _Versions([part[key] for part in pieces], [part[key] for part in again], whole[key], whole_again[key])
            for key in whole
        }


def from_samples(collate_fn: Callable[[list[Any]], Any], samples: Sequence[Samples]) -> Collate:
    """Return the function that collates fresh copies of some of the ranks' samples."""

    def collate(rows: Sequence[int]) -> Any:
        pool = [sample for kept in samples for sample in kept.load()]
        return collate_fn([pool[row] for row in rows])

    return collate


def rows_of_ranks(sizes: Sequence[int]) -> list[range]:
    """Return each rank's rows in the global batch."""
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def rng_digest() -> object:
    """Return a value that changes whenever torch's, Python's or NumPy's global generator is drawn from."""
    with private_dispatcher.unobserved():
        return HostRngState().digest, torch.get_rng_state().numpy().tobytes()


def collated(collate: Collate, pieces: Sequence[Any], layout: BatchLayout) -> Joined:
    """Return the global batch, and whether it provably holds the ranks' work. Errors of ``collate`` pass through."""
    rows, before = layout.order or range(sum(layout.sizes)), rng_digest()
    again = [collate(rank_rows) for rank_rows in rows_of_ranks(layout.sizes)]
    versions = _Versions(pieces, again, collate(rows), collate(rows))
    has_drawn = rng_digest() != before
    with private_dispatcher.unobserved():
        if not has_drawn and versions.is_repeatable:
            return Joined(versions.whole, layout=_reordered(pieces, versions.whole, layout))
        try:
            return Joined(_with_ranks_draws(versions, layout))
        except _Unjoinable:
            return Joined(versions.whole, is_exact=False)


def _reordered(pieces: Sequence[Any], whole: Any, layout: BatchLayout) -> BatchLayout | None:
    """Return the layout of a global batch whose rows were moved in collating, as by sorting them by length, or None.

    A row is recognised by all fields that hold the same rows as the ranks' do.
    """
    fields = [dict(trees.inside(batch)) for batch in (*pieces, whole)]
    ours, theirs = [], []
    for path in fields[-1]:
        parts = [batch.get(path) for batch in fields]
        if all(map(is_numeric, parts)) and (rows := _row_digests(parts, (*layout.sizes, sum(layout.sizes)))):
            of_ranks, of_whole = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            if row_order.order_of(of_whole, of_ranks):
                ours.append(of_whole)
                theirs.append(of_ranks)
    our_rows, their_rows = list(zip(*ours, strict=True)), list(zip(*theirs, strict=True))
    if not our_rows or our_rows == [their_rows[row] for row in layout.order or range(len(their_rows))]:
        return None
    order = row_order.order_of(our_rows, their_rows)
    return BatchLayout(layout.sizes, order) if order else None


def _row_digests(parts: Sequence[Any], sizes: tuple[int, ...]) -> list[int]:
    """Return a checksum of each row of these tensors or arrays, or [] if no axis has these numbers of rows.

    All are first cut to the smallest shape, so that padding at the end does not count.
    """
    if len({part.ndim for part in parts}) > 1 or not all(
        isinstance(part, np.ndarray) or private_tensors.has_readable_values(part) for part in parts
    ):
        return []
    lengths = list(zip(*(part.shape for part in parts), strict=True))
    if sizes not in lengths:
        return []
    axis, corner = lengths.index(sizes), [slice(min(along)) for along in lengths]
    return [
        digests.digest(part[(*corner[:axis], slice(row, row + 1), *corner[axis + 1 :])])
        for part in parts
        for row in range(part.shape[axis])
    ]


def _with_ranks_draws(versions: _Versions, layout: BatchLayout) -> Any:
    """Return this part of the global batch, with the ranks' values wherever they are random."""
    pieces, whole = versions.pieces, versions.whole
    if is_numeric(whole) and all(map(is_numeric, pieces)):
        tensors, form = [torch.as_tensor(piece) for piece in pieces], torch.as_tensor(whole)
        # A coin may fall alike in all versions. Integers may number the samples, and padding is no rank's.
        is_plain = form.is_floating_point() and all(tensor.shape[1:] == form.shape[1:] for tensor in tensors)
        if not (is_plain and tuple(map(len, tensors)) == layout.sizes) and versions.is_repeatable:
            return whole
        rows = _joined_rows(tensors, form, layout)
        return rows.numpy() if isinstance(whole, np.ndarray) else rows
    if isinstance(whole, list | tuple) and tuple(map(len, pieces)) == layout.sizes and len(whole) != len(pieces[0]):
        return whole if versions.is_repeatable else type(whole)(in_order(pieces, layout))
    if trees.children(whole):
        fields = versions.children().items()
        return trees.rebuilt(whole, {key: _with_ranks_draws(field, layout) for key, field in fields})
    if versions.is_repeatable:
        return whole
    if all(numerics.same_values(piece, pieces[0], 0) for piece in pieces):
        return pieces[0]
    raise _Unjoinable


def _joined_rows(pieces: Sequence[Tensor], whole: Tensor, layout: BatchLayout) -> Tensor:
    """Return the ranks' rows in the shape and with the padding of ``whole``."""
    axis = row_order.batch_axis([piece.shape for piece in pieces], whole.shape, layout)
    if axis is None or tuple(piece.shape[axis] for piece in pieces) != layout.sizes:
        raise _Unjoinable
    if whole.ndim == 1 and not whole.is_floating_point() and whole.max() >= max(layout.sizes) > max(map(max, pieces)):
        raise _Unjoinable  # it holds places in the batch, as mixup's partners are
    places = row_order.best_positions(layout.sizes, layout, (), None)
    filled = [torch.zeros_like(piece, dtype=torch.bool) for piece in pieces]
    is_padding = row_order.joined(filled, axis, places, torch.ones_like(whole, dtype=torch.bool))
    if len(whole[is_padding].unique()) > 1:
        raise _Unjoinable  # it is not padded at the end
    return row_order.joined(pieces, axis, places, whole)
