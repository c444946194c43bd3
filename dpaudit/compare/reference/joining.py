"""Concatenates the ranks' batches into one, whatever their nesting of tensors, arrays, lists and dicts."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.compare.reference import row_order
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.core import trees
from dpaudit.core.paths import KeyPath, root
from dpaudit.observe.loaders import columns


def rows_in(batch: Any) -> int:
    """Return the number of samples in a batch, by its first column."""
    return next(map(len, columns(batch)), 0)


def moved_to_gpu(batch: Any, paths: frozenset[KeyPath]) -> Any:
    """Return the batch with the tensors at these paths on the GPU."""
    return trees.mapped(batch, root(), lambda path, node: node.cuda() if path in paths else node) if paths else batch


def merged(pieces: list[Any], whole: Any, layout: BatchLayout) -> Any:
    """Return the ranks' pieces as one batch.

    ``whole`` is a batch of the right shapes and padding but with other random values, or None if there is none.
    """
    first = pieces[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
        form = None if whole is None else torch.as_tensor(whole)
        return merged([torch.as_tensor(piece) for piece in pieces], form, layout).numpy()
    if isinstance(first, Tensor) and first.ndim:
        shapes = [piece.shape for piece in pieces]
        if whole is not None:
            axis = row_order.batch_axis(shapes, whole.shape, layout)
        else:
            axes = range(first.ndim)
            axis = next((index for index in axes if tuple(shape[index] for shape in shapes) == layout.sizes), None)
        if axis is None and row_order.all_equal(pieces):
            return first if whole is None else whole
        places = row_order.best_positions([shape[axis or 0] for shape in shapes], layout, (), None)
        return row_order.joined(pieces, axis or 0, places, None if axis is None else whole)
    if isinstance(first, list | tuple | np.ndarray) and _has_samples(pieces, whole, layout):
        items = [item for piece in pieces for item in piece]
        items = [items[index] for index in layout.order or range(len(items))]
        return np.array(items) if isinstance(first, np.ndarray) else type(first)(items)
    parts, forms = [dict(trees.children(piece)) for piece in pieces], dict(trees.children(whole))
    if not parts[0]:
        return first if whole is None else whole
    return trees.rebuilt(
        first, {key: merged([part[key] for part in parts], forms.get(key), layout) for key in parts[0]}
    )


def _has_samples(pieces: list[Any], whole: Any, layout: BatchLayout) -> bool:
    """Return whether these lists have an item for each sample, rather than for each field."""
    if tuple(map(len, pieces)) != layout.sizes or hasattr(pieces[0], "_fields"):
        return False
    if isinstance(whole, Sized):
        return len(whole) != len(pieces[0]) or len(layout.order or ()) == len(whole)
    return all(len(column) != layout.sizes[0] or column is pieces[0] for column in columns(pieces[0]))


def with_guessed_padding(pieces: list[Any]) -> Any:
    """Return a batch of the global shapes, filled with what seems to pad each tensor at its end."""
    first = pieces[0]
    if isinstance(first, Tensor) and first.ndim:
        shape = sum(map(len, pieces)), *map(max, zip(*(piece.shape[1:] for piece in pieces), strict=True))
        tails = torch.cat([piece.reshape(len(piece), -1)[:, -3:].flatten() for piece in pieces])
        # Padding is seldom larger than the data: 0, -100, or one of the first tokens.
        return first.new_full(shape, tails.min().item() if not first.is_floating_point() else 0)
    parts = [dict(trees.children(piece)) for piece in pieces]
    if not parts[0] or not columns(first):
        return first
    return trees.rebuilt(first, {key: with_guessed_padding([part[key] for part in parts]) for key in parts[0]})
