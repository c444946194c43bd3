"""What being a replica does to a forward, whatever its chunk. Each effect is undone; if that matters, it is a fault."""

import torch

from dpaudit.measure.split import departures, state
from dpaudit.measure.split.inquiry import Inquiry
from dpaudit.rules.split.evidence import AutocastChange, ChunkNorm, Departure, ParametersRead, StateWrite


def undo_known_effects(inquiry: Inquiry) -> None:
    if inquiry.attempt.run.pieces:
        for undo in (_autocast, _missing_parameters, _shared_objects, _chunk_statistics):
            undo(inquiry)


def _autocast(inquiry: Inquiry) -> None:
    callers = inquiry.trial.lab.autocast
    if callers not in (None, torch.float16) and not inquiry.trial.setup.callers_autocast:
        before = inquiry.switch(callers_autocast=True)
        if [piece.dtypes for piece in before.run.pieces] != [piece.dtypes for piece in inquiry.attempt.run.pieces]:
            inquiry.causes.append(AutocastChange(str(callers), str(torch.float16)))


def _missing_parameters(inquiry: Inquiry) -> None:
    readers = [piece for piece in inquiry.attempt.run.pieces if piece.parameter_reads]
    if readers and not inquiry.trial.setup.own_parameters:
        before = inquiry.switch(own_parameters=True)
        if not inquiry.trial.same_outcome(before.run.pieces, inquiry.attempt.run.pieces, devices=True):
            reader = next((piece for piece in readers if piece.failure), readers[0])
            inquiry.causes.append(ParametersRead(reader.parameter_reads[-1], reader.failure))


def _shared_objects(inquiry: Inquiry) -> None:
    run = inquiry.attempt.run
    if (run.changes or run.writes) and not inquiry.trial.setup.own_state:
        inquiry.switch(own_state=True)
        inquiry.causes += state.shared_writes(inquiry.trial, run, inquiry.attempt.run)


def _chunk_statistics(inquiry: Inquiry) -> None:
    trial, attempt = inquiry.trial, inquiry.attempt
    whole = trial.whole.norms
    if not whole or inquiry.has(ChunkNorm):
        return
    seen = [(key, call) for piece in attempt.run.pieces for key, call in piece.norms.items() if key in whole]
    # Where the channels change with the batch, samples were folded into them, and statistics are per sample.
    per_sample = {key for key, call in seen if call.channels != whole[key].channels}
    per_chunk = [(key, call) for key, call in seen if key not in per_sample and call.values < whole[key].values]
    for index, piece in enumerate(attempt.run.pieces):
        if piece.failure and piece.norms and piece.norms[last := next(reversed(piece.norms))].values == 1:
            rows = len(attempt.rows[index])
            inquiry.causes.append(Departure("squeeze", last[0], index, rows, attempt.size, failure=piece.failure))
            break
    if per_chunk:
        first = per_chunk[0][0]
        fewest = min(call.values for key, call in per_chunk if key == first)
        inquiry.causes.append(ChunkNorm(first[0], len(dict(per_chunk)), fewest, whole[first].values))
    if trial.setup.norm_statistics is None and (per_chunk or not attempt.settled):
        inquiry.switch(both_sides=True, norm_statistics=dict.fromkeys(whole.keys() - per_sample))


def undo_other_effects(inquiry: Inquiry) -> None:
    """If the model itself handles the failing chunk differently from its replica, go on with the model itself."""
    trial = inquiry.trial
    if not inquiry.attempt.is_wrong or not (found := departures.only_in_replica(trial, inquiry.attempt)):
        return
    inquiry.keep_misplaced()
    # A custom kernel may be launched on the virtual device's number.
    if (
        found.failure
        and trial.lab.backing.type != "cpu"
        and not trial.again(inquiry.attempt, devices=False).run.crashed
    ):
        inquiry.skip("devices inside replicas", f"forward cannot run on a virtual GPU ({found.failure.error})")
    elif not inquiry.misplaced and not inquiry.has(StateWrite):
        inquiry.causes.append(found)
    inquiry.switch(no_replicas=True)
