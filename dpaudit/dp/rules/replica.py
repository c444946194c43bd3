"""Rules on what happens inside a replica."""

from functools import singledispatch
from math import isfinite

from dpaudit.core.tolerances import ENOUGH_FOR_NORM
from dpaudit.dp.evidence import (
    AutocastChange,
    ChunkNorm,
    Departure,
    DroppedOutput,
    Evidence,
    GradientGap,
    Misplaced,
    ParametersRead,
    StateWrite,
)
from dpaudit.dp.rules.phrases import FOR_GRAPHS, operation, raised, spot_fields, with_fix
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location, Severity


@singledispatch
def finding_for(cause: object, evidence: Evidence) -> Finding:
    """Return the finding for one cause. Each type of cause registers its rule below."""
    raise TypeError(f"no rule for {type(cause).__name__}")


# Rule, message and help. The operation's name goes into the braces.
_DEPARTURES = {
    "mixing": (
        "cross-sample-op",
        "{} mixes samples, but each replica sees only its own chunk",
        "check the axis that {} works along; if it must span the batch, return its input and apply it outside forward",
    ),
    "size": (
        "fixed-batch-size",
        "{} relies on the whole batch's size or sample indices, but each replica sees only its own chunk",
        "take sizes from the input, as in x.size(0), and make sample indices relative to the chunk",
    ),
    "squeeze": (
        "squeezed-batch",
        "{} goes wrong on a chunk of one sample",
        "say which axes to squeeze, as in squeeze(-1), or keep at least two samples in every chunk (drop_last=True)",
    ),
    "data": (
        "output-mismatch",
        "{} works for the whole batch, but not for the samples of one chunk",
        "make this line handle a chunk in which no sample matches, such as an empty selection",
    ),
    "view": (
        "output-mismatch",
        "forward fails in replica 0, whose chunk is a view of the input",
        "that view may be non-contiguous, and cannot be changed in place: replace view with reshape, or clone it first",
    ),
    "weight-write": (
        "lost-state",
        "forward writes to a parameter in place, which makes autograd raise in replica 0",
        "clip or renormalise weights outside forward, after the optimizer's step; for an Embedding, leave out max_norm",
    ),
    "replica": (
        "output-mismatch",
        "{} gives a different result in a replica than in the model itself, on the same chunk",
        "a replica is a shallow copy whose weights are plain tensors: look for `is`, isinstance or device checks",
    ),
}


def _by_up_to(gap: float) -> str:
    """Return `` by up to 17%``, or nothing for a difference that has no size, as that from NaN or from zero."""
    return f" by up to {wording.percent(gap)}" if isfinite(gap) else ""


@finding_for.register
def _departure(cause: Departure, evidence: Evidence) -> Finding:
    rule, message, advice = _DEPARTURES[cause.kind]
    name = operation(cause.spot)
    advice = advice.format(name)
    if cause.links and cause.kind in ("size", "data"):
        advice = (
            f"if {cause.links} links rows of the batch, as a graph's edges or adjacency matrix do, no cut keeps those "
            f"links: give every input a leading axis with one padded graph per row; {FOR_GRAPHS}.\nOtherwise, {advice}"
        )
    if cause.kind == "squeeze" and cause.rows > 1:
        message, advice = "{} removes an axis that has length 1 in one chunk only", "name the axes to squeeze"
    if cause.kind == "squeeze" and cause.spot.operation == "batch_norm":
        advice = "keep at least two samples in every chunk (drop_last=True), or use GroupNorm or LayerNorm"
    first = "" if cause.is_later else " first"
    share = f"which has {cause.rows} of the {cause.size} samples"
    notes = [f"replica {cause.replica}, {share},{first} differs from one device at this line"]
    if cause.shapes and cause.shapes[0] != cause.shapes[1] and cause.kind != "mixing":
        notes.append(f"the result has shape {cause.shapes[0]} in that replica, and {cause.shapes[1]} on one device")
    if cause.path and cause.gap is not None:
        notes.append(f"{cause.path} differs from one device's{_by_up_to(cause.gap)}")
    if cause.kind == "mixing" and any(record.batch_dim_source == "guessed" for record in evidence.call.inputs):
        notes.append(f"this assumes that axis {evidence.call.dim} is the batch axis; if it is not, pass batch_dims")
    if cause.independent:
        notes.append("a sample's result depends on the number or order of the samples, not on the others' values")
    if cause.is_later:
        notes.append("this is a separate fault: it remains when the earlier one is corrected")
    notes.append(raised(cause.failure or (None if evidence.cuts or cause.is_later else evidence.failure)))
    return finding(
        rule,
        message.format(name),
        path=cause.path and str(cause.path),
        notes=notes,
        help=with_fix(advice, evidence) if cause.kind in ("mixing", "size") and not cause.is_later else advice,
        **spot_fields(cause.spot),
    )


@finding_for.register
def _norm(cause: ChunkNorm, evidence: Evidence) -> Finding:
    is_enough = cause.samples >= ENOUGH_FOR_NORM
    layer = f"of {cause.layers} such layers, this one has the least data: it" if cause.layers > 1 else "it"
    advice = f"give every replica at least {ENOUGH_FOR_NORM} samples, or use GroupNorm, or SyncBatchNorm under DDP"
    return finding(
        "per-replica-norm",
        f"batch norm takes its statistics from chunks of {wording.count(cause.samples, 'sample')}, not from the batch",
        severity="info" if is_enough else None,
        notes=[
            f"{layer} averages {wording.count(cause.values, 'value')} per channel, "
            f"where one device has {cause.whole_values}",
            f"the outputs differ from one device's{_by_up_to(cause.gap)}" if cause.gap else "",
            "running statistics are kept from replica 0 alone",
        ],
        help=f"{'chunks this large seldom harm training' if is_enough else advice}; for inference call model.eval()",
        **spot_fields(cause.spot),
    )


_RETURN_IT = "return the value from forward instead"
# Rule, severity (None: the rule's own), message, note and help. The written name goes into the braces.
_EFFECTS: dict[str, tuple[str, Severity | None, str, str, str]] = {
    "carried": (
        "lost-state",
        None,
        "forward assigns {}, but on a replica, which is thrown away",
        "the next call depends on it, and will start from the old value every time",
        "keep it in a buffer and update that in place (copy_, add_), or update it outside forward",
    ),
    "stashed": (
        "lost-state",
        None,
        "forward assigns {}, but on a replica, which is thrown away",
        "code that reads it after the call finds the old value",
        _RETURN_IT,
    ),
    "kept": (
        "lost-state",
        "warning",
        "forward assigns {}, but on a replica, which is thrown away",
        "the function that assigns it can use it, but code that reads it after the call finds the old value",
        _RETURN_IT + "; if nothing else reads it, make it a local variable",
    ),
    "scratch": (
        "lost-state",
        "info",
        "forward assigns {} on a replica, so it cannot be read after the call",
        "it works as a temporary value within one forward",
        "if anything outside forward needs it, " + _RETURN_IT,
    ),
    "first-only": (
        "lost-state",
        None,
        "forward updates {} in place, and only replica 0's update is kept",
        "it then reflects only the first chunk, and differs from its value on one device",
        "return what the update needs, and apply it outside forward",
    ),
    "in-input": (
        "lost-state",
        None,
        "forward leaves a result in its argument {}, but replicas work on copies",
        "after the call, the caller's argument lacks the result, or has only replica 0's rows of it",
        _RETURN_IT,
    ),
    "input-cache": (
        "lost-state",
        "warning",
        "forward updates its argument {} in place, but replicas work on copies",
        "the caller's tensor gets replica 0's rows at most, so a later call reads old values",
        "return the updated tensor from forward, and pass that to the next call",
    ),
    "input-scratch": (
        "lost-state",
        "info",
        "forward changes its argument {}, which the caller will not see in full",
        "it works as a temporary value within one forward",
        "if anything outside forward needs it, " + _RETURN_IT,
    ),
    "clobbered": (
        "shared-state",
        None,
        "all replicas share {}, and each writes to it",
        "its final value differs from one device's, and depends on the order of the replicas' threads",
        _RETURN_IT + ", or keep one entry per device, keyed by x.device",
    ),
    "read-back": (
        "shared-state",
        None,
        "all replicas share {}, and one reads what another wrote to it",
        "replicas are shallow copies, so lists, dicts and plain objects are shared among them",
        "use a local variable, or keep one entry per device, keyed by x.device",
    ),
    "raced": (
        "shared-state",
        "info",
        "all replicas share {}, and each stores a tensor in it",
        "the values are equal, but a replica may read the tensor that another has just stored, on that one's GPU",
        "keep one entry per device, keyed by x.device",
    ),
}


@finding_for.register
def _state(cause: StateWrite, evidence: Evidence) -> Finding:
    rule, severity, message, note, advice = _EFFECTS[cause.effect]
    return finding(
        rule,
        message.format(f"`{cause.name}`"),
        severity=severity,
        path=cause.name,
        notes=[note],
        help=advice,
        **spot_fields(cause.spot),
    )


@finding_for.register
def _misplaced(cause: Misplaced, evidence: Evidence) -> Finding:
    device, origin = cause.stray, cause.origin
    if device is None:
        message, advice = (
            f"{operation(cause.spot)} gets a tensor on the replica's GPU, but needs it on the CPU",
            "call .cpu() on it first",
        )
    else:
        message = f"in the replica on cuda:{cause.replica}, {operation(cause.spot)} gets a tensor on {device}"
        advice = "create it with device=x.device, or move it with .to(x.device), where x is an input"
    source = ""
    if isinstance(origin, Location):
        source = f"that tensor got its device at line {origin.line} of {origin.function}: {origin.source}"
    elif origin and cause.is_original:
        source = f"that tensor is the original model's `{origin}`, reached through a closure or a stored reference"
        advice = "reach it through self, so that each replica uses its own copy"
    elif origin:
        source = f"that tensor is `{origin}`, which is not a parameter or buffer, so the replicas get no copy of it"
        advice = "register it with register_buffer, or move it with .to(x.device) in forward"
    path = origin if isinstance(origin, str) else None
    return finding(
        "foreign-tensor",
        message,
        path=path,
        notes=[source, f"on GPUs this raises: {cause.problem}"],
        help=advice,
        **spot_fields(cause.spot),
    )


@finding_for.register
def _parameters(cause: ParametersRead, evidence: Evidence) -> Finding:
    return finding(
        "replica-parameters",
        "forward reads parameters() or named_parameters(), which are empty in a replica",
        notes=[
            "a replica holds its weights as plain tensor attributes",
            raised(cause.failure)
            or (f"the gradients of {wording.listing(cause.gradients, 4)} change" if cause.gradients else "")
            or "the result, or the device that it is computed on, changes",
        ],
        help="name the weight, as in self.layer.weight, or take device and dtype from an input",
        **spot_fields(cause.spot),
    )


@finding_for.register
def _autocast(cause: AutocastChange, evidence: Evidence) -> Finding:
    return finding(
        "autocast-changed",
        f"the caller's autocast is {cause.caller}, but the replicas compute in {cause.replicas}",
        notes=["a replica's thread is told that autocast is on, but not its dtype; float16 overflows past 65504"],
        help=with_fix(f'enter torch.autocast("cuda", dtype={cause.caller}) inside forward', evidence),
    )


@finding_for.register
def _dropped_output(cause: DroppedOutput, evidence: Evidence) -> Finding:
    output = cause.output
    axis = '"items"' if output.relation == "items" else output.axis or 0
    is_per_sample = output.axis is not None or output.relation == "items"
    return finding(
        "dropped-samples",
        f"{output.path} differs between the replicas, but out_dims=None keeps only replica 0's",
        path=str(output.path),
        notes=["the other replicas' samples do not count in it, and get no gradient through it"],
        help=f"give it {axis} in out_dims" + ("" if is_per_sample else ", and reduce the replicas' values yourself"),
        **spot_fields(output.spot),
    )


@finding_for.register
def _gradients(cause: GradientGap, evidence: Evidence) -> Finding:
    names, path = wording.listing(cause.names, 4), next(iter(cause.names), None)
    if cause.gap is None:
        return finding(
            "gradient-mismatch",
            f"unused parameters get a zero gradient, where on one device .grad stays None: {names}",
            severity="info",
            path=path,
            notes=["weight decay and momentum then move them, which they do not on one device"],
            help="freeze them with requires_grad_(False) while they are not used",
        )
    return finding(
        "gradient-mismatch",
        "the outputs agree, but backward fails in the replicas"
        if cause.error
        else f"the outputs agree, but the gradients of {names} do not",
        path=path,
        notes=[cause.error or f"they differ from one device's{_by_up_to(cause.gap)}"],
        help="a hook or custom backward sees one chunk's gradient, and a replica's weights have no .grad: "
        "edit gradients after backward(), outside the model",
        **spot_fields(cause.spot),
    )
