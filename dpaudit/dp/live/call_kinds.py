"""Tells calls apart, cheaply and without reading any tensor's values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dpaudit.core import trees
from dpaudit.core.batch import Batch, chunk_rows, has_axis


def signature(value: Any, shapes: bool = True, depth: int = 0) -> object:
    """Return a hashable summary of a value's structure and dtypes, with its shapes and flags if ``shapes``.

    This runs on every call.
    """
    if isinstance(value, Tensor):
        return (value.shape if shapes and not value.is_nested else value.dim()), value.dtype
    if depth < trees.MAX_DEPTH // 8:
        if isinstance(value, (tuple, list)):
            return tuple([signature(item, shapes, depth + 1) for item in value])
        if isinstance(value, (dict, Mapping)):
            return tuple([(key, signature(item, shapes, depth + 1)) for key, item in value.items()])
        if dataclasses.is_dataclass(value):
            return tuple([signature(item, shapes, depth + 1) for _, item in trees.children(value)])
    return value if shapes and isinstance(value, bool) else type(value)


def kind_of(batch: Batch, replicas: int, dim: int) -> object:
    """Return a key of what decides whether a call can go wrong in a new way.

    That is its structure, flags, dtypes, and how evenly it is cut. Lengths along other axes do not count.
    """

    def cut(length: int) -> object:
        rows = chunk_rows(length, replicas)
        return len(rows), len(rows[0]) == len(rows[-1]), len(rows[-1]) == 1

    def feature(node: Any) -> object:
        if not isinstance(node, Tensor):
            return node if isinstance(node, bool) else type(node)
        return node.dim(), node.dtype, cut(node.size(dim)) if has_axis(node, dim) else None

    # Entries of an argument count once, so that the length of a per-sample list does not matter.
    return frozenset((path.without_positions(), feature(node)) for path, node in batch.nodes())
