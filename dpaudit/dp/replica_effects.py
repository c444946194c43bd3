"""Finds faults that come from being a replica, whatever the chunk.

Each effect of replication is undone in turn. If that changes the outcome, the effect is a fault.
"""

import torch

from dpaudit.dp import departures, state_writes
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.evidence import AutocastChange, ChunkNorm, Departure, ParametersRead, StateWrite
from dpaudit.dp.splits import Split


def undo_known_effects(audit: AuditState) -> None:
    """Undo each effect that ``Setup`` has a switch for, and add those that matter to the audit's causes."""
    if audit.split.run.forwards:
        for undo in (_autocast, restore_parameters, _first_chunk_is_a_view, _shared_objects, _chunk_statistics):
            undo(audit)


def _autocast(audit: AuditState) -> None:
    """Give the replicas the caller's autocast dtype in place of float16."""
    callers = audit.experiment.emulator.autocast
    if callers not in (None, torch.float16) and not audit.experiment.setup.callers_autocast:
        before = audit.switch(callers_autocast=True)
        if [forward.dtypes for forward in before.run.forwards] != [
            forward.dtypes for forward in audit.split.run.forwards
        ]:
            audit.causes.append(AutocastChange(str(callers), str(torch.float16)))


def restore_parameters(audit: AuditState) -> None:
    """Make ``parameters()`` work in the replicas, if forward calls it."""
    readers = [forward for forward in audit.split.run.forwards if forward.parameter_reads]
    if readers and not audit.experiment.setup.restore_parameters:
        before = audit.switch(restore_parameters=True)
        reader = next((forward for forward in readers if forward.failure), readers[0])
        if _differ(audit, before, audit.split):
            audit.causes.append(ParametersRead(reader.parameter_reads[-1], reader.failure))
        else:
            audit.parameter_read = reader.parameter_reads[-1]


def _differ(audit: AuditState, before: Split, after: Split) -> bool:
    """Return whether two splits of the same chunks differ in outcome.

    Equal chunks round alike, so the least difference counts, unless a kernel does not repeat itself.
    """
    experiment, first, second = audit.experiment, before.run.forwards, after.run.forwards
    if experiment.same_outcome(first, second, devices=True, exactly=True):
        return False
    is_exact = experiment.same_outcome(second, experiment.again(after).run.forwards, exactly=True)
    return is_exact or not experiment.same_outcome(first, second, devices=True)


def _first_chunk_is_a_view(audit: AuditState) -> None:
    """Give a failing replica 0 a copy of its chunk. Scatter need not copy the chunk that stays on the inputs' GPU."""
    experiment, split = audit.experiment, audit.split
    if (failure := split.run.forwards[0].failure) and split.by_scatter and not experiment.setup.copied_chunks:
        audit.switch(copied_chunks=True)
        if audit.split.run.forwards[0].failure != failure:
            audit.causes.append(Departure("view", failure.spot, 0, len(split.rows[0]), split.size, failure=failure))


def _shared_objects(audit: AuditState) -> None:
    """Keep each replica from seeing what the others wrote to shared objects."""
    run = audit.split.run
    # A count or a log matters only if forward reads it, and then the outputs are wrong.
    changed = any(not (change.is_bookkeeping and audit.split.chunks_are_right) for change in run.changes.values())
    if audit.experiment.emulator.replicas_wait:
        audit.skip("objects that the replicas share", "the replicas wait for each other, and talk through such objects")
    elif (changed or run.writes) and not audit.experiment.setup.isolate_state:
        before = audit.switch(isolate_state=True)
        audit.causes += state_writes.shared_writes(audit.experiment, run, audit.split.run)
        if (
            before.chunks_are_right and not audit.split.chunks_are_right
        ):  # taking turns happened to be right, as with a shared sequence
            audit.split = before


def _chunk_statistics(audit: AuditState) -> None:
    """Note batch norm calls that see only a chunk, then hold their statistics fixed at the whole batch's."""
    experiment, split = audit.experiment, audit.split
    whole = experiment.whole.norms
    if not whole or audit.has(ChunkNorm):
        return
    seen = [(key, call) for forward in split.run.forwards for key, call in forward.norms.items() if key in whole]
    # Where the channels change with the batch, samples were folded into them, and statistics are per sample.
    per_sample = {key for key, call in seen if call.channels != whole[key].channels}
    per_chunk = [(key, call) for key, call in seen if key not in per_sample and call.values < whole[key].values]
    for index, forward in enumerate(split.run.forwards):
        if forward.failure and forward.norms and forward.norms[last := next(reversed(forward.norms))].values == 1:
            rows = len(split.rows[index])
            audit.causes.append(Departure("squeeze", last[0], index, rows, split.size, failure=forward.failure))
            break
    if per_chunk:
        key, worst = min(per_chunk, key=lambda seen: seen[1].values)
        gap = max(
            (output.gap for output in split.outputs if output.relation == "different" and output.gap), default=None
        )
        layers, samples = len({spot for (spot, _), _ in per_chunk}), min(map(len, split.rows))
        audit.causes.append(ChunkNorm(key[0], layers, samples, gap, worst.values, whole[key].values))
    if experiment.setup.norm_statistics is None and (per_chunk or not split.chunks_are_right):
        audit.switch(both_sides=True, norm_statistics=dict.fromkeys(whole.keys() - per_sample))


def undo_other_effects(audit: AuditState) -> None:
    """If the model itself handles the failing chunk differently from its replica, go on with the model itself."""
    experiment = audit.experiment
    if experiment.emulator.replicas_wait:  # single chunks are run by the model itself anyway
        return
    if not audit.split.is_wrong or not (departure := departures.only_in_replica(experiment, audit.split)):
        return
    audit.keep_misplaced()
    # A custom kernel may be launched on the virtual device's number.
    if (
        departure.failure
        and experiment.emulator.backing.type != "cpu"
        and not experiment.again(audit.split, devices=False).run.crashed
    ):
        audit.skip("devices inside replicas", f"forward cannot run on a virtual GPU ({departure.failure.error})")
    elif not audit.misplaced and not audit.has(StateWrite):
        audit.causes.append(departure)
    audit.switch(no_replicas=True)
