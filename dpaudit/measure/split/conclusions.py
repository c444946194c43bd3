"""Turns a finished inquiry into evidence, which holds no tensors."""

from dataclasses import replace

from dpaudit.measure.split import departures, fixes, survey
from dpaudit.measure.split.inquiry import Inquiry
from dpaudit.records import AxisSource, Call
from dpaudit.rules.split.evidence import Evidence, Output


def evidence_from(inquiry: Inquiry, call: Call) -> Evidence:
    trial, base, attempt = inquiry.trial, inquiry.base, inquiry.attempt
    input_axes = {path: _input_axis(inquiry, path) for path in trial.inputs.tensors()}
    output_axes = {output.path: _output_axis(output) for output in attempt.measured}
    inputs = survey.input_records(trial.inputs, [chunk.shapes() for chunk in base.run.chunks], input_axes)
    outputs = [
        departures.with_spot(trial, attempt, o) if _may_be_reported(o, trial.dim) else o for o in attempt.outputs
    ]
    return Evidence(
        replace(call, dim=trial.dim, inputs=inputs, outputs=survey.output_records(base.slots, output_axes)),
        rows=tuple(map(len, attempt.rows)),
        outputs=tuple(outputs),
        failure=base.run.failure,
        cuts=tuple(inquiry.cuts),
        causes=tuple(inquiry.causes),
        fix=fixes.tried(inquiry),
        per_replica_inputs=tuple(trial.per_replica),
        own_scatter=trial.lab.target.own_scatter,
        own_gather=trial.lab.target.own_gather,
        compared=True,
        not_checked=tuple(inquiry.skipped),
    )


def _input_axis(inquiry: Inquiry, path: str) -> tuple[int | None, AxisSource]:
    if path in inquiry.declared:
        declared = inquiry.declared[path]
        return declared if isinstance(declared, int) else None, "declared"
    axis, source = inquiry.layout.axes.get(path), inquiry.layout.source
    if isinstance(axis, int):
        return axis, source
    if not inquiry.layout.axes:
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
