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
            return Joined(versions.whole)
        try:
            return Joined(_with_ranks_draws(versions, layout))
        except _Unjoinable:
            return Joined(versions.whole, is_exact=False)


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
