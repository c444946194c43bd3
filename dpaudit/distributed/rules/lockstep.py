"""uneven-steps and collective-mismatch: the first collective on which the ranks of a group disagree."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from dpaudit.distributed.alignment import aligned, first, grouped, replicas
from dpaudit.distributed.evidence import Collective, CollectiveLog, Job, Pass, Rank
from dpaudit.distributed.phrases import line, per_rank, who
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location

CallsByRank = dict[int, Collective | None]  # what each rank does at one point; None: it has left the job


def disagreements(job: Job) -> Iterator[Finding]:
    """Yield at most one finding, since all that follows a disagreement is its consequence."""
    groups = aligned(job, lambda rank: rank.logs, lambda log: log.group)
    if any(first(logs).group.carries == "messages from any rank" for logs in groups):
        groups = [logs for logs in groups if first(logs).group.carries == "collectives"]
    for logs in groups:
        if by_rank := _first_disagreement(job, logs):
            yield _uneven_steps(job, by_rank) or _mismatch(by_rank)
            return
    yield from _deadlock(job, groups)


def _first_disagreement(job: Job, logs: dict[int, CollectiveLog]) -> CallsByRank | None:
    """Return what each rank does at the first collective where they differ, or None if they agree."""
    members = [job[rank] for rank in first(logs).group.ranks if rank in job]
    kept = {rank: {call.number: call for call in log.kept} for rank, log in logs.items()}
    counts = {rank.rank: logs[rank.rank].count if rank.rank in logs else 0 for rank in members}
    is_in_trouble = any(rank.is_stuck_or_ended_early for rank in members)

    def calls(number: int) -> dict[int, Collective]:
        return {rank: by_number[number] for rank, by_number in kept.items() if number in by_number}

    for number in sorted({number for by_number in kept.values() for number in by_number}):
        present = calls(number)
        gone = [rank.rank for rank in members if rank.status == "finished" and counts[rank.rank] == number]
        if (
            gone
            or len({call.operation.signature for call in present.values()}) > 1
            or _crossed(present, calls(number + 1))
        ):
            # DDP's own collectives are inferred, so they count only once the job has visibly stuck or failed.
            if is_in_trouble or all(call.operation.initiator == "call" for call in present.values()):
                return {**present, **dict.fromkeys(gone)}
            return None
    return None


def _crossed(now: dict[int, Collective], then: dict[int, Collective]) -> bool:
    """Return whether two ranks make the same two calls in opposite orders."""
    orders = {(_lines(now[rank]), _lines(then[rank])) for rank in now if rank in then}
    return any(earlier != later and (later, earlier) in orders for earlier, later in orders)


def _lines(collective: Collective) -> tuple[str, ...]:
    return tuple(map(line, collective.operation.stack))


def _place(collective: Collective) -> Location | None:
    return next(iter(collective.operation.stack), None)


def _describe_calls(by_rank: CallsByRank) -> list[str]:
    """Return a note for each group of ranks that make the same call, saying which and where."""
    texts = {
        rank: f"{collective.operation.text} at {', called from '.join(_lines(collective)[:2]) or line(None)}"
        if collective
        else "already at the end of the job"
        for rank, collective in sorted(by_rank.items())
    }
    return [f"{who(ranks)}: {text}" for text, ranks in grouped(texts).items()][:8]


def _parting(by_rank: CallsByRank) -> str:
    """Return a note on the ``if`` at which the ranks parted, or "" if all came through the same branches.

    One that they left by different sides is certain. Otherwise it is the one around some ranks' call that tests the
    rank, or failing that the innermost.
    """
    paths = {rank: call.operation.branches if call else () for rank, call in sorted(by_rank.items())}
    takers = {branch: [rank for rank in paths if branch in paths[rank]] for path in paths.values() for branch in path}
    if not (partial := [branch for branch, ranks in takers.items() if len(ranks) < len(paths)]):
        return ""
    forks = [branch for branch in partial if replace(branch, is_taken=not branch.is_taken) in takers]
    on_rank = [branch for branch in partial if "rank" in branch.location.source.lower()]
    branch = (forks or on_rank or partial)[0]
    others = who(rank for rank in paths if rank not in takers[branch])
    return (
        f"the ranks {'diverge' if forks else 'seem to diverge'} at {line(branch.location)}, "
        f"`{branch.location.source}`: it is {'true' if branch.is_taken else 'false'} on {who(takers[branch])}, "
        f"and {others} took a different path"
    )


def _distinct_calls(by_rank: CallsByRank) -> dict[int, Collective | None]:
    """Keep one rank for each distinct call, and return those calls by rank."""
    activities = {
        rank: collective and (collective.operation.signature, _lines(collective), collective.positions)
        for rank, collective in by_rank.items()
    }
    return {ranks[0]: by_rank[ranks[0]] for ranks in grouped(activities).values()}


def _uneven_steps(job: Job, by_rank: CallsByRank) -> Finding | None:
    """Return a finding if the disagreement is one rank taking a training step that another does not."""
    for (rank, stepping), (other, ahead) in permutations(_distinct_calls(by_rank).items(), 2):
        if stepping is None or (ahead and _lines(ahead) == _lines(stepping)):
            continue
        left = _loop_left(stepping, ahead, job[other])
        in_step = stepping.operation.initiator == "step"
        if (left and (in_step or _opens_step(stepping, job[rank], job[other]))) or (in_step and ahead is None):
            passes = _same_passes(job, left) if left else {}
            return finding(
                "uneven-steps",
                f"rank {rank} takes a step that rank {other} does not, and hangs waiting for it",
                location=_uneven_because(passes) or _place(stepping),
                notes=[*_describe_calls(by_rank), _batch_counts(passes), *_step_counts(job)],
                help="give every rank the same number of batches, and decide on all ranks together when to skip one "
                "or stop; or put the loop inside `with model.join():`",
                ranks=tuple(sorted(by_rank)),
            )
    return None


def _opens_step(collective: Collective, stepping: Rank, other: Rank) -> bool:
    """Return whether both ranks make this call for each batch, and ``stepping`` has yet to train on its batch."""

    def kept(rank: Rank) -> Iterator[Collective]:
        return (earlier for log in rank.logs for earlier in log.kept)

    stepped = any(
        earlier.operation.name == "gradients" and earlier.positions == collective.positions
        for earlier in kept(stepping)
    )
    return not stepped and any(_lines(earlier) == _lines(collective) for earlier in kept(other))


def _is_optional(collective: Collective, by_rank: CallsByRank) -> bool:
    """Return whether the call lies in a branch of an ``if`` that some other rank is not in."""
    return any(
        set(collective.operation.branches) - set(other.operation.branches) for other in by_rank.values() if other
    )


def _loop_left(stepping: Collective, ahead: Collective | None, other: Rank) -> Pass | None:
    """Return the other rank's pass over the loader that ``stepping`` reads, if that rank is further ahead."""
    open_loops = {(position.loader, position.number): position.batches for position in ahead.positions} if ahead else {}
    for position in stepping.positions:
        later = [seen for seen in other.passes if seen.loader == position.loader and seen.number >= position.number]
        if later and open_loops.get((position.loader, position.number), position.batches + 1) > position.batches:
            return later[0]
    return None


def _same_passes(job: Job, lead: Pass) -> dict[int, Pass]:
    key = (lead.loader, lead.number)
    return {number: seen for number, rank in job.items() for seen in rank.passes if (seen.loader, seen.number) == key}


def _uneven_because(passes: dict[int, Pass]) -> Location | None:
    """Return the line to blame for unequal numbers of batches."""
    if not passes:
        return None
    lead = first(passes)
    # A rank that ran out of data first had less of it. Otherwise the loop skipped a batch or ended early.
    ran_out = min((seen.batches for seen in passes.values() if seen.complete), default=None)
    had_less = ran_out is not None and any(seen.batches > ran_out for seen in passes.values())
    return (lead.divided_at if had_less else lead.skips_at) or lead.location


def _batch_counts(passes: dict[int, Pass]) -> str:
    if not passes:
        return ""
    lead, counts = first(passes), {rank: seen.batches for rank, seen in passes.items()}
    sizes = {rank: seen.size for rank, seen in passes.items() if seen.size is not None}
    drawn = f"batches drawn in pass {lead.number + 1} of the loop at {line(lead.location)}: {per_rank(counts)}"
    return drawn + (f"; the dataset's length is {per_rank(sizes)}" if len(set(sizes.values())) > 1 else "")


def _step_counts(job: Job) -> Iterator[str]:
    for models in replicas(job):
        counts = {rank: model.syncs for rank, model in models.items()}
        if len(set(counts.values())) > 1:
            yield f"gradient reductions of {first(models).name}: {per_rank(counts)}"


def _mismatch(by_rank: CallsByRank) -> Finding:
    """Word a disagreement: a call on some ranks only, different arguments, or different orders."""
    present = {rank: call for rank, call in by_rank.items() if call}
    callers = grouped({rank: call.operation for rank, call in present.items()})
    optional = {call.operation for call in present.values() if _is_optional(call, by_rank)}
    odd = min(callers, key=lambda call: (call not in optional, call.initiator == "step", len(callers[call])))
    names = {call.name for call in callers}
    if len(present) < len(by_rank) or len(names) > 1:
        message = f"{who(callers[odd])} alone made a collective call: {odd.text}"
        advice = "make every collective on all ranks of its group, in the same order"
        if odd.initiator != "call":
            advice = "build and call the DDP model on every rank; to run it on one rank, call model.module instead"
        elif any(call.initiator == "step" for call in callers):
            # The ranks' batches did not tell an extra step from an extra call.
            uneven = "if a rank left the training loop early, give all ranks the same number of steps"
            advice = f"{advice}; or, {uneven}" if odd in optional else f"{uneven}; otherwise {advice}"
    elif len({call.arguments for call in callers}) > 1:
        versions = dict.fromkeys(call.text for call in callers)
        message = f"ranks disagree on one collective: {wording.listing(versions, 3)}"
        advice = (
            "pass the same shape, dtype and options on every rank; pad to a common length, or use all_gather_object"
        )
        if odd.initiator != "call":
            advice = "give the model the same parameters and buffers on every rank"
        elif len({call.unit for call in callers}) > 1:
            advice = "call the same layers in the same order on every rank: choose them from a seed that all share"
    else:
        message = "ranks make the same collectives in different orders, so unrelated tensors are combined"
        advice = "make the calls in the same order on every rank"
    return finding(
        "collective-mismatch",
        message,
        location=next(iter(odd.stack), None),
        notes=[*_describe_calls(by_rank), _parting(by_rank)],
        help=advice,
        ranks=tuple(sorted(by_rank)),
    )


def _deadlock(job: Job, groups: list[dict[int, CollectiveLog]]) -> Iterator[Finding]:
    """Find ranks that wait for each other in different groups, or one that timed out while another was busy."""
    waiting: dict[int, Collective] = {}
    awaited: dict[int, set[int]] = {}
    for logs in groups:
        for number, log in logs.items():
            rank, latest = job[number], log.kept[-1]
            behind = {
                member
                for member in log.group.ranks
                if member in job and (logs[member].count if member in logs else 0) < log.count
            }
            if behind and rank.last_group == log.group and rank.location and rank.location == _place(latest):
                waiting[number], awaited[number] = latest, behind
    stuck = set(waiting)
    while free := {rank for rank in stuck if not awaited[rank] & stuck}:
        stuck -= free
    if stuck:
        calls: CallsByRank = {rank: waiting[rank] for rank in stuck}
        yield finding(
            "collective-mismatch",
            f"{who(stuck)} wait for each other in different collectives",
            location=_place(waiting[min(stuck)]),
            notes=[*_describe_calls(calls), _parting(calls)],
            help="use the same process group on every rank, and order the calls alike across groups",
            ranks=tuple(sorted(stuck)),
        )
        return
    for number, collective in waiting.items():
        busy = {
            rank: line(job[rank].location) for rank in awaited[number] if job[rank].status in ("running", "stopped")
        }
        if busy and job[number].status == "failed" and job[number].past_timeout:
            yield finding(
                "collective-mismatch",
                f"rank {number} timed out in a collective that {who(busy)} had not reached",
                location=_place(collective),
                notes=[
                    *_describe_calls({number: collective}),
                    _parting({number: collective, **dict.fromkeys(busy)}),
                    *(f"{who(ranks)}: busy at {place}" for place, ranks in grouped(busy).items()),
                ],
                help="make the call on every rank; if one is only slow, raise init_process_group's timeout",
                ranks=tuple(sorted({number, *busy})),
            )
            return
