"""Finds the tensors that hold data, as opposed to weights and results, and identifies their samples."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dpaudit.compare.events.lines import here
from dpaudit.compare.events.rng import RngDigest
from dpaudit.core import trees
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe import digests


class DataFacts(NamedTuple):
    """What goes on the tape with the data that an operation or a model is given."""

    shapes: tuple[tuple[int, ...], ...]
    rng_digest: RngDigest | None  # of the host's generators, if they have been drawn from since the batch came


def data_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that may hold samples: plain ones with at least one axis, which need no gradient."""
    with private_modes.no_function_modes():
        return [
            tensor
            for tensor in tensors
            if type(tensor) is Tensor
            and private_tensors.has_readable_values(tensor)
            and tensor.ndim
            and not tensor.requires_grad
        ]


def data_key(operation: str, data: Sequence[Tensor]) -> Hashable:
    """Return the tape's key for the data that this operation uses at the current line."""
    return "entry", here(), operation, len(data)


def sample_digests(tensor: Tensor, axis: int = 0) -> list[int]:
    """Return a hash of each sample along this axis."""
    return digests.row_digests([tensor.movedim(axis, 0)], tensor.shape[axis]) if tensor.numel() else []


def tensors_of(value: Any) -> list[Tensor]:
    """Return the distinct tensors anywhere inside a nested value."""
    return list({id(node): node for _, node in trees.inside(value) if isinstance(node, Tensor)}.values())
