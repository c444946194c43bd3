"""Faults of sharded models, and the table of their shards."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.distributed.evidence import Job, Model, aligned, differ, first, line, replicas, who
from dpaudit.report.catalog import finding
from dpaudit.report.records import Call, Finding, TensorRecord

TOLERANCE = 1e-2  # of an activation's norm, which covers bfloat16 kernels that round differently on each rank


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


def false_replicas(job: Job) -> Iterator[Finding]:
    """The first tensor of each model that tensor parallelism took to be the same on several ranks, and was not."""
    for models in replicas(job, holders=True):
        model, members = first(models), {rank: replace(job[rank], models=(one,)) for rank, one in models.items()}
        for seen in aligned(members, lambda rank: rank.models[0].replicated, lambda x: (x.step, x.turn, x.ranks)):
            if not differ((one.sketch for one in seen.values()), TOLERANCE):
                continue
            one = first(seen)
            batches_differ = len({other.batch for other in seen.values()}) > 1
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
    tables = {(min(models), first(models).name): _table(models) for models in replicas(job, holders=True)}
    for rank in sorted(job):
        for call in job[rank].calls:
            yield replace(call, parameters=tables.pop((rank, call.model), ()))


def _table(models: dict[int, Model]) -> tuple[TensorRecord, ...]:
    shards = [{record.path: record.chunks[0] for record in model.parameters} for model in models.values()]
    return tuple(
        replace(record, chunks=tuple(own.get(record.path) for own in shards)) for record in first(models).parameters
    )
