"""Finds the ranks that work on the same batch, as in tensor parallelism."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dpaudit.compare.events.tape import Event
from dpaudit.compare.reference import row_order
from dpaudit.core import numerics


def groups_of(events: Sequence[Event], batches: Sequence[Any]) -> dict[int, list[int]]:
    """Return the ranks that got the same batch, by the first of them.

    If the groups differ in size, each rank is alone.
    """
    firsts: dict[int, Any] = {}
    groups: dict[int, list[int]] = {}
    for event, batch in zip(events, batches, strict=True):
        first = next((rank for rank, other in firsts.items() if numerics.same_values(batch, other, 0)), event.rank)
        firsts.setdefault(first, batch)
        groups.setdefault(first, []).append(event.rank)
    return groups if len(set(map(len, groups.values()))) == 1 else {event.rank: [event.rank] for event in events}


def by_group(
    events: Sequence[Event], groups: Iterable[list[int]], whole: Sequence[int], sizes: Sequence[int]
) -> list[Event]:
    """Return one draw for each group of ranks that share a batch, from their copies or parts; [] if that fails."""
    merged: list[Event] = []
    for ranks, samples in zip(groups, sizes, strict=False):
        members = [event for event in events if event.rank in ranks]
        pieces = [event.value for event in members]
        if len(pieces) < 2 or pieces[0].ndim != len(whole):
            return []
        short = [axis for axis, size in enumerate(whole) if pieces[0].shape[axis] < size]
        short.sort(key=lambda axis: pieces[0].shape[axis] != samples)  # so that the batch's comes first
        axis = next((other for other in short[1:] if sum(piece.shape[other] for piece in pieces) == whole[other]), None)
        if axis is None and not row_order.all_equal(pieces):
            return []
        merged.append(replace(members[0], file=None, held=pieces[0] if axis is None else torch.cat(pieces, axis)))
    return merged
