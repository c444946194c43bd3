"""Lists the ways in which a call's inputs could hold their samples, going by sizes alone."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import axis_spec, trees
from dpaudit.core.batch import ITEMS, Axes, Axis, Batch, has_axis, is_array, is_list, shape_of
from dpaudit.core.paths import KeyPath, root
from dpaudit.dp.splits import Layout


def _options(node: Any, size: int, dim: int) -> tuple[Axis, ...]:
    """Return the axes on which an input could hold ``size`` samples, the likeliest first. None means no batch axis."""
    if not is_array(node):
        arrays = [part for _, part in trees.walk(node, root()) if is_array(part)]
        is_ragged = type(node) is list and len({array.shape[:1] for array in arrays}) > 1
        return (ITEMS, None) if is_ragged or any(size not in array.shape for array in arrays) else (None, ITEMS)
    if isinstance(node, Tensor) and (node.layout != torch.strided or node.is_nested):
        return (None,)
    split_axis = dim % node.ndim if has_axis(node, dim) else None
    exact = sorted((axis for axis in range(node.ndim) if node.shape[axis] == size), key=lambda axis: axis != split_axis)
    several_rows_each = split_axis is not None and node.shape[split_axis] > size and node.shape[split_axis] % size == 0
    return (*exact, None, *([split_axis] if several_rows_each else []))


def candidates(batch: Batch, dim: int, pinned: Axes) -> Iterator[Layout]:
    """Yield the possible layouts, starting with those closest to the likeliest axis for each input.

    The inputs in ``pinned`` keep the axis given there.
    """
    nodes = {path: value for path, value in batch.nodes() if is_array(value) or is_list(value)}
    lengths = []
    for path, node in nodes.items():
        if pinned.get(path) is not None:
            lengths = [len(node) if pinned[path] == ITEMS else node.shape[pinned[path]]]
            break
        if path not in pinned:
            shape = (shape_of(node) if isinstance(node, Tensor) else node.shape) if is_array(node) else (len(node),)
            lengths += [*([shape[dim]] if is_array(node) and has_axis(node, dim) else []), *shape]
    sizes = [size for size in dict.fromkeys(lengths) if size > 1 or size == lengths[0] == 1][:8]

    def groups_for(size: int) -> dict[tuple[KeyPath, tuple[Axis, ...]], list[KeyPath]]:
        # The entries of one list or tuple, such as an LSTM's (h, c), are taken to be alike.
        groups: dict[tuple[KeyPath, tuple[Axis, ...]], list[KeyPath]] = {}
        for path, node in nodes.items():
            if is_array(node) or len(node) == size:
                options = (pinned[path],) if path in pinned else _options(node, size, dim)
                groups.setdefault((path.without_positions(), options), []).append(path)
        return groups

    grouped = {size: groups_for(size) for size in sizes}
    seen = set()
    for deviations in range(5):
        for size, groups in grouped.items():
            for choice in _choices([options for _, options in groups], deviations):
                chosen = {path: axis for axis, paths in zip(choice, groups.values(), strict=True) for path in paths}
                lists = [path for path, axis in chosen.items() if axis == ITEMS]
                axes = {
                    path: axis
                    for path, axis in chosen.items()
                    if not any(path != parent and path.is_within(parent) for parent in lists)
                    if axis is not None or is_array(nodes[path])
                }
                if _treats_entries_unequally(nodes, axes, size):
                    continue
                if size in axis_spec.lengths(batch, axes).values() and (key := (size, *axes.items())) not in seen:
                    seen.add(key)
                    yield Layout(axes, size)


def _treats_entries_unequally(nodes: dict[KeyPath, Any], axes: Axes, size: int) -> bool:
    """Return whether like entries of a list as long as the batch get different axes, as ragged ones may by chance."""
    lists = [path for path, node in nodes.items() if type(node) is list and len(node) == size]
    by_field: dict[object, set[Axis]] = {}
    for path, axis in axes.items():
        if is_array(node := nodes[path]) and any(map(path.is_within, lists)):
            by_field.setdefault((path.without_positions(), node.ndim, node.dtype), set()).add(axis)
    return size > 2 and any(len(chosen) > 1 for chosen in by_field.values())


def _choices(options: list[tuple[Axis, ...]], deviations: int) -> Iterator[list[Axis]]:
    """Yield each way to pick an axis per group in which this many groups do not get their likeliest one."""
    if deviations == 1:  # the same axis for all groups counts as a single deviation
        for axis in range(5):
            yield [axis if axis in axes else axes[0] for axes in options]
    free = [index for index, axes in reversed(list(enumerate(options))) if len(axes) > 1]
    for places in combinations(free, deviations):
        for picks in product(*(options[index][1:] for index in places)):
            picked = dict(zip(places, picks, strict=True))
            yield [picked.get(index, axes[0]) for index, axes in enumerate(options)]
