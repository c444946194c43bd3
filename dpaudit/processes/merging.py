"""Merges the results of a job's processes into one report. Does not import torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from dpaudit.core.merging import merge
from dpaudit.core.session import Session
from dpaudit.processes.folder import ProcessState
from dpaudit.report import skip_codes
from dpaudit.report.records import Finding, NotChecked, NotCheckedKind, Results


def script_cut_short(reason: str, kind: NotCheckedKind = "limit") -> NotChecked:
    """Return the report's entry for a script that did not reach its end."""
    return NotChecked("the rest of the script", reason, kind, skip_codes.SCRIPT_CUT_SHORT)


def merge_states(session: Session, states: Sequence[ProcessState]) -> list[Finding]:
    """Add each process's results to the session, and return the findings that are new to it."""
    # Where the reporting rank died and another took over, both have the ranks' calls.
    ended_ranks = {call.rank for state in states if state.has_ended for call in state.results.calls} - {None}
    new_findings = []
    for state in states:
        calls = tuple(call for call in state.results.calls if state.has_ended or call.rank not in ended_ranks)
        new_findings += merge(session, state.name, replace(state.results, calls=calls))
    return new_findings


def early_ends(states: Iterable[ProcessState], join_errors: Iterable[str], known: Results) -> Iterator[NotChecked]:
    """Yield an entry for each active process that did not reach its end, unless ``known`` has one already."""
    yield from (NotChecked("a child process", reason, "inconclusive") for reason in join_errors)
    already_listed = {skip.ranks for skip in known.undecided if skip.code == skip_codes.PROCESS_CUT_SHORT}
    for state in states:
        who = "a child process" if state.rank is None else f"the job on rank {state.rank}"
        ranks = () if state.rank is None else (state.rank,)
        if not state.is_active or ranks in already_listed:
            continue
        cut_short = partial(NotChecked, f"the rest of {who}", code=skip_codes.PROCESS_CUT_SHORT, ranks=ranks)
        if state.failure:
            # A pool terminates its idle workers. Any status but an uncaught exception's is a message to the parent.
            is_deliberate = state.rank is None and (state.was_signalled or state.exit_status not in (0, 1))
            yield cut_short(state.failure, "limit" if is_deliberate else "inconclusive")
        elif not state.has_ended and not state.is_alive:
            yield cut_short("it was killed or crashed, perhaps for lack of memory", "inconclusive")
        elif not state.has_ended and state.is_reporter:
            yield cut_short("it was still running; wait for it inside the watch", "inconclusive")
