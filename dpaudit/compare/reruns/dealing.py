"""Divides the samples of a global batch between the devices in another way. Each device keeps its number of them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.compare.events.samples import Samples
from dpaudit.compare.reference import collating
from dpaudit.compare.rerun_evidence import Division
from dpaudit.core import numerics, trees
from dpaudit.core.paths import KeyPath, root
from dpaudit.core.torch_private import dispatcher as private_dispatcher

Hands = list[list[int]]  # the rows of the global batch that each rank gets; ranks that share a batch count as one


class Dealt(NamedTuple):
    """One rank's new batch. Unless it ``is_exact``, a part of it may still belong to the samples that it had."""

    batch: Any
    is_exact: bool = True


def hands(sizes: Sequence[int], division: Division) -> Hands | None:
    """Return the new rows of each rank, or None if there are too few samples to divide otherwise.

    A single batch is divided further on, into chunks for DataParallel's replicas or a pipeline's micro-batches.
    """
    old = collating.rows_of_ranks(sizes)
    if max(sizes) < (2 if len(sizes) > 1 else 3):
        return None
    if division is Division.CONTROL:
        return [[*rows[1::2], *rows[::2]] for rows in old] if len(old) > 1 else [[1, 0, *old[0][2:]]]
    if len(old) == 1:
        return [[*old[0][::2], *old[0][1::2]]]
    in_turn = [rows[place] for place in range(max(sizes)) for rows in old if place < len(rows)]
    return [[in_turn[row] for row in rows] for rows in old]


def collated_anew(
    collate_fn: Callable[[list[Any]], Any], samples: Sequence[Samples], pieces: Sequence[Any], new_hands: Hands
) -> list[Any] | None:
    """Return each rank's new batch; None unless its own samples give back its own batch, and nothing is drawn."""
    collate, before = collating.from_samples(collate_fn, samples), collating.rng_digest()
    with suppress(Exception):  # of the script's function, which may not take samples of different lengths
        again = list(map(collate, collating.rows_of_ranks([kept.size for kept in samples])))
        with private_dispatcher.unobserved():
            is_repeatable = numerics.same_values(again, list(pieces), 0)
        if is_repeatable and collating.rng_digest() == before:
            return list(map(collate, new_hands))
    return None


def moved_rows(parts: Sequence[Tensor], sizes: Sequence[int], hand: Sequence[int]) -> Tensor | None:
    """Return these samples of the ranks' tensors; None unless all have rows of one shape for each sample."""
    rows_per_sample = len(parts[0]) // sizes[0] if parts[0].ndim else 0
    shapes = [(size * rows_per_sample, *parts[0].shape[1:]) for size in sizes]
    if not rows_per_sample or [part.shape for part in parts] != shapes:
        return None
    return torch.cat(list(parts)).unflatten(0, (-1, rows_per_sample))[list(hand)].flatten(0, 1)


def with_moved_rows(pieces: Sequence[Any], sizes: Sequence[int], holder: int, hand: Sequence[int]) -> Dealt | None:
    """Return the batch of the rank ``holder`` with the rows of this hand, or None if no tensor has any to move."""
    nodes = [dict(trees.inside(piece)) for piece in pieces]
    moved, is_exact = {}, True
    for path, node in nodes[holder].items():
        parts = [rank_nodes.get(path) for rank_nodes in nodes]
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if len(tensors) == len(parts) and (rows := moved_rows(tensors, sizes, hand)) is not None:
            moved[path] = rows
        elif not trees.children(node):
            is_exact &= all(numerics.same_values(part, node, 0) for part in parts)

    def change(path: KeyPath, node: Any) -> Any:
        return moved.get(path, node)

    return Dealt(trees.mapped(pieces[holder], root(), change), is_exact) if moved else None
