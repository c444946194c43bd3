"""Turns a GPU's events into its peaks, the least memory that it needs, and a verdict. Does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dpaudit.core import tolerances
from dpaudit.fit.allocator import LARGEST_SMALL, SEGMENT_ALIGNMENT
from dpaudit.fit.evidence import MODEL_STATE, Block, Event, Mark, Trace
from dpaudit.fit.growth import Growth, growths
from dpaudit.fit.replay import Replay, is_expandable, overhead
from dpaudit.report.records import MemoryVerdict

_PRECISION = 0.002  # of the search for the least limit
_TRIED_LIMITS = (1.0, 0.99, 0.98)  # more room does not always help, since it changes how segments are cut


@dataclass(frozen=True)
class Shortage:
    """The request at which a GPU runs out of memory."""

    block: Block
    position: int  # among the events


def peak_of(events: Sequence[Event], shrunk: Mapping[Block, float] | None = None) -> tuple[int, int]:
    """Return the most bytes that the events request at once, and the position at which they first do.

    The blocks in ``shrunk`` each lose that share of their size.
    """
    live: set[Block] = set()
    total = peak = peak_position = 0
    for position, event in enumerate(events):
        if isinstance(event, Mark):
            continue
        size = event.size - int(event.size * shrunk.get(event, 0)) if shrunk else event.size
        if event in live:
            live.remove(event)
            total -= size
        else:
            live.add(event)
            total += size
            if total > peak:
                peak, peak_position = total, position
    return peak, peak_position


class Forecast:
    """The figures of one GPU, in bytes. ``needed``, ``least`` and ``most`` include the overhead."""

    def __init__(self, trace: Trace, gpu: int) -> None:
        self.trace, self.gpu, self.events = trace, gpu, trace.events[gpu]
        self.overhead = overhead(trace.uses_nccl)
        self.expandable = is_expandable(trace.allocator_options)
        replay = Replay(self.events, expandable=self.expandable)
        replay.run()
        self.allocated, self.reserved = replay.allocator.peak_allocated, replay.allocator.peak_reserved
        # Small requests have pools of their own, so searches leave them out and count those pools as a constant.
        self._small_pools = replay.allocator.peak_small_pools
        self._large = [
            event
            for event in self.events
            if (event.event == "empty cache" if isinstance(event, Mark) else event.size > LARGEST_SMALL)
        ]

    def _requested(self, *certainties: str) -> int:
        """Return the peak of the blocks with these certainties, with no rounding and no fragmentation."""
        return peak_of([event for event in self.events if getattr(event, "certainty", "") in certainties])[0]

    def _runs_within(self, limit: float, with_possible: bool = False, falls_back: bool = True) -> bool:
        replay = Replay(self._large, limit - self._small_pools, self.expandable)
        return limit >= self._small_pools and replay.run(with_possible=with_possible, falls_back=falls_back) is None

    @cached_property
    def _unfragmented(self) -> int:
        return self._requested("certain", "bounded")

    @cached_property
    def measured_limit(self) -> int:
        """The least memory in which the allocator serves the events that were recorded."""
        return self._least_limit(self._unfragmented, falls_back=True)

    def _least_limit(self, lowest: int, falls_back: bool) -> int:
        failing, passing = lowest - 1, self.reserved
        while passing - failing > max(SEGMENT_ALIGNMENT, _PRECISION * passing):
            middle = (failing + passing) // 2
            failing, passing = (
                (failing, middle) if self._runs_within(middle, falls_back=falls_back) else (middle, passing)
            )
        return passing

    @cached_property
    def growths(self) -> list[Growth]:
        """What piles up from step to step, or from batch to batch."""
        return growths(self.events, self.trace)

    @cached_property
    def needed(self) -> int:
        """The least memory in which the job runs, with what piles up over the batches that were skipped."""
        return self.overhead + max([self.measured_limit, *(growth.final_peak for growth in self.growths)])

    @cached_property
    def least(self) -> int:
        """The lower end of the band: with less than this, the job surely runs out of memory."""
        if self.trace.is_compiled:  # compiled kernels keep fewer activations
            sure = peak_of([event for event in self.events if getattr(event, "role", None) in MODEL_STATE])[0]
        else:
            sure = self._requested("certain")
        return int(sure * (1 - tolerances.MEMORY_BELOW)) + self.overhead - tolerances.OVERHEAD_BELOW

    @cached_property
    def most(self) -> int:
        """The upper end of the band: with this much, the job surely runs."""
        allowance = self._requested("certain", "bounded", "optional", "possible") - self._unfragmented
        limit = max([self.measured_limit, *(growth.highest_peak for growth in self.growths)]) + allowance
        # Where only some workspaces fit, they cut up the segments, and a job may fail that runs with less memory.
        if any(getattr(event, "certainty", "") == "optional" for event in self._large):
            limit = max(limit, self._least_limit(self.measured_limit, falls_back=False))
        unmeasured = self.trace.world_size > 1 or len(self.trace.events) > 1 or self.trace.allocator_options
        share = tolerances.MEMORY_ABOVE + (tolerances.MEMORY_UNMEASURED if unmeasured else 0)
        buffers = tolerances.NCCL_ABOVE if self.trace.uses_nccl and unmeasured else 0
        return int(limit * (1 + share)) + self.overhead + tolerances.OVERHEAD_ABOVE + buffers

    def usable(self, capacity: int) -> int:
        """Return a card's memory, or less if the script limits the allocator to a fraction of it."""
        return min(capacity, int(capacity * self.trace.memory_fractions.get(self.gpu, 1)) + self.overhead)

    def verdict(self, capacity: int) -> MemoryVerdict:
        """Return whether the job runs on a card with this much memory."""
        capacity = self.usable(capacity)
        if capacity < self.least:
            return "does not fit"
        limit = capacity - self.overhead
        if self.needed > capacity >= self.overhead + self.measured_limit:  # unless the script bounds what it piles up
            return "unknown"
        if any(growth.is_leak for growth in self.growths):  # a leak fills any card in the end
            return "unknown"
        if capacity >= self.most and (
            limit * min(_TRIED_LIMITS) >= self.reserved
            or all(self._runs_within(limit * share, with_possible=True) for share in _TRIED_LIMITS)
        ):
            return "fits"
        return "too close to call"

    def shortage(self, capacity: int) -> Shortage | None:
        """Return the first request that fails on a card with this much memory, or None if none does."""
        replay = Replay(self.events, self.usable(capacity) - self.overhead, self.expandable)
        return None if (block := replay.run()) is None else Shortage(block, replay.position)
