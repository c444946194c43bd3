"""Faults of sharded models, and the table of their shards."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.core import tolerances
from dpaudit.distributed.alignment import aligned, differ, first, replicas
from dpaudit.distributed.evidence import Buffer, Job, Model
from dpaudit.distributed.phrases import line, per_rank, who
from dpaudit.distributed.rules import drift
from dpaudit.report import skip_codes
from dpaudit.report.catalog import finding
from dpaudit.report.records import Call, Finding, NotChecked, TensorRecord


def replaced_parameters(job: Job) -> Iterator[Finding]:
    """Yield a finding where an optimizer was made before sharding replaced its parameters."""
    for rank in job.values():
        for model in rank.models:
            if model.replaced:
                yield finding(
                    "update-mismatch",
                    f"the optimizer holds parameters from before {model.name} was sharded, so it does not train them",
                    location=model.replaced.location,
                    notes=[
                        f"{model.replaced.name} gets a gradient, but the optimizer holds its old copy, which gets none"
                    ],
                    help="make the optimizer after fully_shard, FSDP or parallelize_module, which replace parameters",
                    model=model.name,
                    ranks=(rank.rank,),
                )


def bypasses(job: Job) -> Iterator[Finding]:
    """Yield a finding for each rank that failed because it entered a sharded module past its hooks."""
    for number, rank in job.items():
        if bypass := rank.bypass:
            hooks = "gather its weights" if bypass.by_fsdp else "turn its inputs into DTensors"
            yield finding(
                "wrapper-misuse",
                f"this runs the sharded {bypass.module} without the hooks that {hooks}",
                location=bypass.location,
                notes=[f"it then failed at {line(rank.location)} with {rank.error}"],
                help=drift.CALL_THE_UNIT
                if bypass.by_fsdp
                else "call the layer itself, layer(...), and not its forward",
                ranks=(number,),
            )


def unreduced_gradients(job: Job) -> Iterator[Finding]:
    """Yield a finding where the optimizer stepped before FSDP had reduced a gradient."""
    for models in replicas(job, holders=True):
        if late := {rank: model for rank, model in models.items() if model.unreduced}:
            model = first(late)
            note, advice = drift.UNREDUCED[model.unsynced.how if model.unsynced else "no_sync"]
            yield finding(
                "gradient-mismatch",
                f"the optimizer steps while a gradient of {model.unreduced} has not been reduced over the ranks",
                location=(model.unsynced and model.unsynced.location) or model.stepped_at,
                notes=[note] if model.unsynced else [],
                help=advice,
                model=model.name,
                ranks=tuple(late),
            )


def norms_of_shards(job: Job) -> Iterator[Finding]:
    """Yield a finding for each line that clips by the norm of one rank's shard.

    It shows a call that changed the gradients, if there was one.
    """
    calls = aligned(job, lambda rank: rank.clips, lambda clip: (line(clip.location), clip.number))
    apart = [
        clips
        for clips in calls
        if differ(((0.0, clip.norm) for clip in clips.values()), tolerances.RANK_BUFFER_TOLERANCE)
    ]
    apart.sort(key=lambda clips: not any(clip.exceeds_limit for clip in clips.values()))
    for clips in {line(first(clips).location): clips for clips in reversed(apart)}.values():
        exceeds_limit = any(clip.exceeds_limit for clip in clips.values())
        norms = {rank: f"{clip.norm:.4g}" for rank, clip in clips.items()}
        yield finding(
            "gradient-mismatch",
            "each rank clips by the norm of its own part of the gradient",
            severity=None if exceeds_limit else "info",
            location=first(clips).location,
            notes=[
                f"in call {first(clips).number} the norm of that part is {per_rank(norms)}",
                "" if exceeds_limit else "no rank's norm was seen to reach max_norm",
            ],
            help="under FullyShardedDataParallel call model.clip_grad_norm_(limit); otherwise all_reduce the square of "
            "get_total_norm, and pass its root to clip_grads_with_norm_; a DTensor's full_tensor() needs that "
            "between stages only",
            model=first(clips).model,
            ranks=tuple(clips),
        )


def unjoined_copies(job: Job) -> Iterator[NotChecked]:
    """Yield an entry for a model that is sharded on each of several meshes, which nothing in torch keeps in step."""
    for models in aligned(job, lambda rank: filter(_is_whole_on_its_mesh, rank.models), lambda model: model.name):
        meshes = sorted({model.holders for model in models.values()})
        if len(meshes) > 1 and any(model.weights for model in models.values()):
            differs = drift.end_apart(models)
            yield NotChecked(
                f"{first(models).name} between its copies on {' and on '.join(map(who, meshes[:2]))}",
                f"neither FSDP nor DDP joins them{', and they differ' if differs else ''}; "
                "if they are to train one model, run dpaudit compare",
                "inconclusive" if differs else "limit",
                skip_codes.UNSYNCED_COPIES,
            )


def _is_whole_on_its_mesh(model: Model) -> bool:
    return model.kind == "sharded" and not model.is_stage


def unequal_buffers(job: Job) -> Iterator[Finding]:
    """Yield a finding for the first buffer of each sharded model that differs between ranks before training."""
    for models in replicas(job):
        members = {rank: replace(job[rank], buffers=model.buffers) for rank, model in models.items()}
        copies = aligned(members, lambda rank: rank.buffers, lambda buffer: buffer.key)
        found = [known for buffers in copies if (known := _unequal_buffer(buffers, first(models).name))]
        yield from sorted(found, key=lambda known: known.severity == "info")[:1]


def _unequal_buffer(buffers: dict[int, Buffer], model: str) -> Finding | None:
    """Return a finding if the ranks' copies differ. It is an info for integers that differ only by an offset."""
    gap = differ((buffer.sketch for buffer in buffers.values()), tolerances.RANK_BUFFER_TOLERANCE)
    if not gap and len({buffer.digest for buffer in buffers.values()}) == 1:
        return None
    is_offset = not gap and len({buffer.pattern for buffer in buffers.values()}) == 1
    extent = f"by about {gap:.1e} of its norm; " if gap else ""
    return finding(
        "state-mismatch",
        f"the buffer {first(buffers).name} differs between {who(buffers)} before the first step",
        severity="info" if is_offset else "warning",
        location=first(buffers).location,
        notes=[
            f"{extent}unlike DDP, FSDP does not copy buffers from rank 0",
            "it differs only by an offset, which is right for the numbers of a rank's own experts or rows"
            if is_offset
            else "",
        ],
        help="build the model from one seed, broadcast the buffer, or initialise it after to_empty()",
        model=model,
        ranks=tuple(buffers),
    )


def false_replicas(job: Job, provisional: bool) -> Iterator[Finding]:
    """Yield a finding for the first input of each model that tensor parallelism wrongly took to be replicated."""
    for models in replicas(job, holders=True):
        model, members = first(models), {rank: replace(job[rank], models=(copy,)) for rank, copy in models.items()}
        for seen in aligned(
            members, lambda rank: rank.models[0].replicated, lambda tensor: (tensor.step, tensor.turn, tensor.ranks)
        ):
            if not differ((tensor.sketch for tensor in seen.values()), tolerances.RANK_ACTIVATION_TOLERANCE):
                continue
            lead = first(seen)
            batches_differ = len({other.batch for other in seen.values()}) > 1
            may_have_begun_apart = provisional and not all(other.weights for other in models.values())
            if not batches_differ and (may_have_begun_apart or drift.began_apart(models)):
                break
            yield finding(
                "output-mismatch",
                f"{who(seen)} compute parts of one layer, but from different inputs",
                module=lead.layer or None,
                location=(batches_differ and lead.loader) or lead.location,
                notes=[
                    f"tensor parallelism takes the input to be replicated, in the call at {line(lead.location)}",
                    "the model's inputs differ too" if batches_differ else "the model's inputs are equal",
                ],
                help="give the ranks of a tensor-parallel group the same batch: divide the data by the rank along the "
                "data-parallel axis, as in DistributedSampler(data, dp_mesh.size(), dp_mesh.get_local_rank())"
                if batches_differ
                else "give these ranks the same seed, so that the unsharded weights and the dropout masks are the same",
                model=model.name,
                ranks=tuple(seen),
            )
            break


def calls(job: Job) -> Iterator[Call]:
    """Yield every rank's calls. The first call of a sharded model also lists its parameters, with each rank's shard."""
    tables = {(min(models), first(models).name): models for models in replicas(job, holders=True)}
    for rank in sorted(job):
        for call in job[rank].calls:
            models = tables.pop((rank, call.model), None)
            yield replace(call, parameters=_table(models), mesh=first(models).mesh) if models else call


def _table(models: dict[int, Model]) -> tuple[TensorRecord, ...]:
    """Return the model's parameters, each with the shape and offset of its shard on every rank."""
    known = {rank: {record.path: record for record in model.parameters} for rank, model in models.items()}

    def merged(record: TensorRecord) -> TensorRecord:
        shards = [known.get(rank, {}).get(record.path) for rank in first(models).holders or models]
        chunks = tuple(shard.chunks[0] if shard else None for shard in shards)
        return replace(record, chunks=chunks, offsets=tuple(shard.offsets[0] if shard else None for shard in shards))

    return tuple(map(merged, first(models).parameters))
