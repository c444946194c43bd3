"""Derives other example batches from the user's, in ways that keep them valid inputs."""

import torch
from torch import Tensor

from dpaudit.core.batch import Axes, Batch, has_axis
from dpaudit.core.paths import KeyPath


def is_uniform(tensor: Tensor, dim: int) -> bool:
    """Return whether a tensor has at least two slices along ``dim``, and all are equal."""
    if tensor.layout != torch.strided or tensor.is_nested or not has_axis(tensor, dim) or tensor.shape[dim] < 2:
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
    changed = batch.select(axes, size, [row // 2 for row in range(size)])
    first = next(iter(changed.tensors()), None)
    return changed.with_tensors(
        lambda path, tensor: tensor * 0.9 if path == first and tensor.is_floating_point() else tensor
    )


def resized(batch: Batch, axes: Axes, size: int, new_size: int) -> Batch:
    """Return a batch of another size, with samples left out or repeated."""
    return batch.select(axes, size, [row % size for row in range(new_size)])


def per_replica_rows(batch: Batch, dim: int, replicas: int) -> list[KeyPath]:
    """Return the inputs that hold one equal number per replica: the usual way to get a scalar through scatter."""
    later = list(batch.scattered().items())[1:]
    return [path for path, tensor in later if tensor.numel() == replicas and is_uniform(tensor, dim)]
