"""Judges a job whose processes all stand still. Does not import torch."""

from collections import Counter
from collections.abc import Sequence

from dpaudit.distributed.rules import HANGS
from dpaudit.processes.folder import State
from dpaudit.report.records import Results

# In seconds of standing still.
EXPLAINED, UNEXPLAINED = 3.0, 10.0
WORTH_SHOWING = 30.0  # healthy jobs sleep and download too


def stand_still(living: Sequence[State], seconds: float) -> bool:
    return bool(living) and all(state.wait and state.wait.seconds >= seconds for state in living)


def is_diagnosed(living: Sequence[State], results: Results) -> bool:
    is_explained = any(finding.rule in HANGS and finding.severity == "error" for finding in results.findings)
    return is_explained and stand_still(living, EXPLAINED) and any(map(_is_in_collective, living))


def ranks_among(states: Sequence[State]) -> list[State]:
    """Without the helpers that have merely inherited their parent's rank."""
    ranks = {state.pid: state.rank for state in states}
    return [state for state in states if state.rank not in (None, ranks.get(state.parent))]


def has_all_ranks(states: Sequence[State]) -> bool:
    """Whether no rank has yet to start, or is another launcher's. One that ended in an earlier attempt may return."""
    starts = Counter(state.rank for state in ranks_among(states))
    living = [state for state in states if state.is_alive]
    attempt = max((starts[state.rank] for state in living), default=1) or 1
    present = {rank for rank in starts if starts[rank] >= attempt} | {state.rank for state in living}
    return all(state.world <= max(len(present - {None}), 1) for state in living)


def is_hopeless(living: Sequence[State], seconds: float) -> bool:
    """Whether everyone who could end a collective waits in one. A rank that sleeps or downloads may yet arrive."""
    parents = {state.parent for state in living}
    active = {state.pid for state in living if state.is_active}
    ranks = ranks_among(living)

    def is_bystander(state: State) -> bool:
        return not (state.is_active or state in ranks) and (state.pid in parents or state.parent in active)

    others = [state for state in living if not _is_in_collective(state)]
    return stand_still(living, seconds) and len(others) < len(living) and all(map(is_bystander, others))


def places(living: Sequence[State]) -> list[str]:
    """Each thread's line."""
    return [
        f"{f'process {state.pid}' if state.rank is None else f'rank {state.rank}'}, {thread}"
        for state in sorted(living, key=lambda state: state.rank or 0)
        if state.wait
        for thread in state.wait.threads
    ]


def _is_in_collective(state: State) -> bool:
    return bool(state.wait and state.wait.in_collective)
