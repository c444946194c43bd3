"""A call's arguments, and selections of samples from them."""

from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dpaudit.core import trees
from dpaudit.core.paths import ARGS, KWARGS, KeyPath
from dpaudit.report.records import TensorRecord

ITEMS: Literal["items"] = "items"

# Where an input has its samples: along an axis, one per entry of a list, or nowhere.
Axis = int | Literal["items"] | None
Axes = Mapping[KeyPath, Axis]


class Batch(NamedTuple):
    """The positional and keyword arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def nodes(self) -> Iterator[tuple[KeyPath, Any]]:
        """Yield every argument and every part of one with its path, parents first."""
        for name, value in zip((ARGS, KWARGS), self, strict=True):
            yield from (entry for entry in trees.walk(value, name) if entry[0] != name)

    def tensors(self) -> dict[KeyPath, torch.Tensor]:
        """Return all tensors by path, also those inside objects."""
        return trees.call_tensors(self.args, self.kwargs)

    def shapes(self) -> dict[KeyPath, tuple[int, ...]]:
        """Return the shape of each tensor by path."""
        return {path: shape_of(tensor) for path, tensor in self.tensors().items()}

    def scattered(self) -> dict[KeyPath, torch.Tensor]:
        """Return the tensors that torch's scatter reaches, by path."""
        opaque_objects = [path for path, node in self.nodes() if not trees.is_container(node) and trees.children(node)]
        return {
            path: tensor
            for path, tensor in self.tensors().items()
            if not any(path.is_within(parent) for parent in opaque_objects)
        }

    def size(self, dim: int) -> int:
        """Return the length along ``dim`` of the first scattered tensor that has this axis, or 0."""
        return next((tensor.size(dim) for tensor in self.scattered().values() if has_axis(tensor, dim)), 0)

    def head(self, dim: int, count: int) -> "Batch":
        """Return the first samples, taking ``dim`` for the batch axis of every input whose length allows it."""
        size = self.size(dim)
        tensors = self.scattered().items()
        axes = {
            path: dim for path, tensor in tensors if size and has_axis(tensor, dim) and tensor.size(dim) % size == 0
        }
        return self.select(axes, size, range(count))

    def mapped(self, change: Callable[[KeyPath, Any], Any]) -> "Batch":
        """Return the batch with ``change(path, node)`` applied from the top down."""
        return Batch(trees.mapped(self.args, ARGS, change), dict(trees.mapped(self.kwargs, KWARGS, change)))

    def with_tensors(self, change: Callable[[KeyPath, torch.Tensor], Any]) -> "Batch":
        """Return the batch with each tensor replaced by ``change(path, tensor)``."""
        return self.mapped(lambda path, node: change(path, node) if isinstance(node, torch.Tensor) else node)

    def select(self, axes: Axes, size: int, rows: Sequence[int]) -> "Batch":
        """Return the samples ``rows`` out of ``size``.

        An axis whose length is a multiple of ``size`` has several rows for each sample.
        """

        def pick(path: KeyPath, node: Any) -> Any:
            axis = axes.get(path)
            if axis is None:
                return node
            if axis == ITEMS:
                return type(node)([node[row] for row in rows])
            rows_per_sample = node.shape[axis] // size if size else 0
            if isinstance(rows, range):
                index: Any = slice(rows.start * rows_per_sample, rows.stop * rows_per_sample)
            else:
                index = [row * rows_per_sample + offset for row in rows for offset in range(rows_per_sample)]
            return node[(slice(None),) * (axis % node.ndim) + (index,)]

        return self.mapped(pick)


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the shape as a tuple. A nested tensor counts as padded."""
    return tuple((torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor).shape)


def tensor_records(tensors: Mapping[KeyPath, torch.Tensor], most: int | None = None) -> tuple[TensorRecord, ...]:
    """Return the report's records for at most ``most`` tensors that are not split."""
    return tuple(
        TensorRecord(str(path), None if tensor.is_nested else tuple(tensor.shape), trees.dtype_name(tensor))
        for path, tensor in islice(tensors.items(), most)
    )


def is_array(value: Any) -> bool:
    """Return whether the value is a tensor or a NumPy array."""
    return isinstance(value, torch.Tensor | np.ndarray)


def is_list(value: Any) -> bool:
    """Return whether the value is a sequence that could hold one entry per sample."""
    return type(value) in (list, tuple, deque, UserList) and len(value) > 1


def has_axis(array: Any, axis: int) -> bool:
    """Return whether ``axis``, which may be negative, exists in the array."""
    return -array.ndim <= axis < array.ndim


def chunk_rows(size: int, replicas: int) -> list[range]:
    """Return the rows that ``torch.chunk`` gives each replica; one empty range for an empty batch."""
    step = max(-(-size // replicas), 1)
    return [range(start, min(start + step, size)) for start in range(0, max(size, 1), step)]
