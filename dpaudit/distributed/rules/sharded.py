"""Faults of sharded models, and the table of their shards."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.distributed.evidence import Job, Model, aligned, differ, first, line, per_rank, replicas, who
from dpaudit.distributed.rules import drift
from dpaudit.report import skip_codes
from dpaudit.report.catalog import finding
from dpaudit.report.records import Call, Finding, NotChecked, TensorRecord

TOLERANCE = 1e-2  # of an activation's norm, which covers bfloat16 kernels that round differently on each rank
ROUNDING = 1e-3  # of a buffer's or a gradient's norm


def replaced_parameters(job: Job) -> Iterator[Finding]:
    for rank in job.values():
        for model in rank.models:
            if model.replaced:
                yield finding(
                    "update-mismatch",
                    f"the optimizer holds parameters from before {model.name} was sharded, so it does not train them",
                    location=model.replaced.location,
                    notes=[f"{model.replaced.name} has a gradient and no optimizer; the optimizer's own has none"],
                    help="make the optimizer after fully_shard, FSDP or parallelize_module, which replace parameters",
                    model=model.name,
                    ranks=(rank.rank,),
                )


def bypasses(job: Job) -> Iterator[Finding]:
    for number, rank in job.items():
        if bypass := rank.bypass:
            hooks = "gather its weights" if bypass.by_fsdp else "turn its inputs into DTensors"
            yield finding(
                "wrapper-misuse",
                f"this enters the sharded {bypass.module} past the hooks that {hooks}",
                location=bypass.location,
                notes=[f"it then failed at {line(rank.at)} with {rank.error}"],
                help=drift.CALL_THE_UNIT
                if bypass.by_fsdp
                else "call the layer itself, layer(...), and not its forward",
                ranks=(number,),
            )


def unreduced_gradients(job: Job) -> Iterator[Finding]:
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
    """One finding for each line, on a call that changed the gradients if there was one."""
    calls = aligned(job, lambda rank: rank.clips, lambda clip: (line(clip.location), clip.number))
    apart = [clips for clips in calls if differ(((0.0, clip.norm) for clip in clips.values()), ROUNDING)]
    apart.sort(key=lambda clips: not any(clip.bites for clip in clips.values()))
    for clips in {line(first(clips).location): clips for clips in reversed(apart)}.values():
        bites = any(clip.bites for clip in clips.values())
        norms = {rank: f"{clip.norm:.4g}" for rank, clip in clips.items()}
        yield finding(
            "gradient-mismatch",
            "each rank clips by the norm of its own part of the gradient",
            severity=None if bites else "info",
            location=first(clips).location,
            notes=[
                f"in call {first(clips).number} the norm of that part is {per_rank(norms)}",
                "" if bites else "no rank's norm was seen to reach the limit",
            ],
            help="under FullyShardedDataParallel call model.clip_grad_norm_(limit); otherwise all_reduce the square of "
            "get_total_norm, and pass its root to clip_grads_with_norm_; a DTensor's full_tensor() needs that "
            "between stages only",
            model=first(clips).model,
            ranks=tuple(clips),
        )


def unjoined_copies(job: Job) -> Iterator[NotChecked]:
    """Sharded on each of several meshes, with nothing in torch to keep those in step."""
    for models in aligned(job, lambda rank: filter(_is_whole_on_its_mesh, rank.models), lambda model: model.name):
        meshes = sorted({model.holders for model in models.values()})
        if len(meshes) > 1 and any(model.weights for model in models.values()):
            differs = drift.end_apart(models)
            yield NotChecked(
                f"{first(models).name} between its copies on {' and on '.join(map(who, meshes[:2]))}",
                f"neither FSDP nor DDP joins them{', and they differ' * differs}; "
                "if they are to train one model, run dpaudit compare",
                "inconclusive" if differs else "limit",
                skip_codes.UNSYNCED_COPIES,
            )


def _is_whole_on_its_mesh(model: Model) -> bool:
    return model.kind == "sharded" and not model.is_stage


def unequal_buffers(job: Job) -> Iterator[Finding]:
    for models in replicas(job):
        members = {rank: replace(job[rank], buffers=model.buffers) for rank, model in models.items()}
        for buffers in aligned(members, lambda rank: rank.buffers, lambda buffer: buffer.key):
            if gap := differ((buffer.sketch for buffer in buffers.values()), ROUNDING):
                yield finding(
                    "state-mismatch",
                    f"the buffer {first(buffers).name} differs between {who(buffers)} before the first step",
                    severity="warning",
                    location=first(buffers).location,
                    notes=[f"by about {gap:.1e} of its norm; unlike DDP, FSDP does not copy buffers from rank 0"],
                    help="build the model from one seed, broadcast the buffer, or initialise it after to_empty()",
                    model=first(models).name,
                    ranks=tuple(buffers),
                )
                break


def false_replicas(job: Job, patient: bool) -> Iterator[Finding]:
    """The first tensor of each model that tensor parallelism took to be the same on several ranks, and was not."""
    for models in replicas(job, holders=True):
        model, members = first(models), {rank: replace(job[rank], models=(one,)) for rank, one in models.items()}
        for seen in aligned(members, lambda rank: rank.models[0].replicated, lambda x: (x.step, x.turn, x.ranks)):
            if not differ((one.sketch for one in seen.values()), TOLERANCE):
                continue
            one = first(seen)
            batches_differ = len({other.batch for other in seen.values()}) > 1
            may_have_begun_apart = patient and not all(other.weights for other in models.values())
            if not batches_differ and (may_have_begun_apart or drift.began_apart(models)):
                break
            yield finding(
                "output-mismatch",
                f"{who(seen)} compute parts of one layer, but from different inputs",
                module=one.layer or None,
                location=(batches_differ and one.loader) or one.location,
                notes=[
                    f"tensor parallelism takes the input to be replicated, in the call at {line(one.location)}",
                    "the model's inputs differ too" if batches_differ else "the model's inputs are equal",
                ],
                help="give the ranks of a tensor-parallel group the same batch: divide the data by the rank along the "
                "data-parallel axis, as in DistributedSampler(data, dp_mesh.size(), dp_mesh.get_local_rank())"
                if batches_differ
                else "seed these ranks alike, so that the weights left whole and the dropout masks are the same",
                model=model.name,
                ranks=tuple(seen),
            )
            break


def calls(job: Job) -> Iterator[Call]:
    """Every rank's calls. The first call of a sharded model also lists its parameters, with each rank's shard."""
    tables = {(min(models), first(models).name): models for models in replicas(job, holders=True)}
    for rank in sorted(job):
        for call in job[rank].calls:
            models = tables.pop((rank, call.model), None)
            yield replace(call, parameters=_table(models), mesh=first(models).mesh) if models else call


def _table(models: dict[int, Model]) -> tuple[TensorRecord, ...]:
    known = {rank: {record.path: record for record in model.parameters} for rank, model in models.items()}

    def merged(record: TensorRecord) -> TensorRecord:
        own = [known.get(rank, {}).get(record.path) for rank in first(models).holders]
        chunks = tuple(one.chunks[0] if one else None for one in own)
        return replace(record, chunks=chunks, offsets=tuple(one.offsets[0] if one else None for one in own))

    return tuple(map(merged, first(models).parameters))
