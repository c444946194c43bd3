"""What ranks have in common but should not, and the reverse: shared-randomness, shared-file and state-mismatch."""

from collections.abc import Hashable, Iterable, Iterator

from dpaudit.core import tolerances
from dpaudit.distributed.alignment import aligned, differ, first, grouped, replicas
from dpaudit.distributed.evidence import File, Job, RandomDraw
from dpaudit.distributed.phrases import line, who
from dpaudit.distributed.rules.passes import same_passes
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding


def shared_draws(job: Job) -> Iterator[Finding]:
    """Yield a finding for each model whose ranks draw the same random numbers for different samples."""
    for models in replicas(job):
        if len(models) < 2:
            continue
        members, name = {rank: job[rank] for rank in models}, first(models).name
        by_line: dict[Hashable, list[dict[int, RandomDraw]]] = {}
        for draws in aligned(
            members, lambda rank: rank.draws, lambda draw: (draw.model, line(draw.location), draw.is_mask, draw.step)
        ):
            if (lead := first(draws)).model == name and len(draws) > 1:
                by_line.setdefault((line(lead.location), lead.is_mask), []).append(draws)
        shared = [(first(steps[0]), ranks) for steps in by_line.values() if (ranks := _always_alike(steps))]
        if not shared:
            continue
        lead, ranks = min(shared, key=lambda pair: pair[0].is_mask)
        others = dict.fromkeys(line(draw.location) for draw, _ in shared if draw.location != lead.location)
        yield finding(
            "shared-randomness",
            f"{who(ranks)} draw the same {'dropout masks' if lead.is_mask else 'random numbers'} for their samples",
            severity="info" if lead.is_mask else None,
            location=lead.seeded_at or lead.location,
            notes=[
                f"the draw of shape {wording.shape(lead.shape)} at {line(lead.location)} was equal in each of the "
                "first steps; one device would draw anew for every sample",
                f"so were the draws at {wording.listing(others)}" if others else "",
            ],
            help="once the model is built, and again after restoring a random state, call "
            "torch.manual_seed(seed + rank)",
            model=lead.model,
            ranks=ranks,
        )


def _always_alike(steps: list[dict[int, RandomDraw]]) -> tuple[int, ...]:
    """Return the ranks whose draws agree in every step.

    The same numbers each time would be a fixed noise, kept on purpose.
    """
    if len({first(draws).digest for draws in steps}) < 2:
        return ()
    histories = {rank: tuple(draws[rank].digest for draws in steps if rank in draws) for rank in steps[0]}
    return tuple(sorted(rank for ranks in grouped(histories).values() if len(ranks) > 1 for rank in ranks))


def shared_worker_streams(job: Job) -> Iterator[Finding]:
    """Yield a finding for each training loader whose workers draw from the same random stream on several ranks."""
    for models in replicas(job):
        name = first(models).name
        for passes in same_passes(job):
            fed = {rank: seen for rank, seen in passes.items() if rank in models and name in seen.fed}
            holders: dict[tuple[str, int], list[int]] = {}
            for rank, seen in fed.items():
                for stream in seen.streams:
                    holders.setdefault((stream.generator, stream.digest), []).append(rank)
            shared = {generator: ranks for (generator, _), ranks in holders.items() if len(ranks) > 1}
            if not shared:
                continue
            ranks = next(iter(shared.values()))
            lead = fed[ranks[0]]
            seeded_at = next((stream.seeded_at for stream in lead.streams if stream.generator in shared), None)
            yield finding(
                "shared-randomness",
                f"the loader's workers on {who(ranks)} draw the same random numbers for their samples",
                location=seeded_at or lead.made_at or lead.location,
                notes=[
                    f"in the loop at {line(lead.location)}, each rank's first worker starts with the same RNG state "
                    f"of {wording.listing(shared)}, and draws from it; one device's workers all differ"
                ],
                help="add the rank to the seed that worker_init_fn sets"
                if seeded_at
                else "workers take their seed from the loader's generator, or else from torch's: seed it with "
                "seed + rank once the model is built; with Lightning, call seed_everything(seed, workers=True)",
                ranks=tuple(ranks),
            )
            break


def _are_the_same_values(files: Iterable[File]) -> bool:
    """Return whether the ranks saved the same plain values each time, so that neither order nor overlap loses any."""
    writes = zip(*(file.contents for file in files), strict=False)  # a rank may be ahead
    return all(None not in contents and len(set(contents)) == 1 for contents in writes)


def shared_files(job: Job) -> Iterator[Finding]:
    """Yield a finding for each file that more than one rank writes."""
    for files in aligned(job, lambda rank: rank.files, lambda file: file.identity):
        if len(files) > 1 and not _are_the_same_values(files.values()):
            lead = first(files)
            yield finding(
                "shared-file",
                f"{who(files)} each write the file {lead.name}",
                severity=None if all(file.holds_results for file in files.values()) else "info",
                location=lead.location,
                notes=["one rank's version replaces the others', and writes that overlap can leave it corrupt"],
                help="write it on rank 0 alone, after gathering what the others have; or put the rank in its name",
                ranks=tuple(files),
            )


def diverged_buffers(job: Job) -> Iterator[Finding]:
    """Yield a finding for each buffer that enters the loss with different values on different ranks."""
    groups = {model.ranks for rank in job.values() for model in rank.models if model.kind in ("ddp", "sharded")}
    for ranks in groups:
        members = {rank: job[rank] for rank in ranks if rank in job}
        for buffers in aligned(members, lambda rank: rank.buffers, lambda buffer: (buffer.key, buffer.step)):
            if gap := differ((buffer.sketch for buffer in buffers.values()), tolerances.RANK_BUFFER_TOLERANCE):
                lead = first(buffers)
                yield finding(
                    "state-mismatch",
                    f"the loss depends on the buffer {lead.name}, which differs between {who(buffers)}",
                    severity="warning",
                    location=lead.location,
                    notes=[f"in step {lead.step}, by about {gap:.1e} of its norm; each rank updates it on its own"],
                    help="all_reduce the batch's statistics before they go into the buffer",
                    ranks=tuple(buffers),
                )
