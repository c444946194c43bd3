"""Derives other example batches from the user's, in ways that keep them valid inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import trees
from dpaudit.core.batch import Axes, Batch, has_axis, is_list
from dpaudit.core.paths import KeyPath
from dpaudit.core.torch_private.tensors import is_dense


def is_uniform(tensor: Tensor, dim: int) -> bool:
    """Return whether a tensor has at least two slices along ``dim``, and all are equal."""
    if not is_dense(tensor) or not has_axis(tensor, dim) or tensor.shape[dim] < 2:
        return False
    return torch.equal(tensor, tensor.narrow(dim, 0, 1).expand_as(tensor))


def with_distinct_samples(batch: Batch, dim: int) -> Batch | None:
    """Return a batch whose samples differ, or None if they already do.

    Equal samples, as in ``torch.ones``, would hide an operation that mixes them.
    """
    tensors = batch.tensors()
    first = next(iter(tensors), None)
    if first is None or not is_uniform(tensors[first], dim):
        return None
    generator = torch.Generator().manual_seed(0)

    def vary(path: KeyPath, tensor: Tensor) -> Tensor:
        # Later integer inputs are often lengths or masks, with rules of their own.
        if not is_uniform(tensor, dim) or not (path == first or tensor.is_floating_point()):
            return tensor
        noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device)
        if tensor.is_floating_point() or tensor.is_complex():
            is_mask = path != first and tensor.dim() < max(tensors[first].dim(), 3)
            return tensor if is_mask else torch.where(tensor == 0, noise, tensor * (0.1 + 0.9 * noise)).to(tensor.dtype)
        return (noise * (tensor.clamp(min=1) + 1)).to(tensor.dtype) if tensor.dtype != torch.bool else noise < 0.5

    return batch.with_tensors(vary)


def with_other_values(batch: Batch, axes: Axes, size: int) -> Batch:
    """Return a batch with other data in the same shapes."""
    return _rescaled(batch.select(axes, size, [row // 2 for row in range(size)]))


def _rescaled(batch: Batch) -> Batch:
    first = next(iter(batch.tensors()), None)
    return batch.with_tensors(
        lambda path, tensor: tensor * 0.9 if path == first and tensor.is_floating_point() else tensor
    )


def second_input(batch: Batch, axes: Axes, size: int, new_size: int) -> Batch:
    """Return a batch of ``new_size`` samples, in another order and with other values where those stay valid."""
    return _rescaled(batch.select(axes, size, [(size - 1 - row) % size for row in range(new_size)]))


def resized(batch: Batch, axes: Axes, size: int, new_size: int) -> Batch:
    """Return a batch of another size, with samples left out or repeated."""
    return batch.select(axes, size, [row % size for row in range(new_size)])


def per_replica_rows(batch: Batch, dim: int, replicas: int) -> list[KeyPath]:
    """Return the inputs that hold one equal number per replica: the usual way to get a scalar through scatter."""
    return repeated_per_replica(batch, dim, replicas, most=replicas)


def repeated_per_replica(batch: Batch, dim: int, replicas: int, most: float = math.inf) -> list[KeyPath]:
    """Return the inputs after the first, of at most ``most`` elements, that scatter cuts into equal chunks."""
    return [
        path
        for path, tensor in list(batch.scattered().items())[1:]
        if is_dense(tensor) and has_axis(tensor, dim) and tensor.numel() <= most and tensor.shape[dim] % replicas == 0
        if tensor.numel() and is_uniform(tensor.movedim(dim, 0).reshape(replicas, -1), 0)
    ]


def with_chunk_lists_joined(batch: Batch, dim: int, replicas: int) -> Batch | None:
    """Return the batch with each argument that has an entry per replica gathered into one, or None if there is none."""

    def joined(path: KeyPath, node: Any) -> Any:
        if len(path) != 2 or not is_list(node) or len(node) > replicas:
            return node
        first, *others = chunks = [trees.tensors(entry, path) for entry in node]
        if not first or any(other.keys() != first.keys() for other in others):
            return node
        try:
            whole = {place: torch.cat([chunk[place].detach().cpu() for chunk in chunks], dim) for place in first}
        except (RuntimeError, IndexError):
            return node
        return trees.mapped(node[0], path, lambda place, part: whole.get(place, part))

    result = batch.mapped(joined)
    return None if result.tensors().keys() == batch.tensors().keys() else result


def is_table(tensor: Tensor, dim: int, size: int) -> bool:
    """Return whether an input with equal chunks was repeated on purpose: it is no constant, and not per sample."""
    return size > 0 and tensor.shape[dim] % size != 0 and not is_uniform(tensor.flatten(), 0)
