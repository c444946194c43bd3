"""A model of torch's CUDA caching allocator, for one GPU. Does not import torch.

The allocator takes *segments* from the driver and cuts them into *spans*. A request gets the smallest free span of its
*pool* that holds it; each stream has a pool for small requests and one for large ones. Neighbouring free spans merge,
and a segment goes back to the driver only when it is wholly free and memory runs out.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from dpaudit.fit.evidence import MIB

# From c10/cuda/CUDACachingAllocator.cpp.
ALIGNMENT = 512
LARGEST_SMALL, SMALL_SEGMENT = MIB, 2 * MIB
LEAST_UNSHARED, SHARED_SEGMENT = 10 * MIB, 20 * MIB
SEGMENT_ALIGNMENT = 2 * MIB

_Pool = list[tuple[int, int, "Span"]]  # the free spans, sorted by size and address


def rounded_up(size: int, multiple: int) -> int:
    """Return the least multiple of ``multiple`` that is not below ``size``."""
    return -(-size // multiple) * multiple


@dataclass(eq=False, slots=True)
class Span:
    """A stretch of a segment, with its neighbours in that segment."""

    address: int
    size: int
    pool: _Pool
    is_free: bool = False
    before: "Span | None" = None
    after: "Span | None" = None


class Allocator:
    """The allocator of a GPU from which at most ``limit`` bytes can be reserved.

    With ``expandable`` segments the driver maps pages as they are needed, so free spans are taken to cost nothing.
    """

    def __init__(self, limit: float = float("inf"), expandable: bool = False) -> None:
        self.limit, self.expandable = limit, expandable
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.peak_small_pools = self._small_pools = 0  # reserved for small requests
        self._pools: dict[tuple[int, bool], _Pool] = defaultdict(list)
        self._lowest_address = 0  # the driver hands out falling addresses, which decides between spans of one size

    def allocate(self, size: int, stream: int = 0) -> Span | None:
        """Return a span for a request, or None where CUDA would be out of memory."""
        size = rounded_up(size, ALIGNMENT)
        span = self._mapped(size) if self.expandable else self._cut(size, self._pools[stream, size <= LARGEST_SMALL])
        if span is not None:
            self.allocated += span.size
            if self.allocated > self.peak_allocated:
                self.peak_allocated = self.allocated
            if self.reserved > self.peak_reserved:
                self.peak_reserved = self.reserved
        return span

    def _mapped(self, size: int) -> Span | None:
        if (needed := rounded_up(self.allocated + size, SHARED_SEGMENT)) > self.limit:
            return None
        self.reserved = max(self.reserved, needed)
        return Span(0, size, [])

    def _cut(self, size: int, pool: _Pool) -> Span | None:
        position = bisect_left(pool, (size,))
        span = pool.pop(position)[2] if position < len(pool) else self._new_segment(size, pool)
        if span is None:
            return None
        span.is_free, rest = False, span.size - size
        if rest >= (ALIGNMENT if size <= LARGEST_SMALL else LARGEST_SMALL + 1):
            remainder = Span(span.address + size, rest, pool, True, span, span.after)
            if span.after:
                span.after.before = remainder
            span.size, span.after = size, remainder
            insort(pool, (rest, remainder.address, remainder))
        return span

    def _new_segment(self, size: int, pool: _Pool) -> Span | None:
        if size <= LARGEST_SMALL:
            size = SMALL_SEGMENT
        else:
            size = SHARED_SEGMENT if size < LEAST_UNSHARED else rounded_up(size, SEGMENT_ALIGNMENT)
        if self.reserved + size > self.limit:
            self.empty_cache()
            if self.reserved + size > self.limit:
                return None
        self.reserved += size
        if size == SMALL_SEGMENT:
            self._small_pools += size
            self.peak_small_pools = max(self.peak_small_pools, self._small_pools)
        self._lowest_address -= size
        return Span(self._lowest_address, size, pool)

    def free(self, span: Span) -> None:
        """Take a span back, and merge it with its free neighbours."""
        self.allocated -= span.size
        if self.expandable:
            return
        pool, before, after = span.pool, span.before, span.after
        if before and before.is_free:
            del pool[bisect_left(pool, (before.size, before.address))]
            span.address, span.size, span.before = before.address, span.size + before.size, before.before
            if span.before:
                span.before.after = span
        if after and after.is_free:
            del pool[bisect_left(pool, (after.size, after.address))]
            span.size, span.after = span.size + after.size, after.after
            if span.after:
                span.after.before = span
        span.is_free = True
        insort(pool, (span.size, span.address, span))

    def empty_cache(self) -> None:
        """Give the wholly free segments back to the driver."""
        if self.expandable:
            self.reserved = rounded_up(self.allocated, SHARED_SEGMENT)
        for (_, is_small), pool in self._pools.items():
            released = sum(size for size, _, span in pool if not (span.before or span.after))
            self.reserved -= released
            self._small_pools -= released if is_small else 0
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]
