"""Turns the evidence on one DataParallel call into findings: one per cause, root causes first."""

from collections.abc import Container, Iterator
from dataclasses import replace

from dpaudit.core.frames import TORCH, code_owner
from dpaudit.dp.evidence import Evidence, Failure, Misplaced
from dpaudit.dp.rules import gather, replica, scatter
from dpaudit.dp.rules.phrases import raised, spot_fields
from dpaudit.ops.rules import operations
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, NotChecked

_CUT_BY_SIZES = {"shared-input-split", "dropped-samples", "empty-replica", "idle-replica", "squeezed-batch"}
_DEPEND_ON_DIM = {*_CUT_BY_SIZES, "non-batch-split", "unexpected-concat", "cross-sample-op", "fixed-batch-size"}
_DEPEND_ON_REPLICAS = {*_CUT_BY_SIZES, "biased-mean", "per-replica-norm", "fixed-batch-size"}


def findings(evidence: Evidence, ignore: Container[Finding] = ()) -> list[Finding]:
    """Return the findings for a call, and those that show only under its alternative conditions."""
    results = _findings(evidence, ignore)
    for condition, other in evidence.alternatives:
        serious = [result for result in results if result.severity != "info"]
        known = {result.rule for result in serious} | {result.location for result in serious if result.location}
        results += [
            replace(result, notes=(*result.notes, f"this happens only {condition}"))
            for result in findings(other, ignore)
            if result.severity != "info" and known.isdisjoint((result.rule, result.location))
        ]
    # Where only torch's own layers ran, the user's line is the call.
    return [replace(result, location=evidence.called_at) if _is_in_torch(result) else result for result in results]


def _is_in_torch(result: Finding) -> bool:
    return result.location is not None and code_owner(result.location.file) >= TORCH


def _findings(evidence: Evidence, ignore: Container[Finding]) -> list[Finding]:
    """Return the findings of scatter, the replicas, gather and the operation checks, merged by line."""
    everything = [
        *scatter.findings(evidence),
        *_in_replicas(evidence),
        *gather.findings(evidence),
        *operations.findings(evidence.faults),
    ]
    if evidence.failure and not any(result.severity == "error" for result in everything):
        everything.append(_unexplained(evidence.failure))
    groups: dict[object, list[Finding]] = {}
    for result in everything:
        if result not in ignore:
            key = (result.rule, result.severity, result.location or result.path)
            notes = (*result.notes, *_assumptions(result, evidence))
            groups.setdefault(key, []).append(replace(result, model=evidence.call.model, notes=notes))
    return [_merged(group) for group in groups.values()]


def _assumptions(result: Finding, evidence: Evidence) -> Iterator[str]:
    """Yield a note for each setting that dpaudit had to assume, and that may be the reason for this finding."""
    call = evidence.call
    if call.dim_assumed and result.rule in _DEPEND_ON_DIM:
        axes = [cut.axis for cut in evidence.cuts if cut.kind == "axis"]
        advice = f"if yours has dim={axes[0]}" if axes else "if yours has another"
        reason = "as nn.DataParallel forgets its dim on a machine with no GPU"
        yield f"dim={call.dim} was assumed, {reason}; {advice}, pass that to dpaudit too"
    if evidence.replicas_assumed and result.rule in _DEPEND_ON_REPLICAS:
        yield f"{call.replicas} replicas were assumed; if you will use another number of GPUs, pass it as replicas"


def not_checked(evidence: Evidence) -> Iterator[NotChecked]:
    """Yield what the audit of a call left unchecked."""
    yield from evidence.not_checked
    unjoined = [
        output.path
        for output in evidence.outputs
        if output.whole and output.whole.kind == "tensor" and not output.is_right
    ]
    if evidence.custom_gather and evidence.compared and unjoined:
        yield NotChecked(
            f"the gather of {wording.listing(unjoined, 3)}", "this DataParallel joins outputs in its own way"
        )


def _unexplained(failure: Failure) -> Finding:
    """Return the finding for an exception that no other error accounts for."""
    if failure.stage == "gather":
        advice = "return tensors in plain tuples, lists and dicts; gather rebuilds each container by calling its type"
        return finding("ungatherable-output", raised(failure), path="output", help=advice)
    advice = "run the model on one chunk of the batch to see the whole traceback"
    return finding(
        "output-mismatch", f"only the split call raises: {raised(failure)}", help=advice, **spot_fields(failure.spot)
    )


def _in_replicas(evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding for each cause inside the replicas."""
    strays = set()
    for cause in evidence.causes:
        if isinstance(cause, Misplaced):
            # One stray tensor is one cause, however many lines use it.
            if (stray := cause.origin or cause.spot) in strays:
                continue
            strays.add(stray)
        yield replica.finding_for(cause, evidence)


def _merged(group: list[Finding]) -> Finding:
    """Return one finding for a group: a line that affects many tensors, or many layers, is one cause."""
    first = group[0]
    others = dict.fromkeys(other.path for other in group if other.path and other.path != first.path)
    return replace(first, notes=(*first.notes, f"the same goes for {wording.listing(others)}")) if others else first
