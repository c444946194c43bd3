"""Judges a job whose processes all stand still. Does not import torch."""

from collections.abc import Sequence

from dpaudit.processes.folder import State
from dpaudit.report.records import Results

HANGS = ("uneven-steps", "collective-mismatch", "unused-parameter")  # the rules that explain a deadlock

# In seconds of standing still.
EXPLAINED, UNEXPLAINED = 3.0, 10.0


def stand_still(living: Sequence[State], seconds: float) -> bool:
    return bool(living) and all(state.wait and state.wait.seconds >= seconds for state in living)


def is_diagnosed(living: Sequence[State], results: Results) -> bool:
    is_explained = any(finding.rule in HANGS and finding.severity == "error" for finding in results.findings)
    return is_explained and stand_still(living, EXPLAINED) and any(map(_is_in_collective, living))


def has_all_ranks(states: Sequence[State]) -> bool:
    """Whether no rank is another machine's or another launcher's, where we cannot see what it does."""
    ranks = {state.rank for state in states if state.rank is not None}
    return all(state.world <= max(len(ranks), 1) for state in states)


def is_hopeless(living: Sequence[State], seconds: float) -> bool:
    """Whether everyone who could end a collective waits in one. A rank that sleeps or downloads may yet arrive."""
    parents = {state.parent for state in living}
    active = {state.pid for state in living if state.is_active}

    def is_bystander(state: State) -> bool:
        is_launcher = state.pid in parents and state.rank is None
        return not state.is_active and (is_launcher or state.parent in active)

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
