"""Finds the parameters in an optimizer's flat copy of the weights, of which each rank holds a shard, as in ZeRO.

With the parameters a and b on two ranks, and ``.`` for padding, the shards are laid out in one of two ways::

                 rank 0      rank 1
    in sequence  a0 a1 a2    b0 b1 .      the flat copy is cut (ZeRO 1 and 2)
    interleaved  a0 a1 b0    a2 .  b1     each parameter is cut (ZeRO 3)

A parameter is found by its values. Where those do not tell, as with biases that start at zero, its position does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpaudit.compare.events.shards import SharedStorage
from dpaudit.compare.events.weights import Tensors

_PROBE = 16  # elements that are compared before all are


class Piece(NamedTuple):
    """A parameter, and where it starts: in the joined shards or, if they are interleaved, in each."""

    name: str
    start: int
    shape: torch.Size


class FlatLayout(NamedTuple):
    """Where the parameters lie in some ranks' shards."""

    pieces: tuple[Piece, ...]
    is_interleaved: bool = False

    def unpacked(self, shards: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the parameters' values in these shards. Those of a single shard are views of it."""
        table = _table(shards, self.is_interleaved)
        return {name: _read(table, start, shape.numel()).view(shape) for name, start, shape in self.pieces}


def find(
    shards: Sequence[Tensor],
    parameters: Tensors,
    storages: Sequence[SharedStorage],
    *,
    needs_all: bool = False,
    may_be_in_sequence: bool = True,
) -> FlatLayout | None:
    """Return the layout of some of the parameters, or with ``needs_all`` of all, that accounts for these shards.

    ``storages`` say which parameters are views of one buffer, whose order and padding the flat copy is likely to have.
    """
    order = dict.fromkeys([*(name for storage in storages for name in storage if name in parameters), *parameters])
    wholes = {name: parameters[name] for name in order if parameters[name].numel()}
    ways = [False] if may_be_in_sequence or len(shards) == 1 else []
    if len(shards) > 1 and len({shard.numel() for shard in shards}) == 1:
        ways.append(True)
    for is_interleaved in ways:
        table = _table(shards, is_interleaved)
        for pieces in _candidates(table, wholes, () if is_interleaved else storages, needs_all, len(shards)):
            if pieces and (not needs_all or len(pieces) == len(wholes)):
                return FlatLayout(pieces, is_interleaved)
    return None


def _table(shards: Sequence[Tensor], is_interleaved: bool) -> Tensor:
    """Return the shards as a matrix in which each parameter fills some columns, row by row."""
    rows = [shard.reshape(1, -1) for shard in shards]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 0 if is_interleaved else 1)


def _width(table: Tensor, size: int) -> int:
    return math.ceil(size / len(table))


def _read(table: Tensor, start: int, size: int) -> Tensor:
    return table[:, start : start + _width(table, size)].reshape(-1)[:size]


def _lies_at(table: Tensor, start: int, whole: Tensor) -> bool:
    """Return whether the table has the parameter's values here. It may hold them with more precision."""
    if start + (width := _width(table, whole.numel())) > table.shape[1]:
        return False
    values, probe = whole.reshape(-1), min(_PROBE, width)
    return torch.equal(table[0, start : start + probe].to(whole.dtype), values[:probe]) and torch.equal(
        _read(table, start, len(values)).to(whole.dtype), values
    )


def _candidates(
    table: Tensor, wholes: Tensors, storages: Sequence[SharedStorage], needs_all: bool, ranks: int
) -> Iterator[tuple[Piece, ...]]:
    """Yield the ways in which parameters fill the table, the most certain first."""

    def is_padding(start: int) -> bool:
        rest = table[:, start:]
        return rest.numel() < ranks or not (rest[:, :_PROBE].any() or rest.any())

    for storage in storages:
        if all(name in wholes and _lies_at(table, start, wholes[name]) for name, start in storage.items()):
            pieces = tuple(Piece(name, start, wholes[name].shape) for name, start in storage.items())
            if is_padding(pieces[-1].start + pieces[-1].shape.numel()):
                yield pieces
    if not needs_all:
        yield _one_after_another(table, wholes, lambda end, count: end == table.shape[1])
    yield _one_after_another(
        table, wholes, lambda end, count: (count == len(wholes) or not needs_all) and is_padding(end)
    )


def _one_after_another(table: Tensor, wholes: Tensors, is_complete: Callable[[int, int], bool]) -> tuple[Piece, ...]:
    """Return parameters that follow each other in the table until ``is_complete(end, count)``, or () if none do.

    Of several that fit a place, the next in the given order is tried first.
    """
    names = list(wholes)
    placed: dict[str, Piece] = {}
    dead_ends: set[int] = set()

    def fitting(start: int, first: int) -> Iterator[int]:
        for index in (*range(first, len(names)), *range(first)):
            if names[index] not in placed and _lies_at(table, start, wholes[names[index]]):
                yield index

    stack = [(0, fitting(0, 0))]
    while stack:
        start, choices = stack[-1]
        if (index := next(choices, None)) is not None:
            whole = wholes[name := names[index]]
            if (end := start + _width(table, whole.numel())) not in dead_ends:
                placed[name] = Piece(name, start, whole.shape)
                stack.append((end, fitting(end, index + 1)))
        elif is_complete(start, len(placed)):
            return tuple(placed.values())
        else:
            dead_ends.add(stack.pop()[0])
            if placed:
                placed.popitem()
    return ()
