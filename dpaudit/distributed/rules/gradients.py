"""Faults in the averaged gradient: unused-parameter, detached-gather, biased-mean and per-replica-norm."""

import math
from collections.abc import Iterable, Iterator

from dpaudit.core.tolerances import ENOUGH_FOR_NORM
from dpaudit.distributed.evidence import Job, Judgement, Loss, aligned, first, line, per_rank, replicas, who
from dpaudit.distributed.rules import drift
from dpaudit.report import skip_codes, wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, NotChecked

ROUNDING = 0.01  # covers bfloat16
MATERIAL_BIAS = 1.1  # the ratio between two ranks' weights for a term, from which it is worth a warning


def unused_parameters(job: Job) -> Iterator[Finding]:
    stuck = any(rank.status in ("failed", "lost") for rank in job.values()) or all(r.troubled for r in job.values())
    for models in replicas(job):
        lacking = {rank: m.unused for rank, m in models.items() if m.unused and (m.unused.certain or stuck)}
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


def _alike(values: Iterable[float], tolerance: float = ROUNDING) -> bool:
    numbers = list(values)
    return math.isclose(min(numbers), max(numbers), rel_tol=tolerance)


def detached_gathers(job: Job) -> Iterator[Finding]:
    for gathers in aligned(job, lambda rank: rank.gathers, lambda gather: (line(gather.location), gather.ranks)):
        one = first(gathers)
        if one.reinserted and len(gathers) < 2:
            continue
        if one.reinserted and _alike((gather.gradient for gather in gathers.values()), 1e-4):
            yield finding(
                "detached-gather",
                f"only this rank's part of {one.text} has a gradient",
                severity="info",
                location=one.location,
                notes=[
                    "every rank computes the same loss, so the parts add up to its gradient, which DDP then divides"
                ],
                help=f"multiply that loss by {len(one.ranks)}, if you do not already, to match one device",
                ranks=tuple(gathers),
            )
            continue
        yield finding(
            "detached-gather",
            f"the loss uses the result of {one.text}, which carries no gradient back",
            severity="warning" if one.deliberate else None,
            location=one.location,
            notes=[
                f"the tensor comes from the graph, and the result joins the graph at {line(one.used_at)}",
                "this rank's own part was put back, but each rank has another loss, and the others' gradients are lost"
                if one.reinserted
                else "",
            ],
            help="gather with torch.distributed.nn.functional.all_gather, which has a backward; "
            "if no gradient is wanted, detach() the tensor first",
            ranks=tuple(gathers),
        )


def biased_means(job: Job) -> Iterator[Judgement]:
    for models in replicas(job):
        model = first(models)
        if model.kind not in ("ddp", "sharded") or len(models) < 2 or not model.syncs:
            continue
        members = {rank: job[rank] for rank in models}
        calls = aligned(members, lambda rank: rank.losses, lambda x: (x.model, line(x.location), x.step, x.turn))
        if not calls:
            reason = "no call of one of torch's loss functions was seen"
            yield NotChecked(f"biased-mean in {model.name}", reason, code=skip_codes.BIASED_MEAN)
        for losses in sorted(calls, key=_imbalance, reverse=True):
            if first(losses).model == model.name and _imbalance(losses) > 1 + 2 * ROUNDING:
                yield from _biased_mean(losses, any(copy.joined for copy in models.values()))


def _imbalance(losses: dict[int, Loss]) -> float:
    counts = [loss.count for loss in losses.values() if loss.count > 0] or [1]
    return max(counts) / min(counts)


def _biased_mean(losses: dict[int, Loss], joined: bool) -> Iterator[Judgement]:
    one = first(losses)
    shares = {rank: loss.share for rank, loss in losses.items() if loss.share is not None and loss.count > 0}
    if len(shares) > 1 and _alike(share / losses[rank].count for rank, share in shares.items()):
        return
    if len(shares) < 2 or not _alike(shares.values()):
        reason = "the ranks have different numbers of terms, which the script weights in a way of its own"
        yield NotChecked(f"biased-mean of the loss at {line(one.location)}", reason, code=skip_codes.BIASED_MEAN)
        return
    at_the_end = any(loss.short_batch for loss in losses.values())
    # Shards that differ by one sample end in batches of 2 and 1 at worst, and join() is made for uneven ends.
    excused = at_the_end and (joined or _imbalance(losses) <= 2)
    counts = {rank: f"{loss.count:.6g}" for rank, loss in losses.items()}
    yield finding(
        "biased-mean",
        f"each rank averages {one.function} over its own number of terms, and the ranks are weighted equally",
        severity="info" if excused or _imbalance(losses) < MATERIAL_BIAS else None,
        location=one.location,
        notes=[
            f"in step {one.step} the mean is over {per_rank(counts)}, "
            f"so a term counts {_imbalance(losses):.3g} times as much on one rank as on another",
            "that step is the short last batch of an epoch" if at_the_end else "",
        ],
        help="use reduction='sum', all_reduce the count, and multiply the sum by world_size / count",
        model=one.model,
        ranks=tuple(losses),
    )


def norms(job: Job) -> Iterator[Finding]:
    for models in replicas(job):
        layers = {rank: model.norm for rank, model in models.items() if model.norm}
        model = first(models)
        if not layers or len(model.ranks) < 2 or (model.kind == "plain" and not drift.stay_equal(models)):
            continue
        worst, count = min(layers.values(), key=lambda norm: norm.size), max(one.norms for one in models.values())
        is_enough = worst.samples >= ENOUGH_FOR_NORM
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
            help="so many seldom harm training; nn.SyncBatchNorm.convert_sync_batchnorm gives one device's statistics"
            if is_enough
            else f"give every rank at least {ENOUGH_FOR_NORM} samples, convert the model with "
            "nn.SyncBatchNorm.convert_sync_batchnorm, use GroupNorm, or keep these layers in eval mode",
            model=model.name,
            ranks=tuple(layers),
        )
