"""Makes one report of those of several processes. Does not import torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from dpaudit.core.merging import merge
from dpaudit.core.session import Session
from dpaudit.processes.folder import State
from dpaudit.report.records import Finding, NotChecked, Results

REST = "the rest of the script"


def merge_states(session: Session, states: Sequence[State]) -> list[Finding]:
    # Where the reporting rank died and another took over, both have the ranks' calls.
    counted = {call.rank for state in states if state.has_ended for call in state.results.calls} - {None}
    new = []
    for state in states:
        calls = tuple(call for call in state.results.calls if state.has_ended or call.rank not in counted)
        new += merge(session, state.name, replace(state.results, calls=calls))
    return new


def early_ends(states: Iterable[State], refusals: Iterable[str], known: Results) -> Iterator[NotChecked]:
    """An entry for each process that took part and did not reach its end, unless the ranks have said so already."""
    yield from (NotChecked("a child process", reason, "inconclusive") for reason in refusals)
    said = {skip.what for skip in known.undecided}
    for state in states:
        who = "a child process" if state.rank is None else f"the job on rank {state.rank}"
        if not state.is_active or (what := f"the rest of {who}") in said:
            continue
        if state.failure:
            # A pool terminates its idle workers. Any status but an uncaught exception's is a message to the parent.
            is_meant = state.rank is None and (state.was_signalled or state.status not in (0, 1))
            yield NotChecked(what, state.failure, "limit" if is_meant else "inconclusive")
        elif not state.has_ended and not state.is_alive:
            yield NotChecked(what, "it was killed or crashed, perhaps for lack of memory", "inconclusive")
        elif not state.has_ended and state.reports:
            yield NotChecked(what, "it was still running; wait for it inside the watch", "inconclusive")
