"""Faults in the averaged gradient: unused-parameter, detached-gather, biased-mean and per-replica-norm."""

import math
from collections.abc import Iterable, Iterator

from dpaudit.core import tolerances
from dpaudit.distributed.alignment import aligned, first, replicas
from dpaudit.distributed.evidence import Job, Loss, Outcome
from dpaudit.distributed.phrases import line, per_rank, who
from dpaudit.distributed.rules import drift
from dpaudit.report import skip_codes, wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, NotChecked


def unused_parameters(job: Job) -> Iterator[Finding]:
    """Yield a finding for each DDP model whose reducer waits for gradients that never came."""
    stuck = any(rank.status in ("failed", "lost") for rank in job.values()) or all(
        rank.is_stuck_or_ended_early for rank in job.values()
    )
    for models in replicas(job):
        lacking = {
            rank: model.unused for rank, model in models.items() if model.unused and (model.unused.certain or stuck)
        }
        if not lacking:
            continue
        unused = first(lacking)
        names = [*unused.names, *[""] * (unused.count - len(unused.names))]
        yield finding(
            "unused-parameter",
            f"{wording.listing(names)} got no gradient, so DDP never finishes averaging the others",
            module=unused.owner.name or None,
            location=unused.owner.location,
            notes=[
                f"in step {unused.step}, on {who(lacking)}; the next forward fails, or the other ranks hang",
                unused.owner.detail,
            ],
            help="use the same parameters in every step, or replace static_graph with find_unused_parameters=True"
            if unused.static_graph
            else "remove them, or freeze them before wrapping the model; if they are used in some steps only, "
            "pass find_unused_parameters=True",
            model=first(models).name,
            ranks=tuple(lacking),
        )


def _alike(values: Iterable[float], tolerance: float = tolerances.RANK_TERM_WEIGHT_TOLERANCE) -> bool:
    numbers = list(values)
    return math.isclose(min(numbers), max(numbers), rel_tol=tolerance)


def detached_gathers(job: Job) -> Iterator[Finding]:
    """Yield a finding for each all_gather whose result is trained on, though no gradient flows back."""
    for gathers in aligned(job, lambda rank: rank.gathers, lambda gather: (line(gather.location), gather.ranks)):
        lead = first(gathers)
        if lead.reinserted and len(gathers) < 2:
            continue
        if lead.reinserted and _alike(
            (gather.gradient for gather in gathers.values()), tolerances.SAME_LOSS_GRADIENT_TOLERANCE
        ):
            yield finding(
                "detached-gather",
                f"only this rank's part of {lead.text} has a gradient",
                severity="info",
                location=lead.location,
                notes=[
                    "every rank computes the same loss, so the parts add up to its gradient, which DDP then divides"
                ],
                help=f"multiply that loss by {len(lead.ranks)}, if you do not already, to match one device",
                ranks=tuple(gathers),
            )
            continue
        yield finding(
            "detached-gather",
            f"the loss uses the result of {lead.text}, which carries no gradient back",
            severity="warning" if lead.deliberate else None,
            location=lead.location,
            notes=[
                f"the gathered tensor requires grad, and the result flows into the loss at {line(lead.used_at)}",
                "this rank's own part was put back, but the ranks' losses differ, and the others' gradients are lost"
                if lead.reinserted
                else "",
            ],
            help="gather with torch.distributed.nn.functional.all_gather, which has a backward; "
            "if no gradient is wanted, detach() the tensor first",
            ranks=tuple(gathers),
        )


def biased_means(job: Job) -> Iterator[Outcome]:
    """Yield a finding for each loss that ranks average over different numbers of terms, the worst step first."""
    for models in replicas(job):
        model = first(models)
        if model.kind not in ("ddp", "sharded") or len(models) < 2 or not model.syncs:
            continue
        members = {rank: job[rank] for rank in models}
        calls = aligned(
            members, lambda rank: rank.losses, lambda loss: (loss.model, line(loss.location), loss.step, loss.turn)
        )
        if not calls:
            reason = "no call of one of torch's loss functions was seen"
            yield NotChecked(f"biased-mean in {model.name}", reason, code=skip_codes.BIASED_MEAN)
        for losses in sorted(calls, key=_imbalance, reverse=True):
            if first(losses).model == model.name and _imbalance(losses) > 1 + 2 * tolerances.RANK_TERM_WEIGHT_TOLERANCE:
                yield from _biased_mean(losses, any(copy.joined for copy in models.values()))


def _imbalance(losses: dict[int, Loss]) -> float:
    """Return the ratio of the largest number of terms on a rank to the smallest."""
    counts = [loss.count for loss in losses.values() if loss.count > 0] or [1]
    return max(counts) / min(counts)


def _biased_mean(losses: dict[int, Loss], joined: bool) -> Iterator[Outcome]:
    """Judge one call of a loss. It is right if each term weighs alike, and biased if each rank does."""
    lead = first(losses)
    shares = {rank: loss.share for rank, loss in losses.items() if loss.share is not None and loss.count > 0}
    if len(shares) > 1 and _alike(share / losses[rank].count for rank, share in shares.items()):
        return
    if len(shares) < 2 or not _alike(shares.values()):
        reason = "the ranks have different numbers of terms, which the script weights in its own way"
        yield NotChecked(f"biased-mean of the loss at {line(lead.location)}", reason, code=skip_codes.BIASED_MEAN)
        return
    at_the_end = any(loss.short_batch for loss in losses.values())
    # Shards that differ by one sample end in batches of 2 and 1 at worst, and join() is made for uneven ends.
    excused = at_the_end and (joined or _imbalance(losses) <= tolerances.LAST_BATCH_BIAS)
    counts = {rank: f"{loss.count:.6g}" for rank, loss in losses.items()}
    yield finding(
        "biased-mean",
        f"each rank averages {lead.function} over its own number of terms, and the ranks are weighted equally",
        severity="info" if excused or _imbalance(losses) < tolerances.MATERIAL_BIAS else None,
        location=lead.location,
        notes=[
            f"in step {lead.step} the mean is over {per_rank(counts)}, "
            f"so a term counts {_imbalance(losses):.3g} times as much on one rank as on another",
            "that step is the short last batch of an epoch" if at_the_end else "",
        ],
        help="use reduction='sum', all_reduce the count, and multiply the sum by world_size / count",
        model=lead.model,
        ranks=tuple(losses),
    )


def norms(job: Job) -> Iterator[Finding]:
    """Yield a finding for each model whose batch norm sees only one rank's part of the batch."""
    for models in replicas(job):
        layers = {rank: model.norm for rank, model in models.items() if model.norm}
        model = first(models)
        if not layers or len(model.ranks) < 2 or (model.kind == "plain" and not drift.stay_equal(models)):
            continue
        worst, count = min(layers.values(), key=lambda norm: norm.size), max(copy.norms for copy in models.values())
        is_enough = worst.samples >= tolerances.ENOUGH_FOR_NORM
        which = (
            f"of {count} such layers, this one sees the fewest values per channel"
            if count > 1
            else "values per channel"
        )
        yield finding(
            "per-replica-norm",
            f"batch norm takes its statistics from one rank's {wording.count(worst.samples, 'sample')}, "
            f"not from the batch of all {len(model.ranks)} ranks",
            severity="info" if is_enough else None,
            module=worst.name or None,
            location=worst.location,
            notes=[
                f"{which}: {worst.size[1]}, in an input of {wording.shape(worst.shape)}"
                if worst.shape
                else f"the model has {wording.count(count, 'such layer')}"
            ],
            help="batches this large seldom harm training; "
            "nn.SyncBatchNorm.convert_sync_batchnorm gives one device's statistics"
            if is_enough
            else f"give every rank at least {tolerances.ENOUGH_FOR_NORM} samples, convert the model with "
            "nn.SyncBatchNorm.convert_sync_batchnorm, use GroupNorm, or keep these layers in eval mode",
            model=model.name,
            ranks=tuple(layers),
        )
