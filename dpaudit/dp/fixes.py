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


def verified_fix(audit: AuditState) -> Fix | None:
    """Return a ``dpaudit.DataParallel`` call that was run and matched one device, or None if axes cannot help."""
    experiment, split = audit.experiment, audit.workaround or audit.split
    outputs = [output for output in split.measured if output.whole and output.whole.kind in ("tensor", "sequence")]
    misjoined = any(
        output.relation in _MENDED_BY_AXES[1:] and not (output.is_right or output.joins_along(experiment.dim))
        for output in outputs
    )
    if not (audit.cuts or audit.workaround or audit.base.miscounted or misjoined or audit.has(AutocastChange)):
        return None
    # A loss comes back as a vector, as it does from nn.DataParallel; that stays a finding of its own.
    losses = {output.path for output in outputs if output.relation not in _MENDED_BY_AXES}
    if (
        not outputs
        or split.is_wrong
        or any(output.path in losses and output.whole and output.whole.shape != () for output in outputs)
    ):
        return None
    in_axes = {path: None for path, node in experiment.inputs.nodes() if is_array(node)} | dict(split.axes)
    out_axes: dict[KeyPath, Axis] = {
        output.path: ITEMS if output.relation == "items" else output.axis for output in outputs
    }
    specs: dict[str, Any] = {
        "in_dims": axis_spec.in_dims_for(experiment.inputs, in_axes),
        "out_dims": axis_spec.spec_for(experiment.whole.output, OUTPUT, out_axes | dict.fromkeys(losses, 0)),
    }
    setup = replace(experiment.setup, callers_autocast=False)
    run = experiment.emulator.split(experiment.inputs, setup, wrappers.without_init(DataParallel, **specs))
    if not run.gathered:
        return None
    result = experiment.measure(run, split.size, [range(1)] * len(run.forwards), split.axes, by_scatter=False)
    if any(not output.is_right for output in result.outputs if output.path in out_axes.keys() - losses):
        return None
    mended = (AutocastChange, Departure) if audit.workaround else AutocastChange
    has_other_faults = any(not isinstance(cause, mended) for cause in audit.causes)
    arguments = ", ".join(f"{name}={spec!r}" for name, spec in specs.items())
    return Fix(f"dpaudit.DataParallel(model, {arguments})", exact=not losses and not has_other_faults)
