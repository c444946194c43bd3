"""duplicate-data, stale-shuffle and padded-eval: which samples each rank really loaded."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from dpaudit import wording
from dpaudit.records import Finding, NotChecked, Severity
from dpaudit.rules.catalog import finding
from dpaudit.rules.ranks.evidence import (
    Job,
    Model,
    Outcome,
    Pass,
    aligned,
    first,
    line,
    per_rank,
    replicas,
    unpack,
    who,
)

Samples = dict[int, list[int]]  # each rank's indices or row digests

BEYOND_CHANCE = 8  # repeats that all fall across two ranks, and none within one, do so once in 2**8 times
UNLIKELY = 5000  # the odds against two shuffles agreeing, from which they are taken to be the same one
SHARD = "give each rank its own part: DataLoader(data, sampler=DistributedSampler(data))"


@dataclass(frozen=True)
class Overlap:
    ranks: tuple[int, ...]
    shared: int
    distinct: int
    identical: bool = False
    severity: Severity = "error"


def duplicates(job: Job) -> Iterator[Outcome]:
    loops = _loops(job)
    for models in replicas(job):
        model = first(models)
        if not model.wrapped or len(models) < 2:
            continue
        fed = [
            {rank: seen for rank, seen in passes.items() if rank in models and model.name in seen.fed}
            for passes in loops
        ]
        fed = [passes for passes in fed if len(passes) > 1]
        for passes in fed:
            yield from _duplicates_in_pass(passes)
        # While a loader's evidence is still on its way from some rank, the inputs would only say the same less well.
        if not fed and not any(model.name in seen.fed for rank in models for seen in job[rank].passes):
            yield from _duplicates_in_inputs(models)
    for passes in loops:
        yield from _duplicates_by_workers(passes)
        if _is_evaluation(passes) and _same_dataset(passes) and not _padding(passes):
            overlap = _index_overlap(passes)
            # Every rank may evaluate the whole set. A share that overlaps another's counts some samples twice.
            if overlap and overlap.shared < overlap.distinct and first(passes).pooling:
                yield _duplicate_finding(passes, overlap, "evaluate")


def _loops(job: Job) -> list[dict[int, Pass]]:
    return aligned(job, lambda rank: rank.passes, lambda seen: (seen.loop, seen.number))


def _is_evaluation(passes: dict[int, Pass]) -> bool:
    return len(passes) > 1 and all(seen.complete and seen.sampler and not seen.trained for seen in passes.values())


def _same_dataset(passes: dict[int, Pass]) -> bool:
    """Whether an index means the same sample on every rank."""
    one = first(passes)
    return bool(one.sampler and (one.table or one.sharding)) and len({seen.table for seen in passes.values()}) == 1


def _duplicates_in_pass(passes: dict[int, Pass]) -> Iterator[Outcome]:
    one = first(passes)
    if _padding(passes):
        return
    by_index = _index_overlap(passes) if one.sampler else None
    unknown_rows = bool(one.sampler) and len({(seen.table, seen.size) for seen in passes.values()}) == 1
    if _same_dataset(passes) or (unknown_rows and not by_index):
        overlap = by_index
    else:
        rows = {rank: unpack(seen.rows) for rank, seen in passes.items()}
        overlap = _row_overlap(rows, one.batch_size, all(seen.ended for seen in passes.values()))
        what = f"duplicate-data in the loop at {line(one.location)}"
        if not overlap and unknown_rows and one.number == 0:
            yield NotChecked(what, "ranks load the same indices but get different values: other data, or augmentation")
        elif not any(rows.values()) and one.number == 0:
            yield NotChecked(what, "its batches hold no tensors, arrays or strings to compare")
    if overlap:
        yield _duplicate_finding(passes, overlap, "train on")


def _indices(passes: dict[int, Pass]) -> Samples:
    limit = 2**32 >> max(seen.thinning for seen in passes.values())
    return {rank: [key for key in unpack(seen.indices) if key < limit] for rank, seen in passes.items()}


def _index_overlap(passes: dict[int, Pass]) -> Overlap | None:
    samples = _indices(passes)
    overlap = _overlap(samples)
    if overlap is None or overlap.identical:
        return overlap
    if any(seen.replacement for seen in passes.values()) or _repeats_within(samples):
        return overlap if _beyond_chance(samples) else None
    # Until a pass is over, a few shared samples may turn out to be padding.
    over = all(seen.complete for seen in passes.values())
    return overlap if over or overlap.shared >= len(passes) * first(passes).batch_size else None


def _row_overlap(samples: Samples, batch_size: int, ended: bool) -> Overlap | None:
    """Equal rows may be distinct samples, so they count only if the ranks share more than each repeats itself."""
    overlap = _overlap(samples)
    if overlap is None or overlap.identical:
        return overlap
    if len({len(rows) for rows in samples.values()}) == 1:  # the last batch may have been filled up with early rows
        early = {rank: rows[:-batch_size] for rank, rows in samples.items()}
        tails = {row for rows in samples.values() for row in rows[-batch_size:]}
        if not _overlap(early) and first(samples)[0] in tails:
            return None
    if _beyond_chance(samples):
        return overlap
    if ended and overlap.shared >= max(4, overlap.distinct / 10) and not _repeats_within(samples):
        return Overlap(overlap.ranks, overlap.shared, overlap.distinct, severity="warning")
    return None


def _overlap(samples: Samples) -> Overlap | None:
    holders = Counter(key for keys in samples.values() for key in set(keys))
    ranks = tuple(rank for rank, keys in samples.items() if any(holders[key] > 1 for key in keys))
    if not ranks:
        return None
    length = min(len(samples[rank]) for rank in ranks)
    orders = {tuple(samples[rank][:length]) for rank in ranks}
    # The same order is no accident, unless so few values are in it that it says little.
    surprise = sum(times * math.log2(length / times) for times in Counter(next(iter(orders))).values())
    identical = len(orders) == 1 and surprise >= 2 * BEYOND_CHANCE
    return Overlap(ranks, sum(times > 1 for times in holders.values()), len(holders), identical)


def _repeats_within(samples: Samples) -> int:
    return sum(math.comb(times, 2) for keys in samples.values() for times in Counter(keys).values())


def _beyond_chance(samples: Samples) -> bool:
    """Whether some rank matches the others far more often than the ranks match themselves."""
    rate = _repeats_within(samples) / max(1, sum(math.comb(len(keys), 2) for keys in samples.values()))
    everyone = Counter(key for keys in samples.values() for key in keys)
    total = everyone.total()
    for keys in samples.values():
        own = Counter(keys)
        matches = sum(times * (everyone[key] - times) for key, times in own.items())
        shared = sum(everyone[key] > times for key, times in own.items())
        if shared >= BEYOND_CHANCE * math.log2(len(samples)) + 4 * rate * len(keys) * (
            total - len(keys)
        ) * shared / max(matches, 1):
            return True
    return False


def _duplicate_finding(passes: dict[int, Pass], overlap: Overlap, verb: str) -> Finding:
    involved = {rank: passes[rank] for rank in overlap.ranks}
    one = first(involved)
    cause, advice = "", SHARD
    if not one.sampler:
        cause = "an iterable dataset is not divided by the DataLoader"
        advice = (
            "in __iter__, yield only this rank's part: islice(samples, dist.get_rank(), None, dist.get_world_size())"
        )
    elif not one.sharding:
        cause = f"the loader's {one.sampler} does not divide the samples between the ranks"
    elif len({seen.shard for seen in involved.values()}) < len(involved):
        cause = f"the sampler's rank is {per_rank({rank: seen.shard for rank, seen in involved.items()})}"
        advice = "leave out the sampler's rank and num_replicas, or pass the global rank and the world size"
    elif len({(seen.sharding, seen.epoch) for seen in involved.values()}) > 1:
        settings = {rank: f"({seen.sharding}, epoch={seen.epoch})" for rank, seen in involved.items()}
        cause = f"each rank cuts its part from another order: the sampler has {per_rank(settings)}"
        advice = "give the sampler the same seed, and call set_epoch with the same number, on every rank"
    else:
        cause = "the samplers agree, so the datasets themselves are in different orders or overlap"
        advice = "build, shuffle and split the dataset with the same seed on every rank"
    return finding(
        "duplicate-data",
        f"{who(overlap.ranks)} {verb} {'the very same batches' if overlap.identical else 'overlapping samples'}",
        severity=overlap.severity,
        location=one.origin or one.location,
        notes=[f"{_extent(overlap)} in pass {one.number + 1} of the loop at {line(one.location)}", cause],
        help=advice,
        ranks=overlap.ranks,
    )


def _extent(overlap: Overlap) -> str:
    return f"{overlap.shared} of the {overlap.distinct} samples compared went to more than one rank"


def _duplicates_in_inputs(models: dict[int, Model]) -> Iterator[Outcome]:
    """For batches that no DataLoader accounts for. Epochs are unknown, so compare up to a rank's first repeat."""
    one = first(models)
    if any(model.batches < 2 for model in models.values()):
        if one.syncs:
            yield NotChecked(f"duplicate-data in {one.name}", "no DataLoader fed it, and its inputs did not vary")
        return
    samples = {rank: unpack(model.rows) for rank, model in models.items()}
    overlap = _overlap(samples)
    if overlap and not overlap.identical:
        length = min(map(_until_repeat, samples.values()))
        samples = {rank: rows[:length] for rank, rows in samples.items()}
        opening = {rank: rows[: length // len(samples)] for rank, rows in samples.items()}
        holders = Counter(row for rows in samples.values() for row in rows)
        shards_rotate = not _overlap(opening) and all(holders[rows[0]] > 1 for rows in samples.values())
        overlap = _overlap(samples) if _beyond_chance(samples) and not shards_rotate else None
    if overlap:
        yield finding(
            "duplicate-data",
            f"{who(overlap.ranks)} train on {'the very same batches' if overlap.identical else 'overlapping samples'}",
            location=one.forward_at,
            notes=[f"{_extent(overlap)}, judging by the model's inputs"],
            help="give each rank its own samples: slice the data by rank, or seed the draw of batches with the rank",
            model=one.name,
            ranks=overlap.ranks,
        )


def _until_repeat(rows: list[int]) -> int:
    firsts: dict[int, int] = {}
    return next((at for at, row in enumerate(rows) if firsts.setdefault(row, at) != at), len(rows))


def _duplicates_by_workers(passes: dict[int, Pass]) -> Iterator[Finding]:
    """Workers take turns, so those that all read the whole stream deliver each batch several times in a row."""
    for rank, seen in passes.items():
        if seen.sampler or seen.workers < 2 or not seen.trained:
            continue
        rows, size = unpack(seen.rows), seen.batch_size
        batches = [tuple(rows[turn * size : (turn + 1) * size]) for turn in range(2 * seen.workers)]
        rounds = set(batches[: seen.workers]), set(batches[seen.workers :])
        if all(batches) and len(rounds[0]) == len(rounds[1]) == 1 and rounds[0] != rounds[1]:
            yield finding(
                "duplicate-data",
                f"each of the loader's {seen.workers} workers yields the same samples",
                location=seen.origin or seen.location,
                help="in __iter__, divide the samples by torch.utils.data.get_worker_info() as well as by rank",
                ranks=(rank,),
            )


def stale_shuffles(job: Job) -> Iterator[Finding]:
    latest: dict[tuple[str, str], dict[int, Pass]] = {}
    for passes in sorted(_loops(job), key=lambda passes: first(passes).number):
        one = first(passes)
        if not all(seen.trained and seen.shuffles and seen.ended for seen in passes.values()):
            continue
        before, latest[one.loop, one.dataset] = latest.get((one.loop, one.dataset), {}), passes
        pairs = {rank: (before[rank], seen) for rank, seen in passes.items() if rank in before}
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


def _same_order(earlier: Pass, later: Pass) -> bool:
    one, other = (unpack(seen.order or seen.rows) for seen in (earlier, later))
    length = min(len(one), len(other))
    return earlier.batches == later.batches and length > 0 and one[-length:] == other[-length:]


def _padding(passes: dict[int, Pass]) -> int:
    """How many samples were repeated only to give every rank as many as the others."""
    one, ranks = first(passes), len(passes)
    alike = len({(seen.samples, seen.size, seen.table, seen.complete) for seen in passes.values()}) == 1
    if not (alike and one.complete and one.sampler and one.size):
        return 0
    total = one.samples * ranks
    filled = [math.ceil(one.size / step) * step for step in (ranks, ranks * one.batch_size)]
    if total not in filled or (one.samples >= one.size and total != filled[0]):
        return 0
    keys = [key for indices in _indices(passes).values() for key in indices]
    repeats, extra = len(keys) - len(set(keys)), total - one.size
    return extra if repeats == extra or (repeats < extra and one.thinning) else 0


def padded_evaluations(job: Job, patient: bool) -> Iterator[Outcome]:
    for passes in _loops(job):
        if not _is_evaluation(passes) or not (extra := _padding(passes)):
            continue
        one = first(passes)
        what = f"padded-eval in the loop at {line(one.location)}"
        padded = f"{wording.count(extra, 'sample')} of {one.size} came twice"
        poolings = [seen.pooling for seen in passes.values() if seen.pooling]
        if len(poolings) < len(passes):
            if one.number == 0:
                yield NotChecked(what, f"{padded}, but no collective combined the ranks' results")
            continue
        shortfalls = [pooling.shortfall for pooling in poolings if pooling.shortfall is not None]
        counted = len(shortfalls) == len(passes)
        if counted and sum(shortfalls) == extra:
            continue
        if poolings[0].may_trim and not (counted and sum(shortfalls) == 0):
            yield NotChecked(what, f"{padded}; the code around {line(poolings[0].location)} may drop the repeats")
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
