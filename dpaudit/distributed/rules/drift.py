"""rank-drift: weights that differ between the ranks, and then the likely cause."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from dpaudit.core import tolerances
from dpaudit.distributed.alignment import differ, first, replicas
from dpaudit.distributed.evidence import Job, Model, NamedPart, Outcome, Sketch, WeightSketch
from dpaudit.distributed.phrases import line, per_rank, who
from dpaudit.report import skip_codes, wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Location, NotChecked, Severity

Snapshot = dict[int, WeightSketch]  # the ranks' weights at the same point of training


_UNSYNCED = {
    "no_sync": (
        "the last backward before the optimizer step ran under no_sync(), so its gradients were never averaged",
        "run the last micro-batch before each optimizer step, forward and backward, outside no_sync()",
    ),
    "bypass": (
        "the loss was computed without calling the DDP wrapper, so gradients were never averaged",
        "call the wrapper, model(...), and not model.module or the unwrapped model; move other methods into forward",
    ),
    "second backward": (
        "DDP averages the gradients of one backward for each forward, and a further backward followed it",
        "add the losses and call backward once, or call the model again before each backward",
    ),
}
CALL_THE_UNIT = (
    "call the module that was sharded, model(...); for another of its methods use register_fsdp_forward_method, and "
    "shard layers that share a weight in one unit"
)
UNREDUCED = {  # the same for FSDP
    "no_sync": (
        "the last backward before the step ran with the reduction switched off",
        "run the last micro-batch of each step outside no_sync(), or after set_requires_gradient_sync(True)",
    ),
    "bypass": ("the model ran without FSDP's hooks, which reduce the gradients", CALL_THE_UNIT),
}


@dataclass(frozen=True)
class DriftCause:
    """The likely reason why weights differ between ranks, with its line and its fix."""

    note: str
    help: str
    location: Location | None
    severity: Severity = "error"


def drift(job: Job, provisional: bool) -> Iterator[Outcome]:
    """Yield a finding for each model whose weights differ between ranks, or the reason why that cannot be judged."""
    for models in replicas(job, holders=True):
        model = first(models)
        if len(models) < 2:
            continue
        snapshots = _snapshots(models)
        gaps = [_gaps(snapshot) for snapshot in snapshots]
        apart = [index for index, gap in enumerate(gaps) if gap]
        what = f"rank-drift in {model.name}"
        if not apart:
            if model.kind != "loose" and len(snapshots) < 2 and any(copy.syncs for copy in models.values()):
                yield NotChecked(what, "the job took too few optimizer steps to compare the weights after one")
            continue
        onset, latest = snapshots[apart[0]], snapshots[apart[-1]]
        if model.kind == "plain" and (apart[0] == 0 or any(copy.averaged for copy in models.values())):
            reason = "it is in no parallel wrapper and differs between the ranks; if it should not, run dpaudit compare"
            yield NotChecked(model.name, reason, "inconclusive", skip_codes.UNSYNCED_COPIES)
        elif any(copy.averaged for copy in models.values()):
            yield NotChecked(what, "the script averages the weights itself, so they differ in between")
        elif model.kind == "loose" and apart[0] == 0:
            if _exchanges_parts(job):
                yield NotChecked(what, "they differed from the start, as the shards of a parallel model do")
            else:
                reason = (
                    "they are in no DDP or FSDP model, and differ between the ranks from the start; "
                    "if they should not, make them part of the model, or run dpaudit compare"
                )
                yield NotChecked(model.name, reason, "inconclusive", skip_codes.UNSYNCED_COPIES)
        elif gaps[-1] or len(apart) > 1:
            if provisional and _age(latest) - _age(onset) < tolerances.DRIFT_GRACE_STEPS:
                continue
            names = gaps[apart[0]]
            cause = _cause(models, snapshots[: apart[0] + 1], list(names))
            ranks, gap = _odd_ranks(latest), max(gaps[apart[-1]].values())
            first_seen = wording.count(first(onset).steps, "optimizer step")
            yield finding(
                "rank-drift",
                f"the weights on {who(ranks)} have drifted apart",
                severity=cause.severity,
                location=cause.location,
                notes=[
                    cause.note,
                    f"first seen after {first_seen}, in {wording.listing(names, 4)}",
                    f"after {first(latest).steps}, they differ by about {gap:.1e} of their norm",
                ],
                help=cause.help,
                model=model.name,
                ranks=ranks,
            )


def _exchanges_parts(job: Job) -> bool:
    """Return whether the ranks pass each other tensors, as a layer must of which each holds a different part."""
    names = {call.operation.name for rank in job.values() for log in rank.logs for call in log.kept}
    return not names.isdisjoint(["all_gather", "all_to_all", "reduce_scatter", "message"])


def stay_equal(models: dict[int, Model]) -> bool:
    """Return whether the weights were equal at two or more steps and never differed, so the ranks train one model."""
    snapshots = _snapshots(models)
    return len(snapshots) > 1 and not any(map(_gaps, snapshots))


def began_apart(models: dict[int, Model]) -> bool:
    """Return whether the weights differed before the first optimizer step."""
    return any(_gaps(snapshot) for snapshot in _snapshots(models)[:1] if not first(snapshot).steps)


def end_apart(models: dict[int, Model]) -> bool:
    """Return whether the weights differed at the latest step compared."""
    return any(map(_gaps, _snapshots(models)[-1:]))


def _age(snapshot: Snapshot) -> int:
    return first(snapshot).syncs + first(snapshot).steps_since_sync


def _snapshots(models: dict[int, Model]) -> list[Snapshot]:
    """Return the ranks' sketches for each point of training at which two or more took one, oldest first.

    Those of the job's end cover less, so they are added only if they show a difference that is new.
    """
    snapshots = _matched({rank: model.weights for rank, model in models.items()})
    if not any(map(_gaps, snapshots[-1:])):
        snapshots += list(filter(_gaps, _matched({rank: model.last_weights for rank, model in models.items()})))[:1]
    return snapshots


def _matched(sketches: Mapping[int, Iterable[WeightSketch]]) -> list[Snapshot]:
    snapshots: dict[tuple[int, int], Snapshot] = {}
    for rank in sketches:
        for weights in sketches[rank]:
            snapshots.setdefault((weights.syncs, weights.steps_since_sync), {})[rank] = weights
    return [snapshots[when] for when in sorted(snapshots) if len(snapshots[when]) > 1]


def _gaps(snapshot: Snapshot) -> dict[str, float]:
    """Return the parameters that differ, each with the difference as a share of its norm."""
    copies: dict[tuple[str, str], list[Sketch]] = {}
    for weights in snapshot.values():
        for name, copy, sketch in zip(weights.names, weights.copies, weights.sketches, strict=True):
            copies.setdefault((name, copy), []).append(sketch)
    return {
        name: gap
        for (name, _), sketches in copies.items()
        if (gap := differ(sketches, tolerances.RANK_WEIGHT_TOLERANCE))
    }


def _odd_ranks(snapshot: Snapshot) -> tuple[int, ...]:
    """Return the lowest rank and those that differ from it."""
    lowest = min(snapshot)
    odd = [rank for rank in snapshot if _gaps({lowest: snapshot[lowest], rank: snapshot[rank]})]
    return (lowest, *odd) if odd else tuple(snapshot)


def _cause(models: dict[int, Model], until_onset: list[Snapshot], names: list[str]) -> DriftCause:
    """Choose the likely cause of the drift in the parameters ``names``, from the sketches up to its onset."""
    model = first(models)
    stepped_at = next(filter(None, (copy.stepped_at for copy in models.values())), None)
    unmanaged = [named for copy in models.values() for named in copy.unmanaged]
    if model.kind == "loose":
        return DriftCause(
            "the optimizer trains parameters that are in no DDP or FSDP model, so their gradients are never averaged",
            "make them part of the module that is wrapped, or wrap their own module too",
            next((named.location for named in unmanaged if named.name in names), None) or stepped_at,
        )
    loaded = {rank: copy.loaded_at for rank, copy in models.items() if copy.loaded_at}
    from_start = len(until_onset) == 1 and not any(weights.steps for weights in until_onset[0].values())
    unsynced = next(filter(None, (copy.unsynced for copy in models.values())), None)
    if loaded and (len(loaded) < len(models) or from_start):
        return DriftCause(
            f"{who(loaded)} loaded a state dict at {line(first(loaded))}, after the weights had been made equal",
            "load the same checkpoint on every rank, or load it before wrapping the model in DDP",
            first(loaded),
        )
    if model.kind != "ddp" and (cause := _cause_without_ddp(model, until_onset, names, stepped_at)):
        return cause
    if unmanaged and model.kind == "ddp":
        return DriftCause(
            f"{wording.listing(dict.fromkeys(named.name for named in unmanaged), 4)} became trainable after the model "
            "was wrapped, and DDP averages only what was trainable then",
            "add, replace and unfreeze parameters before wrapping the model, or wrap it again afterwards",
            unmanaged[0].location or stepped_at,
        )
    if from_start:
        return DriftCause(
            "they differed before the first step: they were changed after the model was wrapped, or never broadcast",
            "initialise the weights before wrapping the model in DDP, which copies rank 0's to the others",
            stepped_at,
        )
    if unsynced:
        return DriftCause(*_UNSYNCED[unsynced.how], unsynced.location or stepped_at)
    is_at_end = any(weights in models[rank].last_weights for rank, weights in until_onset[-1].items())
    if is_at_end and len({weights.steps for weights in until_onset[-1].values()}) == 1:
        return _cause_near_end(until_onset, stepped_at)
    return _cause_in_update(until_onset, stepped_at, any(copy.joined for copy in models.values()))


def _cause_without_ddp(
    model: Model, until_onset: list[Snapshot], names: list[str], stepped_at: Location | None
) -> DriftCause | None:
    """Return a cause that is particular to sharded and unwrapped models, if one fits."""
    if model.kind == "plain":
        return DriftCause(
            "they began equal, but the model is in no parallel wrapper and the ranks exchange no gradients",
            "wrap it in DistributedDataParallel and call the wrapper, unless each rank should train a separate model",
            model.forward_at or stepped_at,
            "warning",
        )
    starts = {name.partition(" to ")[0] for name in names}
    odd = next((named for named in model.unmanaged if named.name in starts), NamedPart(names[0], None, "declared"))
    if len(until_onset) == 1 and not first(until_onset[0]).steps:
        may_be_experts = odd.detail != "declared"
        exception = (
            ", unless each rank should have different weights here, such as its own experts" if may_be_experts else ""
        )
        return DriftCause(
            "they differed before the first step, and neither FSDP nor tensor parallelism copies them from rank 0",
            f"build the model from the same seed on every rank, or broadcast its weights{exception}",
            model.seeded_at or odd.location or stepped_at,
            "warning" if may_be_experts else "error",
        )
    if model.unsynced:
        return DriftCause(*UNREDUCED[model.unsynced.how], model.unsynced.location or stepped_at)
    if not any(map(_gradients_differ, until_onset[-2:-1])):
        return None
    if odd.detail == "whole" and len(model.ranks) > 1:
        return DriftCause(
            f"{odd.name} was left out of the sharding, so nothing averages its gradient",
            "shard it too, or all_reduce its gradient before the optimizer step",
            odd.location or stepped_at,
        )
    if len(model.ranks) < len(model.holders):
        return DriftCause(
            f"each tensor-parallel rank has its own gradient for {odd.name}: it is left partial, as the rank sees only "
            "its part of the sequence or the features, or else the ranks draw different dropout masks",
            "sum that gradient over the tensor-parallel axis, by SequenceParallel(), to_local(grad_placements="
            "[Partial()]) or all_reduce; where activations are replicated, give these ranks the same seed",
            odd.location or stepped_at,
        )
    return None


def _gradients_differ(snapshot: Snapshot) -> bool:
    """Return whether the gradients' norms differ between ranks that hold the same shards."""
    norms: dict[tuple[str, ...], list[Sketch]] = {}
    for weights in snapshot.values():
        if weights.gradient is not None:
            norms.setdefault(weights.copies, []).append((0.0, weights.gradient))
    return any(differ(sketches, tolerances.RANK_WEIGHT_TOLERANCE) for sketches in norms.values())


def _cause_near_end(until_onset: list[Snapshot], stepped_at: Location | None) -> DriftCause:
    """Return the cause for weights that differ only at the job's end, where gradients and settings are not recorded."""
    equal_after = max((first(snapshot).steps for snapshot in until_onset[:-1]), default=0)
    note = f"they were last seen to be equal after {wording.count(equal_after, 'optimizer step')}"
    advice = "from then on, make each change to the gradients, the optimizer or the weights alike on every rank"
    if not first(until_onset[-1]).steps_since_sync:
        return DriftCause(note, advice, stepped_at)
    return DriftCause(
        f"{note}, and differ as the job ends",
        f"that is harmless if a rank changes them after training, as for an export; otherwise, {advice}",
        stepped_at,
        "info",
    )


def _cause_in_update(until_onset: list[Snapshot], stepped_at: Location | None, joined: bool) -> DriftCause:
    """Choose among the causes around the optimizer: its step count, hyperparameters, gradients or state."""
    steps = {rank: weights.steps for rank, weights in until_onset[-1].items()}
    if len(set(steps.values())) > 1 and joined:
        return DriftCause(
            f"under join() the optimizer took {per_rank(steps)} steps, so its state and schedule differ",
            "join() makes the weights equal again when it ends; to keep them so, broadcast the optimizer's state too",
            stepped_at,
            "info",
        )
    if len(set(steps.values())) > 1:
        return DriftCause(
            f"the number of optimizer steps is {per_rank(steps)}",
            "step on every rank or on none: all_reduce the condition that decides it",
            stepped_at,
        )
    for snapshot in until_onset[-2:]:
        settings = {rank: weights.settings for rank, weights in snapshot.items()}
        if len(set(settings.values())) > 1:
            return DriftCause(
                f"the optimizer's settings are {per_rank(settings)}",
                "step the scheduler on every rank, with the same number: all_reduce a metric before passing it on",
                stepped_at,
            )
    if any(map(_gradients_differ, until_onset[-2:-1])):
        return DriftCause(
            "the gradients differed at the optimizer step, so they were changed after they had been averaged",
            "clip, scale or add noise to the gradients in the same way on every rank",
            stepped_at,
        )
    return DriftCause(
        "gradients and settings agreed, so either the optimizer's state differs or the weights are changed outside it",
        "load the optimizer's state on every rank, and make in-place changes to the weights alike on all of them",
        stepped_at,
    )
