"""duplicate-data: samples that more than one rank loaded."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from dpaudit.core import tolerances
from dpaudit.distributed.alignment import first, replicas
from dpaudit.distributed.evidence import Job, Model, Outcome, Pass, unpack
from dpaudit.distributed.phrases import line, per_rank, who
from dpaudit.distributed.rules import drift
from dpaudit.distributed.rules.overlap import Overlap, beyond_chance, overlap_of, repeats_within, row_overlap
from dpaudit.distributed.rules.passes import indices_of, is_evaluation, main_passes, padding, same_passes
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, NotChecked

_USE_A_DISTRIBUTED_SAMPLER = "give each rank its own part: DataLoader(data, sampler=DistributedSampler(data))"


def duplicates(job: Job, provisional: bool) -> Iterator[Outcome]:
    """Yield the overlaps in training passes, in inputs that no loader gave, between workers, and in evaluations."""
    # Among some of the ranks padding looks like overlap, so a running job's passes wait until all have reported.
    loops = [passes for passes in same_passes(job) if not provisional or len(passes) == first(job).world_size]
    for models in replicas(job):
        model = first(models)
        if model.kind == "loose" or len(models) < 2 or (model.kind == "plain" and not drift.stay_equal(models)):
            continue
        fed = [
            {rank: seen for rank, seen in passes.items() if rank in models and model.name in seen.fed}
            for passes in loops
        ]
        fed = [passes for passes in fed if len(passes) > 1]
        for passes in fed:
            if not provisional or all(
                seen.ended or seen.batches >= tolerances.SETTLED_BATCHES for seen in passes.values()
            ):
                yield from _duplicates_in_training(passes, loops, models, provisional)
        # A loader is better evidence than the inputs, and it takes a few steps to see whether one feeds the model.
        trained = [seen for rank in models for seen in job[rank].passes if seen.trained]
        too_early = provisional and trained and model.syncs < tolerances.SETTLED_BATCHES
        # Passes are paired by the lines that make and read the loader, which may differ between the ranks.
        has_loader = any(model.name in seen.fed for seen in trained) if provisional else bool(fed)
        if not (too_early or has_loader):
            yield from _duplicates_in_inputs(models)
    for passes in loops:
        yield from _duplicates_by_workers(passes)
        if is_evaluation(passes) and _same_dataset(passes) and not padding(passes):
            overlap = _index_overlap(passes)
            # Every rank may evaluate the whole set. A share that overlaps another's counts some samples twice.
            if overlap and overlap.shared < overlap.distinct and first(passes).aggregation:
                yield _duplicate_finding(passes, overlap, "evaluate")


def _duplicates_in_training(
    passes: dict[int, Pass], loops: list[dict[int, Pass]], models: dict[int, Model], provisional: bool
) -> Iterator[Outcome]:
    """Yield a training pass's overlap. It is no fault if all ranks add the same side batch to batches that differ."""
    lead = first(passes)
    has_company = any(seen.read_beside for seen in map(first, loops) if seen.loader == lead.loader)
    for outcome in _duplicates_in_pass(passes):
        if not (isinstance(outcome, Finding) and has_company and not lead.sharding):
            yield outcome
        elif not provisional:  # which loader is the main one shows only as they end and start again
            mains = main_passes(passes, loops)
            repeated = [main for main in mains if any(isinstance(each, Finding) for each in _duplicates_in_pass(main))]
            if mains and not repeated and _trains_on_side_samples(models, lead, loops):
                message = f"{who(outcome.ranks)} train on the same samples of a second loader"
                yield replace(outcome, severity="warning", message=message)
            elif mains and not repeated:
                yield _as_side_loader(outcome, first(mains[0]))
            elif not any(first(main).fed for main in repeated):  # or else the main loader has the finding
                yield outcome


def _trains_on_side_samples(models: dict[int, Model], side: Pass, loops: list[dict[int, Pass]]) -> bool:
    """Return whether the model takes a side loader's samples as they are, and others from step to step.

    Then they are training data. Noise is mixed into each rank's samples, and anchors are the same in each step.
    """
    inputs = zip(*(unpack(model.rows) for model in models.values()), strict=False)
    shared = [rows[0] for rows in inputs if len(set(rows)) == 1]
    side_batches = {seen.loader: seen.batch_size for seen in map(first, loops) if seen.read_beside}
    is_beyond_chance = 2 * len(shared) >= side.batch_size * first(models).batches
    return is_beyond_chance and len(set(shared)) > max(side.batch_size, *side_batches.values())


def _as_side_loader(duplicate: Finding, main: Pass) -> Finding:
    """Return the finding as an info on a side loader."""
    return replace(
        duplicate,
        severity="info",
        message=f"{who(duplicate.ranks)} add the same samples of a second loader to batches that differ",
        notes=(*duplicate.notes, f"the ranks' batches from the loop at {line(main.location)} are their own"),
        help=f"that is harmless for noise or a memory bank; for more variety in each step, {duplicate.help}",
    )


def _same_dataset(passes: dict[int, Pass]) -> bool:
    """Return whether an index means the same sample on every rank."""
    lead = first(passes)
    shared_out = (lead.shards or 0) > 1
    identities = {seen.dataset_digest or seen.size for seen in passes.values()}
    return bool(lead.sampler and (lead.dataset_digest or shared_out)) and len(identities) == 1


def _datasets_hold_shards(passes: dict[int, Pass]) -> bool:
    """Return whether each rank's dataset may map the same index to another sample, under samplers that are in order."""
    samplers = {(seen.sharding, seen.epoch) for seen in passes.values()}
    shards, positions = {seen.shard for seen in passes.values()}, {seen.positions_digest for seen in passes.values()}
    return len(samplers) == 1 and len(shards) == len(positions) == len(passes)


def _duplicates_in_pass(passes: dict[int, Pass]) -> Iterator[Outcome]:
    """Compare a training pass by sampler indices where the datasets are the same, and else by values."""
    lead = first(passes)
    if padding(passes):
        return
    by_index = _index_overlap(passes) if lead.sampler else None
    rows = {rank: unpack(seen.rows) for rank, seen in passes.items()}
    unknown_rows = bool(lead.sampler) and len({(seen.dataset_digest, seen.size) for seen in passes.values()}) == 1
    if by_index and _datasets_hold_shards(passes) and any(rows.values()):
        overlap = row_overlap(rows, lead.batch_size, all(seen.ended for seen in passes.values()))
    elif _same_dataset(passes) or (unknown_rows and not by_index):
        # A dataset that stores no rows may be making them up, with the same seed everywhere.
        made_up = None if lead.dataset_digest else overlap_of(rows)
        overlap = by_index or (made_up if made_up and made_up.identical else None)
    else:
        overlap = row_overlap(rows, lead.batch_size, all(seen.ended for seen in passes.values()))
        what = f"duplicate-data in the loop at {line(lead.location)}"
        if not overlap and unknown_rows and lead.number == 0:
            yield NotChecked(what, "ranks load the same indices but get different values: other data, or augmentation")
        elif not any(rows.values()) and lead.number == 0:
            yield NotChecked(what, "its batches hold no tensors, arrays or strings to compare")
    if overlap:
        yield _duplicate_finding(passes, overlap, "train on")


def _index_overlap(passes: dict[int, Pass]) -> Overlap | None:
    """Return the indices that ranks share, unless sampling with replacement or padding can explain them."""
    samples = indices_of(passes)
    overlap = overlap_of(samples)
    if overlap is None or overlap.identical:
        return overlap
    if any(seen.replacement for seen in passes.values()) or repeats_within(samples):
        return overlap if beyond_chance(samples) else None
    # Until a pass is over, a few shared samples may turn out to be padding.
    over = all(seen.complete for seen in passes.values())
    return overlap if over or overlap.shared >= len(passes) * first(passes).batch_size else None


def _duplicate_finding(passes: dict[int, Pass], overlap: Overlap, verb: str) -> Finding:
    """Word an overlap, with the cause that the samplers' settings suggest."""
    involved = {rank: passes[rank] for rank in overlap.ranks}
    lead = first(involved)
    cause, advice = "", _USE_A_DISTRIBUTED_SAMPLER
    if not lead.sampler:
        cause = "an iterable dataset is not divided by the DataLoader"
        advice = (
            "in __iter__, yield only this rank's part: islice(samples, dist.get_rank(), None, dist.get_world_size())"
        )
    elif not lead.sharding:
        cause = f"the loader's {lead.sampler} does not divide the samples between the ranks"
    elif len({seen.shard for seen in involved.values()}) < len(involved):
        cause = f"the sampler's rank is {per_rank({rank: seen.shard for rank, seen in involved.items()})}"
        advice = "leave out the sampler's rank and num_replicas, or pass the global rank and the world size"
    elif len({(seen.sharding, seen.epoch) for seen in involved.values()}) > 1:
        settings = {rank: f"({seen.sharding}, epoch={seen.epoch})" for rank, seen in involved.items()}
        cause = f"each rank takes its part from a different shuffle: the sampler has {per_rank(settings)}"
        advice = "give the sampler the same seed, and call set_epoch with the same number, on every rank"
    else:
        cause = "the samplers agree, so the datasets are in different orders, overlap, or draw the same random rows"
        advice = "build, shuffle and split the dataset with the same seed on every rank; seed random rows by rank"
    return finding(
        "duplicate-data",
        f"{who(overlap.ranks)} {verb} {'the very same batches' if overlap.identical else 'overlapping samples'}",
        severity=overlap.severity,
        location=lead.made_at or lead.location,
        notes=[f"{_extent(overlap)} in pass {lead.number + 1} of the loop at {line(lead.location)}", cause],
        help=advice,
        ranks=overlap.ranks,
    )


def _extent(overlap: Overlap) -> str:
    return f"{overlap.shared} of the {overlap.distinct} samples compared went to more than one rank"


def _duplicates_in_inputs(models: dict[int, Model]) -> Iterator[Outcome]:
    """Compare the model's inputs, for batches that no DataLoader accounts for.

    Epochs are unknown, so each rank's samples count only up to its first repeat.
    """
    lead = first(models)
    if any(model.batches < 2 for model in models.values()):
        if lead.syncs:
            yield NotChecked(f"duplicate-data in {lead.name}", "no DataLoader fed it, and its inputs did not vary")
        return
    samples = {rank: unpack(model.rows) for rank, model in models.items()}
    overlap = overlap_of(samples)
    if overlap and not overlap.identical:
        length = min(map(_until_repeat, samples.values()))
        samples = {rank: rows[:length] for rank, rows in samples.items()}
        opening = {rank: rows[: length // len(samples)] for rank, rows in samples.items()}
        holders = Counter(row for rows in samples.values() for row in rows)
        shards_rotate = not overlap_of(opening) and all(holders[rows[0]] > 1 for rows in samples.values())
        overlap = overlap_of(samples) if beyond_chance(samples) and not shards_rotate else None
    if overlap:
        yield finding(
            "duplicate-data",
            f"{who(overlap.ranks)} train on {'the very same batches' if overlap.identical else 'overlapping samples'}",
            location=lead.forward_at,
            notes=[f"{_extent(overlap)}, judging by the model's inputs"],
            help="give each rank its own samples: slice the data by rank, or seed the draw of batches with the rank",
            model=lead.name,
            ranks=overlap.ranks,
        )


def _until_repeat(rows: list[int]) -> int:
    """Return the number of rows before the first that repeats an earlier one."""
    firsts: dict[int, int] = {}
    return next((index for index, row in enumerate(rows) if firsts.setdefault(row, index) != index), len(rows))


def _duplicates_by_workers(passes: dict[int, Pass]) -> Iterator[Finding]:
    """Find DataLoader workers that each read the whole of an IterableDataset.

    Workers take turns, so each batch then comes several times in a row.
    """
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
                location=seen.made_at or seen.location,
                help="in __iter__, divide the samples by torch.utils.data.get_worker_info() as well as by rank",
                ranks=(rank,),
            )
