"""Writes a call of dpaudit.DataParallel for the axes that were found, and keeps it only if it works."""

from dataclasses import replace
from typing import Any

from dpaudit.measure.split.inquiry import Inquiry
from dpaudit.rules.split.evidence import AutocastChange, Departure, Fix
from dpaudit.run import axis_spec, wrappers
from dpaudit.run.batch import ITEMS, Axis, is_array
from dpaudit.run.data_parallel import DataParallel

_MENDED_BY_AXES = ("equal", "joined", "items", "same")


def tried(inquiry: Inquiry) -> Fix | None:
    trial, attempt = inquiry.trial, inquiry.workaround or inquiry.attempt
    outputs = [o for o in attempt.measured if o.whole and o.whole.kind in ("tensor", "sequence")]
    misjoined = any(o.relation in _MENDED_BY_AXES[1:] and not (o.is_right or o.joins_along(trial.dim)) for o in outputs)
    if not (inquiry.cuts or inquiry.workaround or inquiry.base.miscounted or misjoined or inquiry.has(AutocastChange)):
        return None
    # A loss comes back as a vector, as it does from nn.DataParallel; that stays a finding of its own.
    losses = {o.path for o in outputs if o.relation not in _MENDED_BY_AXES}
    if not outputs or attempt.is_wrong or any(o.path in losses and o.whole and o.whole.shape != () for o in outputs):
        return None
    in_axes = {path: None for path, node in trial.inputs.nodes() if is_array(node)} | dict(attempt.axes)
    out_axes: dict[str, Axis] = {o.path: ITEMS if o.relation == "items" else o.axis for o in outputs}
    specs: dict[str, Any] = {
        "in_dims": axis_spec.in_dims_for(trial.inputs, in_axes),
        "out_dims": axis_spec.spec_for(trial.whole.output, "output", out_axes | dict.fromkeys(losses, 0)),
    }
    setup = replace(trial.setup, callers_autocast=False)
    run = trial.lab.split(trial.inputs, setup, wrappers.blank(DataParallel, **specs))
    if not run.gathered:
        return None
    result = trial.measure(run, attempt.size, [range(1)] * len(run.pieces), attempt.axes, by_scatter=False)
    if any(not o.is_right for o in result.outputs if o.path in out_axes.keys() - losses):
        return None
    mended = (AutocastChange, Departure) if inquiry.workaround else AutocastChange
    has_other_faults = any(not isinstance(cause, mended) for cause in inquiry.causes)
    arguments = ", ".join(f"{name}={spec!r}" for name, spec in specs.items())
    return Fix(f"dpaudit.DataParallel(model, {arguments})", exact=not losses and not has_other_faults)
