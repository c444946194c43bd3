"""Writes a call of dpaudit.DataParallel for the axes that were found, and keeps it only if it works."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dpaudit.evidence import AutocastChange, Cause, ChunkNorm, Fix, ParametersRead, StateWrite
from dpaudit.measure import survey
from dpaudit.measure.relations import relate
from dpaudit.measure.trial import Attempt, Trial
from dpaudit.run import axis_spec, wrappers
from dpaudit.run.batch import ITEMS, Axis, is_array
from dpaudit.run.data_parallel import DataParallel

_AXIS_MENDS = ("equal", "joined", "items", "same")
_LOSSES = ("sum", "mean", "weighted", "max", "min", "reduced")


def tried(trial: Trial, attempt: Attempt, base: Attempt, miscut: bool, causes: Sequence[Cause]) -> Fix | None:
    outputs = attempt.measured
    misjoined = any(
        o.relation in ("items", "same") or (o.relation == "joined" and o.axis != trial.dim) for o in outputs
    )
    is_needed = miscut or misjoined or base.loses_inputs or any(isinstance(c, AutocastChange) for c in causes)
    # A loss comes back as a vector, as it does from nn.DataParallel; that stays a finding of its own.
    losses = {o.path for o in outputs if o.relation in _LOSSES and o.whole and o.whole.shape == ()}
    if not is_needed or not outputs or any(o.relation not in _AXIS_MENDS and o.path not in losses for o in outputs):
        return None
    in_axes = {path: None for path, node in trial.inputs.nodes() if is_array(node)} | dict(attempt.axes)
    out_axes: dict[str, Axis] = {
        o.path: ITEMS if o.relation == "items" else o.axis
        for o in outputs
        if o.whole and o.whole.kind in ("tensor", "sequence")
    }
    out_dims = axis_spec.spec_for(trial.whole.output, "output", out_axes | dict.fromkeys(losses, 0))
    specs: dict[str, Any] = {
        "in_dims": axis_spec.in_dims_for(trial.inputs, in_axes),
        "out_dims": 0 if out_dims is axis_spec.UNSET else out_dims,
    }
    if trial.per_replica or trial.setup.no_replicas:
        return None
    setup = replace(trial.setup, callers_autocast=False)
    run = trial.lab.split(trial.inputs, setup, wrappers.blank(DataParallel, **specs))
    if not run.gathered:
        return None
    pieces = [piece.output for piece in run.pieces]
    for slot in survey.slots(pieces, [()] * len(pieces), trial.whole.output, run.output):
        path = slot.output.path
        if path in out_axes and path not in losses:
            if relate(slot, [1] * len(pieces), trial.dim, trial.tolerance, trial.noise.get(path)).relation != "equal":
                return None
    others = any(isinstance(cause, ChunkNorm | ParametersRead | StateWrite) for cause in causes)
    arguments = ", ".join(f"{name}={spec!r}" for name, spec in specs.items())
    return Fix(f"dpaudit.DataParallel(model, {arguments})", exact=not losses and not others)
