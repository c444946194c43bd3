"""Turns a finished audit into evidence, which holds no tensors."""

from dataclasses import replace

from dpaudit.core import trees
from dpaudit.core.batch import has_axis, shape_of
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.dp import departures, fixes, structure, subclasses
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.evidence import DroppedOutput, Evidence, Output
from dpaudit.report import wording
from dpaudit.report.records import AxisSource, Call, NotChecked, NotCheckedKind


def evidence_from(audit: AuditState, call: Call) -> Evidence:
    """Return the evidence of a finished audit, with ``call`` completed by shapes and batch axes."""
    experiment, base, split = audit.experiment, audit.base, audit.split
    input_axes = {path: _input_axis(audit, path) for path in experiment.inputs.tensors()}
    output_axes = {output.path: _output_axis(output) for output in split.outputs}
    for slot, output in zip(split.slots, split.outputs, strict=False):
        if output.relation == "items":  # each entry is one sample's
            output_axes |= dict.fromkeys(trees.tensors(slot.whole, output.path), (None, "absent"))
    if audit.gave_up and audit.cuts:
        for path, tensor in trees.tensors(experiment.whole.output, OUTPUT).items():
            if not tensor.dim():
                output_axes[path] = None, "absent"
            elif has_axis(tensor, experiment.dim) and shape_of(tensor)[experiment.dim] == audit.layout.size:
                output_axes[path] = experiment.dim % tensor.dim(), "guessed"
    inputs = structure.input_records(experiment.inputs, [chunk.shapes() for chunk in base.run.chunks], input_axes)
    _note_nan(audit)
    dropped = [cause.output.path for cause in audit.causes if isinstance(cause, DroppedOutput)]
    by_path = {
        output.path: output
        for output in (*departures.with_spots(experiment, split, split.outputs), *audit.later_outputs)
        if not any(map(output.path.is_within, dropped))
    }
    return Evidence(
        replace(call, dim=experiment.dim, inputs=inputs, outputs=structure.output_records(base.slots, output_axes)),
        rows=tuple(map(len, split.rows)),
        batch_axes=tuple(
            (path, axis) for path, axis in {**audit.layout.axes, **audit.declared}.items() if axis is not None
        ),
        outputs=tuple(by_path.values()),
        failure=base.run.failure,
        cuts=tuple(audit.cuts),
        causes=tuple(audit.causes),
        fix=fixes.verified_fix(audit),
        per_replica_inputs=tuple(experiment.per_replica),
        custom_scatter=experiment.emulator.target.custom_scatter,
        custom_gather=experiment.emulator.target.custom_gather
        and not subclasses.gathers_as_torch_does(base.slots, experiment.dim),
        replicas_assumed=experiment.emulator.target.replicas_assumed,
        compared=True,
        unrestored=("state that the audit cannot see",) if audit.unrepeatable else (),
        not_checked=tuple(audit.skipped),
    )


def _note_nan(audit: AuditState) -> None:
    """Report outputs that are all NaN on one device as not checked, since NaN matching NaN shows nothing."""
    if paths := audit.experiment.nan_outputs():
        floats = [
            tensor
            for tensor in trees.tensors(audit.experiment.whole.output, OUTPUT).values()
            if tensor.is_floating_point()
        ]
        reason = "they are all NaN on one device too; give an example on which the model computes numbers"
        extent: NotCheckedKind = "inconclusive" if len(paths) == len(floats) else "limit"
        audit.skipped.append(NotChecked(f"the values of {wording.listing(paths, 3)}", reason, extent))


def _input_axis(audit: AuditState, path: KeyPath) -> tuple[int | None, AxisSource]:
    """Return an input's batch axis, and how it is known."""
    if path in audit.declared:
        declared = audit.declared[path]
        return declared if isinstance(declared, int) else None, "declared"
    axis, source = audit.layout.axes.get(path), audit.layout.source
    if isinstance(axis, int):
        return axis, source
    if not audit.layout.axes:
        return None, "unknown"
    return None, "absent" if source == "measured" else source


def _output_axis(output: Output) -> tuple[int | None, AxisSource]:
    """Return an output's batch axis, and how it is known."""
    if output.whole and output.whole.shape == ():
        return None, "absent"
    if output.relation in ("different", "unknown"):
        return output.axis, "unknown" if output.axis is None else "guessed"
    return output.axis, "absent" if output.axis is None else "measured"
