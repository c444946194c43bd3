"""uneven-steps and collective-mismatch: the first collective on which the ranks of a group disagree."""

from collections.abc import Iterator
from itertools import permutations

from dpaudit.distributed.evidence import (
    Collective,
    CollectiveLog,
    Job,
    Pass,
    Rank,
    aligned,
    first,
    grouped,
    line,
    per_rank,
    replicas,
    who,
)
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location

Meeting = dict[int, Collective | None]  # what each rank does at one point; None: it has left the job


def disagreements(job: Job) -> Iterator[Finding]:
    """At most one finding, since all that follows a disagreement is its consequence."""
    groups = aligned(job, lambda rank: rank.logs, lambda log: log.group)
    if any(first(logs).group.carries == "messages from any rank" for logs in groups):
        groups = [logs for logs in groups if first(logs).group.carries == "collectives"]
    for logs in groups:
        if meeting := _first_disagreement(job, logs):
            yield _uneven_steps(job, meeting) or _mismatch(meeting)
            return
    yield from _deadlock(job, groups)


def _first_disagreement(job: Job, logs: dict[int, CollectiveLog]) -> Meeting | None:
    members = [job[rank] for rank in first(logs).group.ranks if rank in job]
    kept = {rank: {made.number: made for made in log.kept} for rank, log in logs.items()}
    counts = {rank.rank: logs[rank.rank].count if rank.rank in logs else 0 for rank in members}
    troubled = any(rank.troubled for rank in members)

    def calls(number: int) -> dict[int, Collective]:
        return {rank: made[number] for rank, made in kept.items() if number in made}

    for number in sorted({number for made in kept.values() for number in made}):
        present = calls(number)
        gone = [rank.rank for rank in members if rank.status == "finished" and counts[rank.rank] == number]
        if (
            gone
            or len({made.operation.contract for made in present.values()}) > 1
            or _crossed(present, calls(number + 1))
        ):
            # DDP's own collectives are inferred, so they count only once the job has visibly stuck or failed.
            if troubled or all(made.operation.kind == "call" for made in present.values()):
                return {**present, **dict.fromkeys(gone)}
            return None
    return None


def _crossed(now: dict[int, Collective], then: dict[int, Collective]) -> bool:
    """Whether two ranks make the same two calls in opposite orders."""
    orders = {(_lines(now[rank]), _lines(then[rank])) for rank in now if rank in then}
    return any(one != other and (other, one) in orders for one, other in orders)


def _lines(made: Collective) -> tuple[str, ...]:
    return tuple(map(line, made.operation.stack))


def _place(made: Collective) -> Location | None:
    return next(iter(made.operation.stack), None)


def _doings(meeting: Meeting) -> list[str]:
    texts = {
        rank: f"{made.operation.text} at {', called from '.join(_lines(made)[:2]) or line(None)}"
        if made
        else "already at the end of the job"
        for rank, made in sorted(meeting.items())
    }
    return [f"{who(ranks)}: {text}" for text, ranks in grouped(texts).items()][:8]


def _kinds(meeting: Meeting) -> dict[int, Collective | None]:
    """One rank for each distinct thing that is being done."""
    doings = {rank: made and (made.operation.contract, _lines(made), made.positions) for rank, made in meeting.items()}
    return {ranks[0]: meeting[ranks[0]] for ranks in grouped(doings).values()}


def _uneven_steps(job: Job, meeting: Meeting) -> Finding | None:
    for (rank, stepping), (other, ahead) in permutations(_kinds(meeting).items(), 2):
        if stepping is None or (ahead and _lines(ahead) == _lines(stepping)):
            continue
        left = _loop_left(stepping, ahead, job[other])
        in_step = stepping.operation.kind == "step"
        if (left and (in_step or _opens_step(stepping, job[rank], job[other]))) or (in_step and ahead is None):
            passes = _same_passes(job, left) if left else {}
            return finding(
                "uneven-steps",
                f"rank {rank} takes a step that rank {other} does not, and waits for it in vain",
                location=_uneven_because(passes) or _place(stepping),
                notes=[*_doings(meeting), _batch_counts(passes), *_step_counts(job)],
                help="give every rank the same number of batches, and decide on all ranks together when to skip one "
                "or stop; or put the loop inside `with model.join():`",
                ranks=tuple(sorted(meeting)),
            )
    return None


def _opens_step(made: Collective, own: Rank, other: Rank) -> bool:
    """Whether it is a call that both ranks make for a batch, and this one has yet to train on that batch."""

    def kept(rank: Rank) -> Iterator[Collective]:
        return (one for log in rank.logs for one in log.kept)

    stepped = any(one.operation.name == "gradients" and one.positions == made.positions for one in kept(own))
    return not stepped and any(_lines(one) == _lines(made) for one in kept(other))


def _is_optional(made: Collective, meeting: Meeting) -> bool:
    """Whether it lies in a branch that some other rank is not in."""
    return any(set(made.operation.guards) - set(other.operation.guards) for other in meeting.values() if other)


def _loop_left(stepping: Collective, ahead: Collective | None, other: Rank) -> Pass | None:
    """The other rank's pass over the loop that ``stepping`` is in, if that rank has got further through the data."""
    open_loops = {(at.loader, at.number): at.batches for at in ahead.positions} if ahead else {}
    for at in stepping.positions:
        later = [seen for seen in other.passes if seen.loader == at.loader and seen.number >= at.number]
        if later and open_loops.get((at.loader, at.number), at.batches + 1) > at.batches:
            return later[0]
    return None


def _same_passes(job: Job, one: Pass) -> dict[int, Pass]:
    key = (one.loader, one.number)
    return {number: seen for number, rank in job.items() for seen in rank.passes if (seen.loader, seen.number) == key}


def _uneven_because(passes: dict[int, Pass]) -> Location | None:
    if not passes:
        return None
    one = first(passes)
    # A rank that ran out of data first had less of it. Otherwise the loop skipped a batch or ended early.
    ran_out = min((seen.batches for seen in passes.values() if seen.complete), default=None)
    had_less = ran_out is not None and any(seen.batches > ran_out for seen in passes.values())
    return (one.division if had_less else one.shortcut) or one.location


def _batch_counts(passes: dict[int, Pass]) -> str:
    if not passes:
        return ""
    one, counts = first(passes), {rank: seen.batches for rank, seen in passes.items()}
    sizes = {rank: seen.size for rank, seen in passes.items() if seen.size is not None}
    drawn = f"batches drawn in pass {one.number + 1} of the loop at {line(one.location)}: {per_rank(counts)}"
    return drawn + (f"; the dataset's length is {per_rank(sizes)}" if len(set(sizes.values())) > 1 else "")


def _step_counts(job: Job) -> Iterator[str]:
    for models in replicas(job):
        counts = {rank: model.syncs for rank, model in models.items()}
        if len(set(counts.values())) > 1:
            yield f"gradient reductions of {first(models).name}: {per_rank(counts)}"


def _mismatch(meeting: Meeting) -> Finding:
    present = {rank: made for rank, made in meeting.items() if made}
    callers = grouped({rank: made.operation for rank, made in present.items()})
    optional = {made.operation for made in present.values() if _is_optional(made, meeting)}
    odd = min(callers, key=lambda made: (made not in optional, made.kind == "step", len(callers[made])))
    names = {made.name for made in callers}
    if len(present) < len(meeting) or len(names) > 1:
        message = f"{who(callers[odd])} alone made a collective call: {odd.text}"
        advice = "make every collective on all ranks of its group, in the same order"
        if odd.kind != "call":
            advice = "build and call the DDP model on every rank; to run it on one rank, call model.module instead"
        elif any(made.kind == "step" for made in callers):  # the ranks' batches did not tell which of the two it is
            uneven = "if a rank left the training loop early, give all ranks the same number of steps"
            advice = f"{advice}; or, {uneven}" if odd in optional else f"{uneven}; otherwise {advice}"
    elif len({made.terms for made in callers}) > 1:
        message = f"ranks disagree on one collective: {wording.listing(dict.fromkeys(m.text for m in callers), 3)}"
        advice = (
            "pass the same shape, dtype and options on every rank; pad to a common length, or use all_gather_object"
        )
        if odd.kind != "call":
            advice = "give the model the same parameters and buffers on every rank"
        elif len({made.unit for made in callers}) > 1:
            advice = "call the same layers in the same order on every rank: choose them from a seed that all share"
    else:
        message = "ranks make the same collectives in different orders, so unrelated tensors are combined"
        advice = "make the calls in the same order on every rank"
    return finding(
        "collective-mismatch",
        message,
        location=next(iter(odd.stack), None),
        notes=_doings(meeting),
        help=advice,
        ranks=tuple(sorted(meeting)),
    )


def _deadlock(job: Job, groups: list[dict[int, CollectiveLog]]) -> Iterator[Finding]:
    """Ranks that wait for each other in different groups, or one that gave up on a rank that was busy elsewhere."""
    waiting: dict[int, Collective] = {}
    awaited: dict[int, set[int]] = {}
    for logs in groups:
        for number, log in logs.items():
            rank, latest = job[number], log.kept[-1]
            behind = {r for r in log.group.ranks if r in job and (logs[r].count if r in logs else 0) < log.count}
            if behind and rank.last_group == log.group and rank.at and rank.at == _place(latest):
                waiting[number], awaited[number] = latest, behind
    stuck = set(waiting)
    while loose := {rank for rank in stuck if not awaited[rank] & stuck}:
        stuck -= loose
    if stuck:
        yield finding(
            "collective-mismatch",
            f"{who(stuck)} wait for each other in different collectives",
            location=_place(waiting[min(stuck)]),
            notes=_doings({rank: waiting[rank] for rank in stuck}),
            help="use the same process group on every rank, and order the calls alike across groups",
            ranks=tuple(sorted(stuck)),
        )
        return
    for number, made in waiting.items():
        busy = {rank: line(job[rank].at) for rank in awaited[number] if job[rank].status in ("running", "stopped")}
        if busy and any(word in job[number].error.lower() for word in ("timed out", "timeout")):
            yield finding(
                "collective-mismatch",
                f"rank {number} timed out in a collective that {who(busy)} had not reached",
                location=_place(made),
                notes=[
                    *_doings({number: made}),
                    *(f"{who(ranks)}: busy at {at}" for at, ranks in grouped(busy).items()),
                ],
                help="make the call on every rank; if one is only slow, raise init_process_group's timeout",
                ranks=tuple(sorted({number, *busy})),
            )
            return
