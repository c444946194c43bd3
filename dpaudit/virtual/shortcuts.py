"""Speeds up replicas with large weights, by copy-on-write copies and sparse gradients for embeddings.

Real GPUs handle their copies side by side, where one CPU would copy and sum each in turn.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private import tensors as private_tensors

_LARGE = 2**14  # elements


def _is_large_weight(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.layout is torch.strided and tensor.numel() > _LARGE


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """Return a copy-on-write copy of a large weight, or None if the tensor is small or cannot be copied so."""
    if _is_large_weight(tensor):
        with suppress(RuntimeError):  # shared and mapped memory cannot be lent
            return private_tensors.lazy_clone(tensor.detach())
    return None


class _Table(torch.autograd.Function):
    """An identity on an embedding table, whose backward makes the replicas' summed sparse gradients dense."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.looked_up = False
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to_dense() if ctx.looked_up else grad


def as_table(tensor: Tensor) -> Tensor:
    """Return a large matrix behind a ``_Table``, and any other tensor as it is."""
    return _Table.apply(tensor) if _is_large_weight(tensor) and tensor.dim() == 2 else tensor


def sparse_for_replica(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for ``F.embedding``, with ``sparse=True`` if the table is a replica's large weight."""
    is_copy = hasattr(args[1].grad_fn, "is_broadcast") and _is_large_weight(args[1])
    return {**kwargs, "sparse": True} if is_copy and not kwargs["scale_grad_by_freq"] else kwargs


def sparse_lookup(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for ``F.embedding``, with ``sparse=True`` if the gradient will pass through a ``_Table``."""
    weight = args[1]
    if kwargs["sparse"] or (sparse := sparse_for_replica(args, kwargs)) is kwargs:
        return kwargs
    table = weight.grad_fn.next_functions[weight.output_nr][0]
    if not hasattr(table, "looked_up"):
        return kwargs
    table.looked_up = True
    return sparse
