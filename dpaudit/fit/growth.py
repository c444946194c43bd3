"""Finds tensors that pile up from one step or batch to the next. Does not import torch.

A pile is a line of the script of which more tensors are alive at each look, or tensors with more rows. Its bytes alone
would not do, since they also rise when a batch happens to be longer than the last.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from dpaudit.fit.evidence import MIB, MODEL_STATE, Block, Event, Loop, Mark, Trace
from dpaudit.report.records import Location

_LOOKS = 3  # the fewest that show a pile
_STEP_LOOKS = 4  # more than a shortened epoch has, so that what each epoch frees is not taken for a leak
LEAST_LEAK = MIB  # for each step


@dataclass(frozen=True)
class Growth:
    """The piles of one loop over a DataLoader or, without ``loop``, of all the optimizer's steps."""

    size: int  # bytes for each batch or step
    location: Location | None  # that made the largest pile
    loop: Loop | None = None
    final_peak: int = 0  # bytes at the end of the whole loop; a pile that is one tensor is copied whenever it grows
    highest_peak: int = 0  # the same, with the segments that such a pile has outgrown


@dataclass
class _Look:
    """What is alive at one moment, by the line and the module that made it."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    rows: Counter[Hashable] = field(default_factory=Counter)
    sizes: Counter[Hashable] = field(default_factory=Counter)
    peak: int = 0  # from then until the next look


def _look(live: set[Block]) -> _Look:
    look = _Look()
    for block in live:
        if block.role not in MODEL_STATE and block.certainty != "possible":
            source = block.location, block.module
            look.counts[source] += 1
            look.rows[source] += block.shape[0] if block.shape else 0
            look.sizes[source] += block.size
    return look


def _looks(events: Sequence[Event]) -> dict[Loop | None, list[_Look]]:
    """Return a look at each batch of each loop, and under None at the end of each step."""
    looks: dict[Loop | None, list[_Look]] = defaultdict(list)
    live: set[Block] = set()
    total, batch = 0, _Look()
    for event in events:
        if isinstance(event, Mark):
            if event.event in ("batch", "step end"):
                looks[event.loop].append(look := _look(live))
                batch = look if event.loop else batch
        elif event in live:
            live.remove(event)
            total -= event.size
        else:
            live.add(event)
            total += event.size
            batch.peak = max(batch.peak, total)
    return looks


def _piles(looks: Sequence[_Look]) -> Iterator[tuple[Hashable, int, bool]]:
    """Yield each pile's source, its bytes for each look, and whether it is one tensor that grows."""
    for source in looks[-1].sizes:
        counts, rows, sizes = (
            [getattr(later, name)[source] - getattr(earlier, name)[source] for earlier, later in pairwise(looks)]
            for name in ("counts", "rows", "sizes")
        )
        if min(sizes) > 0 and (min(counts) > 0 or (rows[0] > 0 and rows[0] == rows[1])):
            yield source, max(sizes), min(counts) <= 0


def growths(events: Sequence[Event], trace: Trace) -> list[Growth]:
    """Return the leak over the optimizer's steps, if any, and the growth of each loop that was cut short."""
    result = []
    for loop, looks in _looks(events).items():
        looks = looks[-_STEP_LOOKS if loop is None else -_LOOKS :]
        if len(looks) < _LOOKS or not (piles := list(_piles(looks))):
            continue
        size = sum(size for _, size, _ in piles)
        location, _ = max(piles, key=lambda pile: pile[1])[0]  # type: ignore[misc]
        if loop is None:
            if size >= LEAST_LEAK:
                result.append(Growth(size, location))
        elif (skipped := (loop.length or 0) - trace.batches[loop]) > 0:
            final = looks[-2].peak + size * (skipped + 1)
            copied = sum(size for _, size, is_copied in piles if is_copied) * (loop.length or 0)
            result.append(Growth(size, location, loop, final + copied, final + 2 * copied))
    return result
