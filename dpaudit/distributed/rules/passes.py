"""stale-shuffle, padded-eval and missing-data: the order and the length of the passes over a loader."""

import math
from collections.abc import Hashable, Iterator

from dpaudit.distributed.evidence import Job, Judgement, Pass, aligned, first, line, unpack
from dpaudit.distributed.rules.overlap import Samples
from dpaudit.report import skip_codes, wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, NotChecked

UNLIKELY = 5000  # the odds against two shuffles agreeing, from which they are taken to be the same one


def same_passes(job: Job) -> list[dict[int, Pass]]:
    return aligned(job, lambda rank: rank.passes, lambda seen: (seen.loader, seen.number))


def is_evaluation(passes: dict[int, Pass]) -> bool:
    return len(passes) > 1 and all(seen.complete and seen.sampler and not seen.trained for seen in passes.values())


def indices_of(passes: dict[int, Pass]) -> Samples:
    limit = 2**32 >> max(seen.thinning for seen in passes.values())
    return {rank: [key for key in unpack(seen.indices) if key < limit] for rank, seen in passes.items()}


def stale_shuffles(job: Job) -> Iterator[Finding]:
    latest: dict[Hashable, dict[int, Pass]] = {}
    for passes in sorted(same_passes(job), key=lambda passes: first(passes).number):
        one = first(passes)
        if not all(seen.trained and seen.ended for seen in passes.values()):
            continue
        key = (one.loader, one.fed)
        before, latest[key] = latest.get(key, {}), passes
        # A long job keeps only its first and latest passes. One pass in between may be an evaluation.
        pairs = {
            r: (before[r], seen) for r, seen in passes.items() if r in before and seen.number - before[r].number <= 2
        }
        stale = {rank: seen for rank, (earlier, seen) in pairs.items() if _same_order(earlier, seen)}
        # The ranks' orders may be drawn with one seed, so a small shard says no more for being on every rank.
        orders = {seen.order or seen.rows for seen in stale.values()}
        if sum(math.lgamma(len(set(unpack(order))) + 1) for order in orders) < math.log(UNLIKELY):
            continue
        earlier, seen = pairs[min(stale)]
        unset = seen.epoch is not None and seen.epoch == earlier.epoch
        yield finding(
            "stale-shuffle",
            f"pass {seen.number + 1} over the data has the order of pass {earlier.number + 1}, though it is shuffled",
            location=seen.location,
            notes=[f"the {seen.sampler or 'dataset'}'s epoch was {seen.epoch} both times" if unset else ""],
            help=f"call {'sampler' if seen.sampler else 'dataset'}.set_epoch(epoch) before each epoch's loop begins"
            if unset
            else "seed the shuffle once, or with the epoch, and not with the same number before every epoch",
            ranks=tuple(stale),
        )


def _same_order(earlier: Pass, later: Pass) -> bool:
    one, other = (unpack(seen.order or seen.rows) for seen in (earlier, later))
    length = min(len(one), len(other))
    return later.shuffles and earlier.batches == later.batches and length > 0 and one[-length:] == other[-length:]


def replays(job: Job) -> Iterator[Finding]:
    """A shuffled loader that is read once while the model sees its batches twice, as with itertools.cycle."""
    for number, rank in job.items():
        inputs = {model.name: unpack(model.rows) for model in rank.models}
        trained = [seen for seen in rank.passes if seen.trained]
        for seen in trained:
            if not (seen.shuffles and seen.complete and seen.fed and len(trained) == 1):
                continue
            once, again = (inputs[seen.fed[0]][start : start + seen.samples] for start in (0, seen.samples))
            if once == again and math.lgamma(len(set(once)) + 1) > math.log(UNLIKELY):
                yield finding(
                    "stale-shuffle",
                    "the loader is read once, and its batches are then replayed in the same order",
                    location=seen.location,
                    help="iterate over the loader anew in each epoch, after sampler.set_epoch(epoch); "
                    "itertools.cycle keeps the first epoch's batches",
                    ranks=(number,),
                )


def padding(passes: dict[int, Pass]) -> int:
    """How many samples were repeated only to give every rank as many as the others."""
    one, ranks = first(passes), len(passes)
    alike = len({(seen.samples, seen.size, seen.table, seen.complete) for seen in passes.values()}) == 1
    if not (alike and one.complete and one.sampler and one.size):
        return 0
    total = one.samples * ranks
    filled = [math.ceil(one.size / step) * step for step in (ranks, ranks * one.batch_size)]
    if total not in filled or (one.samples >= one.size and total != filled[0]):
        return 0
    keys = [key for indices in indices_of(passes).values() for key in indices]
    repeats, extra = len(keys) - len(set(keys)), total - one.size
    return extra if repeats == extra or (repeats < extra and one.thinning) else 0


def padded_evaluations(job: Job, patient: bool) -> Iterator[Judgement]:
    for passes in same_passes(job):
        if not is_evaluation(passes) or not (extra := padding(passes)):
            continue
        one = first(passes)
        what = f"padded-eval in the loop at {line(one.location)}"
        padded = f"{wording.count(extra, 'sample')} of {one.size} came twice"
        poolings = [seen.pooling for seen in passes.values() if seen.pooling]
        if len(poolings) < len(passes):
            if one.number == 0:
                reason = f"{padded}, but no collective combined the ranks' results"
                yield NotChecked(what, reason, code=skip_codes.PADDED_EVAL)
            continue
        shortfalls = [pooling.shortfall for pooling in poolings if pooling.shortfall is not None]
        counted = len(shortfalls) == len(passes)
        if counted and sum(shortfalls) == extra:
            continue
        if any(pooling.may_trim for pooling in poolings) and not (counted and sum(shortfalls) == 0):
            if one.number == 0:
                reason = f"{padded}; the script may drop the repeats from the results, and dpaudit compare can tell"
                yield NotChecked(what, reason, code=skip_codes.PADDED_EVAL)
        elif (counted and sum(shortfalls) == 0) or not patient:  # a count may yet follow in another collective
            yield finding(
                "padded-eval",
                f"evaluation covers {one.samples * len(passes)} samples, but the dataset has {one.size}",
                location=one.origin or one.location,
                notes=[
                    f"{padded}, so that each of the {len(passes)} ranks has {one.samples}",
                    f"the results are combined by {poolings[0].text} at {line(poolings[0].location)}",
                ],
                help="shard without padding, with sampler=range(rank, len(data), world_size), and call model.module; "
                "or gather the results and drop the repeats",
                ranks=tuple(passes),
            )


def missing_samples(job: Job, patient: bool) -> Iterator[Finding]:
    world = first(job).world
    has_ended = not patient and len(job) == world and all(rank.status == "finished" for rank in job.values())
    for passes in same_passes(job):
        one = first(passes)
        known = world > 1 and (has_ended or len(passes) == world) and all(seen.complete for seen in passes.values())
        if known and one.shards and one.share and one.size and (cause := _missing_because(job, passes, has_ended)):
            count, why, advice = cause
            yield finding(
                "missing-data",
                f"about {count} of the {one.size} samples reach no rank",
                severity=None if count >= one.shards else "warning",
                location=one.origin or one.location,
                notes=[f"in pass {one.number + 1} of the loop at {line(one.location)}", why],
                help=advice,
                ranks=tuple(passes),
            )


def _missing_because(job: Job, passes: dict[int, Pass], has_ended: bool) -> tuple[int, str, str] | None:
    """How many samples are missing, why, and what to do."""
    one, world = first(passes), first(job).world
    shards, share, size = one.shards or 1, one.share or 0, one.size or 0
    everywhere = [seen for rank in job.values() for seen in rank.passes]
    read = {seen.shard for seen in everywhere if (seen.size, seen.shards) == (size, shards)}
    if None not in read and len(read) < shards:
        why = f"the sampler cuts the data into {shards} parts, of which the ranks read {len(read)}"
        advice = "read the loader on every rank, with the sampler's default num_replicas; on one rank, use no sampler"
        return size - share * len(read), why, advice
    is_halved = share - one.samples >= one.batch_size and abs(one.samples * world - share) < world * one.batch_size
    if is_halved and one.samples <= 0.6 * share:
        why = f"the sampler gives each rank {share}, and the batch sampler divides those between the ranks again"
        return (
            size - one.samples * shards,
            why,
            "divide the data once: give a loader no DistributedSampler if a framework shards it",
        )
    dropped = size - share * shards
    may_follow = not has_ended or any(seen.size == dropped for seen in everywhere)  # in a loader of their own
    if is_evaluation(passes) and one.pooling and 0 < dropped < shards and not may_follow:
        why = "the sampler drops them from an evaluation, to give every rank as many"
        return dropped, why, "use sampler=range(rank, len(data), world_size), and call model.module"
    return None
