"""Decides whether a job whose processes are all stalled is deadlocked. Does not import torch."""

from collections import Counter
from collections.abc import Sequence

from dpaudit.distributed.rules import HANGS
from dpaudit.processes.folder import ProcessState
from dpaudit.report.records import Results

# The seconds for which every process must be stalled before the supervisor acts.
EXPLAINED = 3.0  # to end a job if a finding, a dead rank or Ctrl-C explains the stall
UNEXPLAINED = 10.0  # to end a job whose ranks all wait in collectives
WORTH_SHOWING = 30.0  # to show where any other job waits; healthy jobs sleep and download too


def all_stalled(living: Sequence[ProcessState], seconds: float) -> bool:
    """Return whether there are living processes, and each has been stalled for this long."""
    return bool(living) and all(state.stall and state.stall.seconds >= seconds for state in living)


def is_diagnosed(living: Sequence[ProcessState], results: Results) -> bool:
    """Return whether the job is stalled in a collective, and a finding says why it hangs."""
    is_explained = any(finding.rule in HANGS and finding.severity == "error" for finding in results.findings)
    return is_explained and all_stalled(living, EXPLAINED) and any(map(_is_in_collective, living))


def ranks_among(states: Sequence[ProcessState]) -> list[ProcessState]:
    """Return the states of the ranks, without the workers that merely inherited their parent's RANK."""
    ranks = {state.pid: state.rank for state in states}
    return [state for state in states if state.rank not in (None, ranks.get(state.parent_pid))]


def has_all_ranks(states: Sequence[ProcessState]) -> bool:
    """Return whether every rank has started under this supervisor. One from before an elastic restart may return."""
    starts = Counter(state.rank for state in ranks_among(states))
    living = [state for state in states if state.is_alive]
    attempt = max((starts[state.rank] for state in living), default=1) or 1
    present = {rank for rank in starts if starts[rank] >= attempt} | {state.rank for state in living}
    return all(state.world_size <= max(len(present - {None}), 1) for state in living)


def is_hopeless(living: Sequence[ProcessState], seconds: float) -> bool:
    """Return whether all who could complete a collective wait in one. A rank that sleeps or downloads may arrive."""
    parents = {state.parent_pid for state in living}
    active = {state.pid for state in living if state.is_active}
    ranks = ranks_among(living)

    def is_bystander(state: ProcessState) -> bool:
        """Return whether this is a launcher or a worker, which takes no part in collectives."""
        return not (state.is_active or state in ranks) and (state.pid in parents or state.parent_pid in active)

    others = [state for state in living if not _is_in_collective(state)]
    if _has_duplicate_rank(living):  # the ranks wait for their workers, in no collective
        others = [state for state in others if not state.is_active]
    return all_stalled(living, seconds) and len(others) < len(living) and all(map(is_bystander, others))


def _has_duplicate_rank(living: Sequence[ProcessState]) -> bool:
    """Return whether a process waits to join a process group as a rank that another has taken.

    A DataLoader worker does that if it is not forked, and the script calls ``init_process_group`` at its top level.
    """
    taken = {(state.rank, state.world_size) for state in living if state.is_active and state.world_size > 1}
    joining = (state for state in living if not state.is_active and _is_in_collective(state))
    return any((state.rank, state.world_size) in taken for state in joining)


def places(living: Sequence[ProcessState]) -> list[str]:
    """Return a line of text for each thread of each stalled process, saying where it waits."""
    return [
        f"{f'process {state.pid}' if state.rank is None else f'rank {state.rank}'}, {thread}"
        for state in sorted(living, key=lambda state: state.rank or 0)
        if state.stall
        for thread in state.stall.threads
    ]


def _is_in_collective(state: ProcessState) -> bool:
    return bool(state.stall and state.stall.in_collective)
