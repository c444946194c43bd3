"""What being a replica does to a forward, whatever its chunk. Each effect is undone; if that matters, it is a fault."""

import torch

from dpaudit.dp import departures, state
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.evidence import AutocastChange, ChunkNorm, Departure, ParametersRead, StateWrite


def undo_known_effects(audit: AuditState) -> None:
    if audit.split.run.forwards:
        for undo in (_autocast, _missing_parameters, _shared_objects, _chunk_statistics):
            undo(audit)


def _autocast(audit: AuditState) -> None:
    callers = audit.experiment.emulator.autocast
    if callers not in (None, torch.float16) and not audit.experiment.setup.callers_autocast:
        before = audit.switch(callers_autocast=True)
        if [forward.dtypes for forward in before.run.forwards] != [
            forward.dtypes for forward in audit.split.run.forwards
        ]:
            audit.causes.append(AutocastChange(str(callers), str(torch.float16)))


def _missing_parameters(audit: AuditState) -> None:
    readers = [forward for forward in audit.split.run.forwards if forward.parameter_reads]
    if readers and not audit.experiment.setup.own_parameters:
        before = audit.switch(own_parameters=True)
        if not audit.experiment.same_outcome(before.run.forwards, audit.split.run.forwards, devices=True):
            reader = next((forward for forward in readers if forward.failure), readers[0])
            audit.causes.append(ParametersRead(reader.parameter_reads[-1], reader.failure))


def _shared_objects(audit: AuditState) -> None:
    run = audit.split.run
    if (run.changes or run.writes) and not audit.experiment.setup.own_state:
        before = audit.switch(own_state=True)
        audit.causes += state.shared_writes(audit.experiment, run, audit.split.run)
        if before.settled and not audit.split.settled:  # taking turns happened to be right, as with a shared sequence
            audit.split = before


def _chunk_statistics(audit: AuditState) -> None:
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
        first = per_chunk[0][0]
        fewest = min(call.values for key, call in per_chunk if key == first)
        audit.causes.append(ChunkNorm(first[0], len(dict(per_chunk)), fewest, whole[first].values))
    if experiment.setup.norm_statistics is None and (per_chunk or not split.settled):
        audit.switch(both_sides=True, norm_statistics=dict.fromkeys(whole.keys() - per_sample))


def undo_other_effects(audit: AuditState) -> None:
    """If the model itself handles the failing chunk differently from its replica, go on with the model itself."""
    experiment = audit.experiment
    if not audit.split.is_wrong or not (found := departures.only_in_replica(experiment, audit.split)):
        return
    audit.keep_misplaced()
    # A custom kernel may be launched on the virtual device's number.
    if (
        found.failure
        and experiment.emulator.backing.type != "cpu"
        and not experiment.again(audit.split, devices=False).run.crashed
    ):
        audit.skip("devices inside replicas", f"forward cannot run on a virtual GPU ({found.failure.error})")
    elif not audit.misplaced and not audit.has(StateWrite):
        audit.causes.append(found)
    audit.switch(no_replicas=True)
