"""Records a forward's operations as a graph, with a small sketch of each result in place of the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core import frames, trees
from dpaudit.core.paths import KeyPath, root
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.tolerances import HUGE
from dpaudit.core.torch_private.modes import no_autocast
from dpaudit.core.torch_private.operator_tables import UNINITIALIZED
from dpaudit.dp.evidence import Spot
from dpaudit.report.records import Shape

_SMALL = 1024  # elements
WEIGHTS = root("weights")  # among a node's sources, beside the paths of inputs


@dataclass(frozen=True)
class Sketch:
    """A summary of a tensor. For each axis it has a profile: the dot product of each slice with a fixed random vector.

    Equal slices give equal numbers, so a chunk can be found in the whole batch without keeping either.
    """

    shape: Shape
    profiles: tuple[Tensor, ...]
    rms: float


@lru_cache(maxsize=64)
def _weights(length: int, device: torch.device) -> Tensor:
    """Return the fixed random vector of this length."""
    return torch.randn(length, generator=torch.Generator().manual_seed(length), device="cpu", dtype=torch.float32).to(
        device
    )


def sketch(tensor: Tensor) -> Sketch | None:
    """Return a tensor's sketch, or None if it is empty, sparse, nested or quantized."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return None
    with no_autocast():
        values = tensor.detach()
        values = (values.abs() if values.is_complex() else values).float()
        norm = float(torch.linalg.vector_norm(values))
        if not norm < HUGE**2:  # a mask's fill value would drown the rest
            values = torch.where(values.abs() < HUGE, values, 1.0)
            norm = float(torch.linalg.vector_norm(values))
        profiles = []
        while values.dim() > 1:
            rows = values.reshape(-1, values.shape[-1])
            profiles.append(torch.mv(rows.T, _weights(len(rows), rows.device)))
            values = torch.mv(rows, _weights(rows.shape[1], rows.device)).view(values.shape[:-1])
        profiles.append(values.reshape(-1).clone())
    return Sketch(tuple(tensor.shape), tuple(reversed(profiles)), norm / tensor.numel() ** 0.5)


@dataclass(frozen=True, eq=False)
class Node:
    """One result of one operation."""

    number: int
    operation: str
    site: frames.Site
    module: str | None
    position: int  # among the operation's results
    parents: tuple["Node", ...]
    operands: tuple[frozenset[KeyPath], ...]  # the sources of each
    sources: frozenset[KeyPath]
    value_sources: frozenset[KeyPath]  # those whose values count, and not only their shape, dtype or device
    takes_indices: bool
    is_float: bool
    value: Tensor | Sketch | None  # a small result is kept as it is, since few are ever looked at

    @cached_property
    def sketch(self) -> Sketch | None:
        return sketch(self.value) if isinstance(self.value, Tensor) else self.value

    @property
    def key(self) -> tuple[Any, ...]:
        """The identity of the operation across runs: its name, line, module and result number."""
        return self.operation, self.site, self.module, self.position

    @property
    def spot(self) -> Spot:
        return Spot(frames.location(self.site), self.module, self.operation)

    def __repr__(self) -> str:
        return f"Node({self.number}, {self.operation})"


def _kept(result: Tensor) -> Tensor | Sketch | None:
    is_small = type(result) is Tensor and not result.is_nested and result.numel() <= _SMALL
    return result.detach().clone() if is_small else sketch(result)


def _read_operands(operation: str) -> slice:
    """Return the operands whose values an operation reads. By torch's naming, the others serve only as a pattern."""
    if operation.startswith("new_") or operation.endswith("_like"):
        return slice(1, None)
    return slice(1) if operation == "to" or operation.endswith("_as") else slice(None)


class Trace:
    """The graph of one forward's operations. Each node knows which inputs, and whether weights, flowed into it."""

    def __init__(self, inputs: Mapping[KeyPath, Tensor], is_weight: Any) -> None:
        self.nodes: list[Node] = []
        self.outputs: dict[KeyPath, Node] = {}
        self.left_in_inputs: dict[KeyPath, Node] = {}
        self.failed: Node | None = None  # the last operation, if it raised
        self._inputs = WeakIdKeyDictionary({tensor: path for path, tensor in inputs.items()})
        self._is_weight = is_weight
        self._made_by = WeakIdKeyDictionary()
        self._written_by = WeakIdKeyDictionary()  # by storage: a write through one view shows in the others

    def node_of(self, tensor: Tensor) -> Node | None:
        """Return the latest operation that made or wrote to a tensor, or None."""
        nodes = [self._made_by.get(tensor), self._written_by.get(tag_carrier(tensor))]
        return max(filter(None, nodes), key=lambda node: node.number, default=None)

    def reaches_output(self, value: Any) -> bool:
        """Return whether an output was computed from a tensor in this value."""
        wanted = {self.node_of(node) for _, node in trees.inside(value) if isinstance(node, Tensor)}
        reached = set(self.outputs.values())
        for node in reversed(self.nodes):
            if node in reached:
                reached.update(node.parents)
        return not wanted.isdisjoint(reached)

    def _leaf_source(self, tensor: Tensor) -> frozenset[KeyPath]:
        """Return the source of a tensor that no operation made: an input's path, ``WEIGHTS``, or nothing."""
        source = self._inputs.get(tensor) or (self._is_weight(tensor) and WEIGHTS)
        return frozenset([source] if source else [])

    def add(
        self,
        operation: str,
        where: tuple[frames.Site, str | None],
        operands: Sequence[Tensor],
        results: list[Tensor] | None,
        written: list[Tensor],
    ) -> None:
        """Note an operation. ``results`` is None if it raised."""
        nodes = [self.node_of(operand) for operand in operands]
        origins = tuple(
            node.sources if node else self._leaf_source(tensor) for node, tensor in zip(nodes, operands, strict=True)
        )
        parents, sources = tuple(filter(None, nodes)), frozenset[KeyPath]().union(*origins)
        value_sources = frozenset[KeyPath]().union(
            *[node.value_sources if node else origin for node, origin in zip(nodes, origins, strict=True)][
                _read_operands(operation)
            ]
        )
        takes_indices = any(operand.dtype in (torch.int64, torch.int32) for operand in operands)
        site, module = where

        def node(position: int, result: Tensor | None) -> Node:
            return Node(
                number=len(self.nodes),
                operation=operation,
                site=site,
                module=module,
                position=position,
                parents=parents,
                operands=origins,
                sources=sources,
                value_sources=value_sources,
                takes_indices=takes_indices,
                is_float=result is None or result.is_floating_point(),
                value=None if result is None or operation in UNINITIALIZED else _kept(result),
            )

        self.failed = node(0, None) if results is None else None
        for position, result in enumerate(results or ()):
            self.nodes.append(node(position, result))
            self._made_by[result] = self.nodes[-1]
            if any(result is target for target in written):
                self._written_by[tag_carrier(result)] = self.nodes[-1]
