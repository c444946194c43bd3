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
    shapes: tuple[tuple[int, ...], ...]
    rng_digest: RngDigest | None  # of the host's generators, if they have been drawn from since the batch came


def data_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    with private_modes.no_function_modes():
        return [
            t
            for t in tensors
            if type(t) is Tensor and private_tensors.has_readable_values(t) and t.ndim and not t.requires_grad
        ]


def data_key(operation: str, data: Sequence[Tensor]) -> Hashable:
    return "entry", here(), operation, len(data)


def sample_digests(tensor: Tensor, axis: int = 0) -> list[int]:
    return digests.row_digests([tensor.movedim(axis, 0)], tensor.shape[axis]) if tensor.numel() else []


def tensors_of(value: Any) -> list[Tensor]:
    return list({id(node): node for _, node in trees.inside(value) if isinstance(node, Tensor)}.values())
