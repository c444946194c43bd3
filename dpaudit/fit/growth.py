"""Finds tensors that pile up from one step or batch to the next. Does not import torch.

A *look* is what is alive at the start of a batch, or at the end of a step. A *pile* is a line of the script of which
more tensors are alive at each look, or a tensor that has more rows at each. Counting bytes would not do, since they
also rise when a batch happens to be longer than the last.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from dpaudit.fit.evidence import MIB, MODEL_STATE, Block, Bounded, Event, Loop, Mark, Role, Trace
from dpaudit.report.records import Location

_MADE_ONCE = (*MODEL_STATE, Role.WORKSPACES)
_LOOKS = 3  # the fewest that show a pile
_STEP_LOOKS = 4  # for a leak, which is a finding however little it fills the card
LEAST_LEAK = MIB  # for each step


@dataclass(frozen=True)
class Growth:
    """The piles of one loop over a DataLoader or, without ``loop``, of all the optimizer's steps."""

    size: int  # bytes for each batch, step or epoch
    location: Location | None  # that made the largest pile
    loop: Loop | None = None
    final_peak: int = 0  # bytes where the loop ends or the list is full; a single tensor is copied as it grows
    highest_peak: int = 0  # the same, with the segments that such a pile has outgrown
    is_leak: bool = False  # it has no end
    unmeasured_unit: str = ""  # "optimizer step", "batch" or "epoch", if the number of them until its end is not known


@dataclass
class _Look:
    """What is alive at one moment, apart from the model's state and the workspaces."""

    blocks: list[Block]
    bounded: Bounded | None = None
    peak: int = 0  # from then until the next look


class _Pile(NamedTuple):
    size: int  # bytes for each look
    location: Location | None
    is_one_tensor: bool


def _look(live: set[Block], mark: Mark) -> _Look:
    return _Look([block for block in live if block.role not in _MADE_ONCE], mark.bounded)


def _looks(events: Sequence[Event]) -> dict[Loop | None, list[_Look]]:
    """Return a look at each batch of each loop, and under None at the end of each step."""
    looks: dict[Loop | None, list[_Look]] = defaultdict(list)
    live: set[Block] = set()
    total, batch, step = 0, _Look([]), _Look([])
    for event in events:
        if isinstance(event, Mark):
            if event.event in ("batch", "step end"):
                looks[event.loop].append(look := _look(live, event))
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


def _has_fallen(pile: _Pile, looks: Sequence[_Look]) -> bool:
    """Return whether the script has ever dropped tensors from a pile's line."""
    groups = [[block for block in look.blocks if block.location == pile.location] for look in looks]
    return min(_rises(groups, lambda block: block.size if pile.is_one_tensor else 1)) < 0


def _largest(piles: Sequence[_Pile]) -> tuple[int, Location | None]:
    """Return the piles' bytes for each look, and the line of the largest."""
    return sum(pile.size for pile in piles), max(piles, key=lambda pile: pile.size).location


def _is_bounded(piles: Sequence[_Pile], look: _Look) -> bool:
    return look.bounded is not None and _largest(piles)[0] - look.bounded.size < LEAST_LEAK


def _in_bounded_lists(looks: Sequence[_Look], loop: Loop | None, skipped: float) -> Iterator[Growth]:
    """Yield the growth at each look at which lists with a known limit hold all that piles up."""
    for end in range(_LOOKS, len(looks) + 1):
        last = looks[end - 1]
        if last.bounded and (piles := list(_piles(looks[end - _LOOKS : end]))) and _is_bounded(piles, last):
            size, location = _largest(piles)
            final = looks[end - 2].peak + size * int(min(last.bounded.remaining, skipped + len(looks) - end) + 1)
            yield Growth(size, location, loop, final, final)


def _of_loop(looks: Sequence[_Look], loop: Loop, skipped: int) -> Iterator[Growth]:
    """Yield what the batches that were skipped would have added to the piles that last through the loop."""
    piles = [pile for pile in _piles(looks[-_LOOKS:]) if not _has_fallen(pile, looks)]
    if piles and not _is_bounded(piles, looks[-1]):
        size, location = _largest(piles)
        final = looks[-2].peak + size * (skipped + 1)
        copied = sum(pile.size for pile in piles if pile.is_one_tensor) * (loop.length or 0)
        yield Growth(size, location, loop, final + copied, final + 2 * copied)


def _of_steps(looks: Sequence[_Look], is_shortened: bool) -> Iterator[Growth]:
    """Yield the leak over the optimizer's steps, and the piles that were dropped before they had their true size."""
    piles = [pile for pile in _piles(looks[-_STEP_LOOKS:]) if not _has_fallen(pile, looks)]
    if piles and not _is_bounded(piles, looks[-1]) and _largest(piles)[0] >= LEAST_LEAK:
        yield Growth(*_largest(piles), is_leak=True)
    for end in range(_LOOKS, len(looks) + 1) if is_shortened else ():
        piles = [pile for pile in _piles(looks[end - _LOOKS : end]) if _has_fallen(pile, looks)]
        if piles and _largest(piles)[0] >= LEAST_LEAK:
            yield Growth(*_largest(piles), unmeasured_unit="optimizer step")
            return


def _unmeasured(compared: Sequence[_Look], looks: Sequence[_Look], unit: str) -> Iterator[Growth]:
    """Yield what piles up between the ``compared`` looks, if no list bounds it and none of ``looks`` shows it fall."""
    piles = [pile for pile in _piles(compared) if not _has_fallen(pile, looks)]
    if piles and compared[-1].bounded is None and _largest(piles)[0] >= LEAST_LEAK:
        yield Growth(*_largest(piles), unmeasured_unit=unit)


def _of_epochs(by_loop: Mapping[Loop | None, list[_Look]]) -> Iterator[Growth]:
    """Yield what piles up from the last batch of a loop to that of the next loop on the same line."""
    by_line = defaultdict(list)
    for loop in filter(None, by_loop):
        by_line[loop.location].append(by_loop[loop])
    for epochs in by_line.values():
        if len(epochs) >= _LOOKS:
            yield from _unmeasured([looks[-1] for looks in epochs[-_LOOKS:]], list(chain(*epochs)), "epoch")


def growths(events: Sequence[Event], trace: Trace) -> list[Growth]:
    """Return the leak over the optimizer's steps, the largest growth of each other line, and that over epochs."""
    found: list[Growth] = []
    by_loop = _looks(events)
    for loop, looks in by_loop.items():
        if len(looks) < _LOOKS:
            continue
        if loop is None:
            found += (*_of_steps(looks, trace.is_shortened), *_in_bounded_lists(looks, None, math.inf))
        elif loop.length is None:
            found += _unmeasured(looks[-_LOOKS:], looks, "batch")
        elif (skipped := loop.length - trace.batches[loop]) > 0:
            found += (*_of_loop(looks, loop, skipped), *_in_bounded_lists(looks, loop, skipped))
    found.sort(key=lambda growth: growth.final_peak)
    found = list({(growth.location, growth.is_leak): growth for growth in found}.values())
    found += _of_epochs(by_loop) if trace.is_shortened else ()
    leaks = {growth.location for growth in found if growth.is_leak}
    return [growth for growth in found if not (growth.unmeasured_unit and growth.location in leaks)]
