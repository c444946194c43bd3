"""Writes a call of dpaudit.DataParallel for the axes that were found, and keeps it only if it works."""

from dataclasses import replace
from typing import Any

from dpaudit.core import axis_spec
from dpaudit.core.batch import ITEMS, Axis, is_array
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.dp import wrappers
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.data_parallel import DataParallel
from dpaudit.dp.evidence import AutocastChange, Departure, Fix

_MENDED_BY_AXES = ("equal", "joined", "items", "same")


def tried(audit: AuditState) -> Fix | None:
    experiment, split = audit.experiment, audit.workaround or audit.split
    outputs = [o for o in split.measured if o.whole and o.whole.kind in ("tensor", "sequence")]
    misjoined = any(
        o.relation in _MENDED_BY_AXES[1:] and not (o.is_right or o.joins_along(experiment.dim)) for o in outputs
    )
    if not (audit.cuts or audit.workaround or audit.base.miscounted or misjoined or audit.has(AutocastChange)):
        return None
    # A loss comes back as a vector, as it does from nn.DataParallel; that stays a finding of its own.
    losses = {o.path for o in outputs if o.relation not in _MENDED_BY_AXES}
    if not outputs or split.is_wrong or any(o.path in losses and o.whole and o.whole.shape != () for o in outputs):
        return None
    in_axes = {path: None for path, node in experiment.inputs.nodes() if is_array(node)} | dict(split.axes)
    out_axes: dict[KeyPath, Axis] = {o.path: ITEMS if o.relation == "items" else o.axis for o in outputs}
    specs: dict[str, Any] = {
        "in_dims": axis_spec.in_dims_for(experiment.inputs, in_axes),
        "out_dims": axis_spec.spec_for(experiment.whole.output, OUTPUT, out_axes | dict.fromkeys(losses, 0)),
    }
    setup = replace(experiment.setup, callers_autocast=False)
    run = experiment.emulator.split(experiment.inputs, setup, wrappers.blank(DataParallel, **specs))
    if not run.gathered:
        return None
    result = experiment.measure(run, split.size, [range(1)] * len(run.forwards), split.axes, by_scatter=False)
    if any(not o.is_right for o in result.outputs if o.path in out_axes.keys() - losses):
        return None
    mended = (AutocastChange, Departure) if audit.workaround else AutocastChange
    has_other_faults = any(not isinstance(cause, mended) for cause in audit.causes)
    arguments = ", ".join(f"{name}={spec!r}" for name, spec in specs.items())
    return Fix(f"dpaudit.DataParallel(model, {arguments})", exact=not losses and not has_other_faults)
