"""Finds tensors that pile up from one step or batch to the next. Does not import torch.

A pile is a line of the script of which more tensors are alive at each look, or a tensor with more rows. Its bytes alone
would not do, since they also rise when a batch happens to be longer than the last.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from dpaudit.fit.evidence import MIB, MODEL_STATE, Block, Event, Loop, Mark, Role, Trace
from dpaudit.report.records import Location

_MADE_ONCE = (*MODEL_STATE, Role.WORKSPACES)
_LOOKS = 3  # the fewest that show a pile
_STEP_LOOKS = 4  # more than a shortened epoch has, so that what each epoch frees is not taken for a leak
LEAST_LEAK = MIB  # for each step


@dataclass(frozen=True)
class Growth:
    """The piles of one loop over a DataLoader or, without ``loop``, of all the optimizer's steps."""

    size: int  # bytes for each batch or step
    location: Location | None  # that made the largest pile
    loop: Loop | None = None
    # Bytes where the loop ends or the list is full, and 0 for a leak. A pile that is one tensor is copied as it grows.
    final_peak: int = 0
    highest_peak: int = 0  # the same, with the segments that such a pile has outgrown


@dataclass
class _Look:
    """What is alive at one moment, apart from the model's state and the workspaces."""

    blocks: list[Block]
    peak: int = 0  # from then until the next look


class _Pile(NamedTuple):
    size: int  # bytes for each look
    location: Location | None
    is_one_tensor: bool


def _look(live: set[Block]) -> _Look:
    return _Look([block for block in live if block.role not in _MADE_ONCE])


def _looks(events: Sequence[Event]) -> dict[Loop | None, list[_Look]]:
    """Return a look at each batch of each loop, and under None at the end of each step."""
    looks: dict[Loop | None, list[_Look]] = defaultdict(list)
    live: set[Block] = set()
    total, batch, step = 0, _Look([]), _Look([])
    for event in events:
        if isinstance(event, Mark):
            if event.event in ("batch", "step end"):
                looks[event.loop].append(look := _look(live))
                batch, step = (look, step) if event.loop else (batch, look)
        elif event.certainty in ("optional", "possible"):
            continue
        elif event in live:
            live.remove(event)
            total -= event.size
        else:
            live.add(event)
            total += event.size
            batch.peak, step.peak = max(batch.peak, total), max(step.peak, total)
    return looks


def _grouped(blocks: Iterable[Block], key: Callable[[Block], Hashable]) -> dict[Hashable, list[Block]]:
    groups = defaultdict(list)
    for block in blocks:
        groups[key(block)].append(block)
    return groups


def _rises(groups: Sequence[list[Block]], measure: Callable[[Block], int]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(sum(map(measure, group)) for group in groups)]


def _piles(looks: Sequence[_Look]) -> Iterator[_Pile]:
    """Yield the piles of more and more tensors from one line, and then those of one tensor that gains rows."""
    by_line = [_grouped(look.blocks, lambda block: (block.location, block.module)) for look in looks]
    piled: set[Block] = set()
    for source in list(by_line[-1]):
        groups = [look[source] for look in by_line]
        sizes = _rises(groups, lambda block: block.size)
        if min(_rises(groups, lambda _: 1)) > 0 and min(sizes) > 0:
            piled.update(*groups)
            yield _Pile(max(sizes), groups[-1][0].location, False)
    # Its first rows are a model's output, and later ones come from `cat`, so lines do not tell what belongs together.
    others = ([block for block in look.blocks if block.shape and block not in piled] for look in looks)
    by_row = [
        _grouped(blocks, lambda block: (len(block.shape), block.shape[1:][-1:], block.dtype)) for blocks in others
    ]
    for row in list(by_row[-1]):
        groups = [look[row] for look in by_row]
        rows, sizes = _rises(groups, lambda block: block.shape[0]), _rises(groups, lambda block: block.size)
        if 0 < max(rows[:2]) <= 2 * min(rows[:2]) and min(sizes) > 0:
            yield _Pile(min(sizes[:2]), max(groups[-1], key=lambda block: block.size).location, True)


def growths(events: Sequence[Event], trace: Trace) -> list[Growth]:
    """Return the leak over the optimizer's steps, if any, and the growth of each loop that was cut short."""
    result = []
    for loop, looks in _looks(events).items():
        looks = looks[-_STEP_LOOKS if loop is None else -_LOOKS :]
        if len(looks) < _LOOKS or not (piles := list(_piles(looks))):
            continue
        size = sum(pile.size for pile in piles)
        location = max(piles, key=lambda pile: pile.size).location
        is_bounded = (bounded := trace.bounded.get(loop)) is not None and size - bounded.size < LEAST_LEAK
        remaining = bounded.remaining if bounded and is_bounded else math.inf
        if loop is None:
            if is_bounded:
                final = looks[-2].peak + size * int(remaining + 1)
                result.append(Growth(size, location, None, final, final))
            elif size >= LEAST_LEAK:
                result.append(Growth(size, location))
        elif (skipped := (loop.length or 0) - trace.batches[loop]) > 0:
            final = looks[-2].peak + size * int(min(skipped, remaining) + 1)
            copied = sum(pile.size for pile in piles if pile.is_one_tensor) * (loop.length or 0)
            result.append(Growth(size, location, loop, final + copied, final + 2 * copied))
    return result
