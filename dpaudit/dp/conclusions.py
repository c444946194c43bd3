"""Turns a finished audit into evidence, which holds no tensors."""

from dataclasses import replace

from dpaudit.core.paths import KeyPath
from dpaudit.dp import departures, fixes, structure
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.evidence import Evidence, Output
from dpaudit.report.records import AxisSource, Call


def evidence_from(audit: AuditState, call: Call) -> Evidence:
    experiment, base, split = audit.experiment, audit.base, audit.split
    input_axes = {path: _input_axis(audit, path) for path in experiment.inputs.tensors()}
    output_axes = {output.path: _output_axis(output) for output in split.measured}
    inputs = structure.input_records(experiment.inputs, [chunk.shapes() for chunk in base.run.chunks], input_axes)
    outputs = [
        departures.with_spot(experiment, split, o) if _may_be_reported(o, experiment.dim) else o for o in split.outputs
    ]
    return Evidence(
        replace(call, dim=experiment.dim, inputs=inputs, outputs=structure.output_records(base.slots, output_axes)),
        rows=tuple(map(len, split.rows)),
        outputs=tuple(outputs),
        failure=base.run.failure,
        cuts=tuple(audit.cuts),
        causes=tuple(audit.causes),
        fix=fixes.tried(audit),
        per_replica_inputs=tuple(experiment.per_replica),
        own_scatter=experiment.emulator.target.own_scatter,
        own_gather=experiment.emulator.target.own_gather,
        compared=True,
        not_checked=tuple(audit.skipped),
    )


def _input_axis(audit: AuditState, path: KeyPath) -> tuple[int | None, AxisSource]:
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
    if output.relation == "different":
        return output.axis, "unknown" if output.axis is None else "guessed"
    return output.axis, "absent" if output.axis is None else "measured"


def _may_be_reported(output: Output, dim: int) -> bool:
    """Finding an output's line takes a traced run, which a correct model should not pay for."""
    if output.is_right or output.relation == "different" or output.joins_along(dim):
        return any(part and part.on_host for part in output.parts)
    is_uniform = set(output.parts) == {output.whole}
    return not (is_uniform and output.whole and output.whole.kind in ("dict", "sequence", "none"))
