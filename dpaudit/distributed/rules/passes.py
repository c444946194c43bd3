"""stale-shuffle, padded-eval and missing-data: the order and the length of the passes over a loader."""

import math
from collections.abc import Hashable, Iterator, Sequence

from dpaudit.core import tolerances
from dpaudit.distributed.alignment import aligned, first
from dpaudit.distributed.evidence import Job, Outcome, Pass, unpack
from dpaudit.distributed.phrases import line
from dpaudit.distributed.rules.overlap import Samples
from dpaudit.report import skip_codes, wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, NotChecked


def same_passes(job: Job) -> list[dict[int, Pass]]:
    """Return ``{rank: pass}`` for each pass over each loader."""
    return aligned(job, lambda rank: rank.passes, lambda seen: (seen.loader, seen.number))


def is_evaluation(passes: dict[int, Pass]) -> bool:
    """Return whether several ranks read this pass to its end, through a sampler, and none trained on it."""
    return len(passes) > 1 and all(seen.complete and seen.sampler and not seen.trained for seen in passes.values())


def main_passes(side: dict[int, Pass], loops: Sequence[dict[int, Pass]]) -> list[dict[int, Pass]]:
    """Return the passes over the loader that sets the steps, if ``side`` is a side loader's pass; or else [].

    A side loader only adds to the batch of a main one, as one of noise, anchors or class images does. It is read after
    that batch in each step, does not give most of the data, and neither ends the epoch nor is dropped with it.
    """
    lead = first(side)
    same_loader = [seen for passes in loops for seen in passes.values() if seen.loader == lead.loader]
    latest = max(seen.number for seen in same_loader)
    if any(seen.number < latest and seen.batches > 1 and not seen.complete for seen in same_loader):
        return []
    for name in dict.fromkeys(name for seen in same_loader for name in seen.read_beside):
        mains = [passes for passes in loops if first(passes).loader == name and passes.keys() >= side.keys()]
        leads = list(map(first, mains))
        if sum(main.batches for main in leads) < 2:  # the script only took a look at it
            continue
        gives_most = lead.batch_size > leads[0].batch_size and (lead.size or math.inf) > (leads[0].size or 0)
        is_outlasted = any(
            main.complete and seen.complete and _length(main) > _length(seen) for main in leads for seen in same_loader
        )
        if not gives_most and (is_outlasted or not lead.is_zipped_with(leads[0])):
            return mains
    return []


def _length(seen: Pass) -> int:
    """Return the number of batches in a pass, with those that ``--quick`` skipped."""
    return math.ceil(seen.samples / max(seen.batch_size, 1))


def indices_of(passes: dict[int, Pass]) -> Samples:
    """Return each rank's hashed sampler indices, thinned to the same range on all ranks."""
    limit = 2**32 >> max(seen.thinning for seen in passes.values())
    return {rank: [key for key in unpack(seen.indices) if key < limit] for rank, seen in passes.items()}


def stale_shuffles(job: Job) -> Iterator[Finding]:
    """Yield a finding where a shuffled loader gives two epochs the same order, as without ``set_epoch``."""
    latest: dict[Hashable, dict[int, Pass]] = {}
    loops = same_passes(job)
    for passes in sorted(loops, key=lambda passes: first(passes).number):
        lead = first(passes)
        if not all(seen.trained and seen.ended for seen in passes.values()):
            continue
        key = (lead.loader, lead.fed)
        before, latest[key] = latest.get(key, {}), passes
        # A long job keeps only its first and latest passes. One pass in between may be an evaluation.
        pairs = {
            rank: (before[rank], seen)
            for rank, seen in passes.items()
            if rank in before and seen.number - before[rank].number <= 2
        }
        stale = {rank: seen for rank, (earlier, seen) in pairs.items() if _same_order(earlier, seen)}
        # The ranks' orders may be drawn with one seed, so a small shard says no more for being on every rank.
        odds_by_order = {seen.order or seen.rows: _log_odds(seen) for seen in stale.values()}
        if sum(odds_by_order.values()) < math.log(tolerances.SAME_SHUFFLE_ODDS):
            continue
        earlier, seen = pairs[min(stale)]
        unset = seen.epoch is not None and seen.epoch == earlier.epoch
        # Each pass over such a side loader meets other samples of the main one.
        is_harmless = not seen.sharding and main_passes(passes, loops)
        yield finding(
            "stale-shuffle",
            f"pass {seen.number + 1} over the shuffled data has the same order as pass {earlier.number + 1}",
            severity="info" if is_harmless else None,
            location=seen.location,
            notes=[f"the {seen.sampler or 'dataset'}'s epoch was {seen.epoch} both times" if unset else ""],
            help=f"call {'sampler' if seen.sampler else 'dataset'}.set_epoch(epoch) before each epoch's loop begins"
            if unset
            else "seed the shuffle once, or with the epoch, and not with the same number before every epoch",
            ranks=tuple(stale),
        )


def _log_odds(seen: Pass) -> float:
    """Return the logarithm of the number of ways in which a shuffle could have given the indices that are compared."""
    count = len(set(unpack(seen.head or seen.order or seen.rows)))
    among = max(seen.samples, count) if seen.head else count
    return math.lgamma(among + 1) - math.lgamma(among - count + 1)


def _same_order(earlier: Pass, later: Pass) -> bool:
    """Return whether two passes of a shuffling loader ended on the same samples in the same order.

    ``--quick`` skips other batches in each pass, so there the first ones are compared.
    """
    if later.head:
        head = unpack(later.head)
        return later.shuffles and head == unpack(earlier.head or earlier.order)[: len(head)]
    earlier_order, later_order = (unpack(seen.order or seen.rows) for seen in (earlier, later))
    length = min(len(earlier_order), len(later_order))
    return (
        later.shuffles
        and earlier.batches == later.batches
        and length > 0
        and earlier_order[-length:] == later_order[-length:]
    )


def replays(job: Job) -> Iterator[Finding]:
    """Find a shuffled loader that is read once while the model sees its batches twice, as with itertools.cycle."""
    for number, rank in job.items():
        inputs = {model.name: unpack(model.rows) for model in rank.models}
        trained = [seen for seen in rank.passes if seen.trained]
        for seen in trained:
            if not (seen.shuffles and seen.complete and seen.fed and seen.fed[0] in inputs and len(trained) == 1):
                continue
            once, again = (inputs[seen.fed[0]][start : start + seen.samples] for start in (0, seen.samples))
            if once == again and math.lgamma(len(set(once)) + 1) > math.log(tolerances.SAME_SHUFFLE_ODDS):
                yield finding(
                    "stale-shuffle",
                    "the loader is read once, and its batches are then replayed in the same order",
                    location=seen.location,
                    help="iterate over the loader anew in each epoch, after sampler.set_epoch(epoch); "
                    "itertools.cycle keeps the first epoch's batches",
                    ranks=(number,),
                )


def padding(passes: dict[int, Pass]) -> int:
    """Return how many samples were repeated only to give all ranks the same number as the others."""
    lead, ranks = first(passes), len(passes)
    alike = len({(seen.samples, seen.size, seen.dataset_digest, seen.complete) for seen in passes.values()}) == 1
    if not (alike and lead.complete and lead.sampler and lead.size):
        return 0
    total = lead.samples * ranks
    filled = [math.ceil(lead.size / step) * step for step in (ranks, ranks * lead.batch_size)]
    if total not in filled or (lead.samples >= lead.size and total != filled[0]):
        return 0
    keys = [key for indices in indices_of(passes).values() for key in indices]
    repeats, extra = len(keys) - len(set(keys)), total - lead.size
    return extra if repeats == extra or (repeats < extra and lead.thinning) else 0


def padded_evaluations(job: Job, provisional: bool) -> Iterator[Outcome]:
    """Yield a finding where repeated samples count in an evaluation's result, or an entry if that is unknown."""
    for passes in same_passes(job):
        if not is_evaluation(passes) or not (extra := padding(passes)):
            continue
        lead = first(passes)
        what = f"padded-eval in the loop at {line(lead.location)}"
        padded = f"{wording.count(extra, 'sample')} of {lead.size} came from the loader twice"
        aggregations = [seen.aggregation for seen in passes.values() if seen.aggregation]
        if len(aggregations) < len(passes):
            if lead.number == 0:
                reason = f"{padded}, but no collective combined the ranks' results"
                yield NotChecked(what, reason, code=skip_codes.PADDED_EVAL)
            continue
        shortfalls = [aggregation.shortfall for aggregation in aggregations if aggregation.shortfall is not None]
        counted = len(shortfalls) == len(passes)
        if counted and sum(shortfalls) == extra:
            continue
        if any(aggregation.may_drop_padding for aggregation in aggregations) and not (counted and sum(shortfalls) == 0):
            if lead.number == 0:
                reason = f"{padded}; the script may drop the repeats from the results, and dpaudit compare can tell"
                yield NotChecked(what, reason, code=skip_codes.PADDED_EVAL)
        elif (counted and sum(shortfalls) == 0) or not provisional:  # a count may yet follow in another collective
            yield finding(
                "padded-eval",
                f"evaluation covers {lead.samples * len(passes)} samples, but the dataset has {lead.size}",
                location=lead.made_at or lead.location,
                notes=[
                    f"{padded}, so that each of the {len(passes)} ranks has {lead.samples}",
                    f"the results are combined by {aggregations[0].text} at {line(aggregations[0].location)}",
                ],
                help="shard without padding, with sampler=range(rank, len(data), world_size), and call model.module; "
                "or gather the results and drop the repeats",
                ranks=tuple(passes),
            )


def missing_samples(job: Job, provisional: bool) -> Iterator[Finding]:
    """Yield a finding for each pass in which part of the dataset reaches no rank."""
    world_size = first(job).world_size
    has_ended = not provisional and len(job) == world_size and all(rank.status == "finished" for rank in job.values())
    for passes in same_passes(job):
        lead = first(passes)
        known = (
            world_size > 1
            and (has_ended or len(passes) == world_size)
            and all(seen.complete for seen in passes.values())
        )
        if known and lead.shards and lead.share and lead.size and (cause := _missing_because(job, passes, has_ended)):
            count, why, advice = cause
            if count <= 0:  # the sampler draws more than the dataset has, so its share says nothing of what is left
                continue
            yield finding(
                "missing-data",
                f"about {count} of the {lead.size} samples reach no rank",
                severity=None if count >= lead.shards else "warning",
                location=lead.made_at or lead.location,
                notes=[f"in pass {lead.number + 1} of the loop at {line(lead.location)}", why],
                help=advice,
                ranks=tuple(passes),
            )


def _missing_because(job: Job, passes: dict[int, Pass], has_ended: bool) -> tuple[int, str, str] | None:
    """Return how many samples are missing, why, and what to do; None if none is known to be."""
    lead, world_size = first(passes), first(job).world_size
    shards, share, size = lead.shards or 1, lead.share or 0, lead.size or 0
    everywhere = [seen for rank in job.values() for seen in rank.passes]
    read = {seen.shard for seen in everywhere if (seen.size, seen.shards) == (size, shards)}
    if None not in read and len(read) < shards:
        why = f"the sampler cuts the data into {shards} parts, of which the ranks read {len(read)}"
        advice = "read the loader on every rank, with the sampler's default num_replicas; on one rank, use no sampler"
        return size - share * len(read), why, advice
    is_halved = (
        share - lead.samples >= lead.batch_size
        and abs(lead.samples * world_size - share) < world_size * lead.batch_size
    )
    if is_halved and lead.samples <= tolerances.SHARDED_TWICE_SHARE * share:
        why = f"the sampler gives each rank {share}, and the batch sampler divides those between the ranks again"
        return (
            size - lead.samples * shards,
            why,
            "divide the data once: give a loader no DistributedSampler if a framework shards it",
        )
    dropped = size - share * shards
    may_follow = not has_ended or any(seen.size == dropped for seen in everywhere)  # in a loader of their own
    if is_evaluation(passes) and lead.aggregation and 0 < dropped < shards and not may_follow:
        why = "the sampler drops them from an evaluation, to give all ranks the same number"
        return dropped, why, "use sampler=range(rank, len(data), world_size), and call model.module"
    return None
