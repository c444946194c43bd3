"""Chooses the ranks that run in place of all. Does not import torch.

The first and the last rank run first. More run only if the script's conditions single them out, or if those two differ,
to learn which of the two the others are like.
"""

from collections.abc import Mapping, Sequence

from dpaudit.fit.evidence import Trace
from dpaudit.fit.forecast import peak_of

MOST_RUNNING = 8
_ALIKE = 0.01  # between two ranks' peaks


def first_choice(world_size: int) -> tuple[int, ...]:
    """Return the ranks to run first."""
    return tuple(sorted({0, world_size - 1}))


def next_choice(world_size: int, running: Sequence[int], traces: Sequence[Trace]) -> tuple[int, ...] | None:
    """Return more ranks to run if those that ran do not tell what the others hold, and otherwise None."""
    if len(running) >= min(world_size, MOST_RUNNING):
        return None
    kinds = max((trace.kinds_of_ranks for trace in traces), key=lambda kinds: len(set(kinds)), default=())
    wanted = sorted(set(kinds) - {kinds[rank] for rank in running if kinds})
    if not wanted:
        if are_representative(running, traces):
            return None
        is_first_doubt = len(running) == 2 and not any(trace.uses_point_to_point for trace in traces)
        # Rank 0 often has duties of its own.
        wanted = [1] if is_first_doubt else [rank for rank in range(world_size) if rank not in running]
    count = min(MOST_RUNNING - len(running), len(wanted))
    return tuple(sorted({*running, *(wanted[index * len(wanted) // count] for index in range(count))}))


def are_representative(running: Sequence[int], traces: Sequence[Trace]) -> bool:
    """Return whether the ranks that ran are alike. Among more than two, rank 0 may differ."""
    if any(trace.uses_point_to_point for trace in traces):
        return False
    peaks = {trace.rank: max(peak_of(events)[0] for events in trace.events.values()) for trace in traces}
    compared = [peaks.get(rank, 0) for rank in (running[1:] if len(running) > 2 else running)]
    return max(compared) - min(compared) <= _ALIKE * max(compared)


def stand_in(rank: int, needed: Mapping[int, int]) -> int:
    """Return the rank whose figures another takes: of its neighbours among those that ran, the one that needs more."""
    if rank in needed:
        return rank
    below = [other for other in needed if 0 < other < rank]
    above = [other for other in needed if other > rank]
    return max([*sorted(below)[-1:], *sorted(above)[:1]] or needed, key=needed.__getitem__)
