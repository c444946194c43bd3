"""Runs a GPU's events through the model of the allocator. Does not import torch."""

import re
from collections.abc import Sequence

from dpaudit.fit.allocator import Allocator, Span
from dpaudit.fit.evidence import MIB, Block, Event, Mark

# Memory outside the allocator, as an H100 had it: the context and the libraries took 638 to 770 MiB, and one NCCL
# communicator about 565 MiB more.
CONTEXT, NCCL = 770 * MIB, 565 * MIB


def overhead(uses_nccl: bool) -> int:
    """Return the bytes of a GPU that the allocator cannot have."""
    return CONTEXT + (NCCL if uses_nccl else 0)


def is_expandable(allocator_options: str) -> bool:
    """Return whether a value of PYTORCH_CUDA_ALLOC_CONF turns expandable segments on."""
    return bool(re.search(r"expandable_segments\s*:\s*True", allocator_options))


class Replay:
    """An allocator, and how far it has come through a list of events that may still grow."""

    def __init__(self, events: Sequence[Event], limit: float = float("inf"), expandable: bool = False) -> None:
        self.events, self.position = events, 0
        self.allocator = Allocator(limit, expandable)
        self.live: dict[Block, Span | None] = {}  # None for a block that was left out

    def run(self, stop: int | None = None, *, with_possible: bool = False, falls_back: bool = True) -> Block | None:
        """Go on to the position ``stop``, or to the end. Stop early at a block that does not fit, and return that.

        If cuDNN ``falls_back``, it does without a workspace that does not fit.
        """
        allocator, live, start = self.allocator, self.live, self.position
        events = self.events[start:stop]
        for position, event in enumerate(events, start):
            if isinstance(event, Mark):
                if event.event == "empty cache":
                    allocator.empty_cache()
            elif event in live:
                if span := live.pop(event):
                    allocator.free(span)
            elif event.certainty == "possible" and not with_possible:
                live[event] = None
            elif (span := allocator.allocate(event.size, event.stream)) or (
                falls_back and event.certainty == "optional"
            ):
                live[event] = span
            else:
                self.position = position
                return event
        self.position = start + len(events)
        return None
