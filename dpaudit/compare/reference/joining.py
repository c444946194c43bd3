"""Concatenates the ranks' batches into one, whatever their nesting of tensors, arrays, lists and dicts."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpaudit.compare.reference import row_order
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.core import numerics, trees
from dpaudit.core.paths import KeyPath, root
from dpaudit.observe.loaders import columns


class Joined(NamedTuple):
    """A global batch. Unless it ``is_exact``, a step that differs on it proves nothing."""

    value: Any
    is_exact: bool = True
    layout: BatchLayout | None = None  # if the script's ``collate_fn`` has put the samples in another order


def rows_in(batch: Any) -> int:
    """Return the number of samples in a batch, by its first column."""
    return next(map(len, columns(batch)), 0)


def moved_to_gpu(batch: Any, paths: frozenset[KeyPath]) -> Any:
    """Return the batch with the tensors at these paths on the GPU."""
    return trees.mapped(batch, root(), lambda path, node: node.cuda() if path in paths else node) if paths else batch


def is_padded(pieces: Sequence[Any], whole: Any) -> bool:
    """Return whether a part of the global batch is larger than a rank's along more axes than that of the samples."""
    shapes = {path: node.shape for path, node in trees.inside(whole) if is_numeric(node)}
    parts = (
        (node.shape, shapes.get(path, ())) for piece in pieces for path, node in trees.inside(piece) if is_numeric(node)
    )
    return any(len(part) == len(shape) and sum(map(operator.lt, part, shape)) > 1 for part, shape in parts)


def is_numeric(value: Any) -> bool:
    """Return whether this is a tensor or an array of numbers, with at least one axis."""
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return (is_array or isinstance(value, Tensor)) and value.ndim > 0


def in_order(pieces: Sequence[Sequence[Any]], layout: BatchLayout) -> list[Any]:
    """Return the items of the ranks' lists in the order of the global batch."""
    items = [item for piece in pieces for item in piece]
    return [items[index] for index in layout.order or range(len(items))]


def concatenated(pieces: Sequence[Any], layout: BatchLayout) -> Joined:
    """Return the ranks' batches as one. It is exact if each part has a row for each sample, or is the same on all.

    Raises RuntimeError, ValueError or a LookupError if their shapes or fields do not fit together.
    """
    first = pieces[0]
    if is_numeric(first):
        tensors = [torch.as_tensor(piece) for piece in pieces]
        lengths = [tuple(tensor.shape[axis] for tensor in tensors) for axis in range(first.ndim)]
        if not (is_by_sample := layout.sizes in lengths) and row_order.all_equal(tensors):
            return Joined(first)
        axis = lengths.index(layout.sizes) if is_by_sample else 0
        whole = row_order.joined(tensors, axis, row_order.best_positions(lengths[axis], layout, (), None))
        return Joined(whole.numpy() if isinstance(first, np.ndarray) else whole, is_by_sample)
    if isinstance(first, list | tuple | np.ndarray) and _has_samples(pieces, layout):
        items = in_order(pieces, layout)
        return Joined(np.array(items) if isinstance(first, np.ndarray) else type(first)(items))
    parts = [dict(trees.children(piece)) for piece in pieces]
    if not parts[0]:
        return Joined(first, all(numerics.same_values(piece, first, 0) for piece in pieces))
    fields = {key: concatenated([part[key] for part in parts], layout) for key in parts[0]}
    whole = trees.rebuilt(first, {key: field.value for key, field in fields.items()})
    return Joined(whole, all(field.is_exact for field in fields.values()))


def _has_samples(pieces: Sequence[Any], layout: BatchLayout) -> bool:
    """Return whether these lists have an item for each sample, rather than for each field."""
    if getattr(pieces[0], "ndim", 1) == 0 or tuple(map(len, pieces)) != layout.sizes or hasattr(pieces[0], "_fields"):
        return False
    return all(len(column) != layout.sizes[0] or column is pieces[0] for column in columns(pieces[0]))
