"""Rules on how the replicas' outputs are joined."""

from collections.abc import Iterator
from math import isnan

from dpaudit.core.paths import KeyPath
from dpaudit.dp.evidence import Evidence, Output, Part
from dpaudit.dp.rules.phrases import raised, spot_fields, with_fix
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Severity

_RECOVERED_BY = {
    "same": "every replica returns the same value, which is the one-device value",
    "mean": "the mean of the replicas' values is the one-device value",
    "sum": "the sum of the replicas' values is the one-device value; their mean is not",
    "weighted": "the mean of the replicas' values, weighted by chunk size, is the one-device value",
    "max": "the maximum of the replicas' values is the one-device value; their mean and their sum are not",
    "min": "the minimum of the replicas' values is the one-device value; their mean and their sum are not",
    "reduced": "neither the mean nor the sum of the replicas' values is the one-device value",
    "unknown": "it was not measured whether the mean or the sum of the replicas' values is the one-device value",
}


def findings(evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding for each output that gather gets wrong. One for a container covers all that is in it."""
    covered: list[KeyPath] = []
    for output in evidence.outputs:
        if any(output.path.is_within(parent) for parent in covered):
            continue
        if output.is_right and not (evidence.failure and any(part and part.on_host for part in output.parts)):
            continue
        # Where only one device ran, its output stands for the replicas'.
        parts = output.parts or (output.whole,)
        if result := _structure(output, parts, evidence) or _values(output, parts, evidence):
            covered.append(output.path)
            yield result


def _finding(
    rule: str,
    message: str,
    output: Output,
    evidence: Evidence,
    notes: list[str],
    advice: str,
    severity: Severity | None = None,
) -> Finding:
    """Return a finding about an output, noting gather's exception if this output can be its cause."""
    failure = (
        evidence.failure if evidence.failure and evidence.failure.stage == "gather" and not evidence.cuts else None
    )
    is_cause = rule in ("ragged-gather", "ungatherable-output") or output.whole in (None, *output.parts[:1])
    notes = [*notes, raised(failure) if is_cause else ""]
    return finding(
        rule, message, path=str(output.path), notes=notes, help=advice, severity=severity, **spot_fields(output.spot)
    )


def _described(part: Part | None) -> str:
    if part is None:
        return "nothing"
    if part.kind == "tensor":
        return f"a tensor of shape {wording.shape(part.shape)}"
    if part.kind == "none":
        return "None"
    return wording.with_article(part.type_name) + ("" if part.length is None else f" of length {part.length}")


def _returned(parts: tuple[Part | None, ...]) -> str:
    if all(part and part.kind == "tensor" for part in parts):
        return "the replicas return the shapes " + wording.chunks([part.shape for part in parts if part])
    if len(descriptions := set(map(_described, parts))) == 1:
        return f"every replica returns {descriptions.pop()}"
    return "the replicas return, in order, " + wording.listing(map(_described, parts), 9)


def _structure(output: Output, parts: tuple[Part | None, ...], evidence: Evidence) -> Finding | None:
    """Return the finding for a fault that shows in types and lengths, or None."""
    path, first = output.path, parts[0]
    lengths = tuple(part and part.length for part in parts)
    if len({part and part.kind for part in parts}) > 1 or first is None:
        if not any(parts):
            return None
        dropped = "gather returns None if replica 0 does, and silently drops the other replicas' values"
        notes = [_returned(parts), dropped if first and first.kind == "none" else ""]
        advice = "return the same structure from every chunk, with zeros or an empty tensor where there is nothing"
        return _finding(
            "ragged-gather", f"the type of {path} differs between replicas", output, evidence, notes, advice
        )
    if first.kind == "sequence":
        whole = output.whole.length if output.whole else None
        per_sample = lengths == evidence.rows and (whole != first.length if whole else len(set(lengths)) > 1)
        if output.relation == "items" or per_sample:
            message = f"{path} is a {first.type_name} with one entry per sample, which gather zips instead of joining"
            notes = [_returned(parts), "gather merges all the first entries, then all the second ones, and so on"]
            advice = with_fix("return one padded tensor with the batch on the joined axis", evidence)
            return _finding("ungatherable-output", message, output, evidence, notes, advice)
        if len(set(lengths)) > 1:
            advice = "make its length independent of the data, by padding or by a length passed in as a Python int"
            return _finding(
                "ragged-gather",
                f"the length of {path} differs between replicas",
                output,
                evidence,
                [_returned(parts)],
                advice,
            )
    if evidence.custom_gather:
        return None
    if output.is_garbled:
        message = f"{path} is a {first.type_name}, which comes back from gather without its tensors"
        notes = [f"gather calls {first.type_name} with a generator of keys and values, which is stored as it is"]
        advice = with_fix("return a tuple or a plain dict (in diffusers, pass return_dict=False)", evidence)
        return _finding("ungatherable-output", message, output, evidence, notes, advice)
    gather_failed = evidence.failure is not None and evidence.failure.stage == "gather"
    is_garbled = (
        first.kind == "iterable"
        and output.relation != "equal"
        and ((evidence.compared and not evidence.cuts) or gather_failed)
    )
    if first.kind in ("text", "object") or (is_garbled and not _fails_elsewhere(output, evidence)):
        effect = "turns into the text '<map object at 0x...>'" if first.kind == "text" else "cannot join"
        advice = f"return only tensors, in tuples or dicts, and build the {first.type_name} from them outside forward"
        return _finding(
            "ungatherable-output", f"{path} is {_described(first)}, which gather {effect}", output, evidence, [], advice
        )
    if output.parts and any(part and part.on_host for part in parts):
        advice = "move it to the replica's device before returning it: .to(x.device)"
        return _finding(
            "ungatherable-output",
            f"{path} is on the CPU, and gather takes only GPU tensors",
            output,
            evidence,
            [],
            advice,
        )
    return None


def _fails_elsewhere(output: Output, evidence: Evidence) -> bool:
    """Return whether gather stopped at another output, so that this iterable object may be fine."""
    has_tensors = any(other is not output and other.path.is_within(output.path) for other in evidence.outputs)
    return has_tensors and any(
        part and (part.kind in ("text", "object") or part.on_host) for other in evidence.outputs for part in other.parts
    )


def _values(output: Output, parts: tuple[Part | None, ...], evidence: Evidence) -> Finding | None:
    """Return the finding for tensors that are joined wrongly, or None."""
    path, relation = output.path, output.relation
    dim = evidence.call.dim if output.joined_on is None else output.joined_on
    shapes = [part.shape for part in parts if part and part.shape is not None]
    if not shapes or relation in ("equal", "different") or (evidence.custom_gather and not is_biased(output)):
        return None
    if all(shape == () for shape in shapes) and (output.whole is None or output.whole.shape == ()):
        return _scalar(output, evidence)
    off_axis = {tuple(size for axis, size in enumerate(shape) if axis != dim % max(len(shape), 1)) for shape in shapes}
    if relation == "padded" or (relation == "unknown" and len(off_axis) > 1):
        advice = "pad to a length that all replicas share, such as the input's; pad_packed_sequence takes total_length"
        return _finding(
            "ragged-gather",
            f"the replicas' shapes for {path} differ on an axis that is not joined",
            output,
            evidence,
            [_returned(parts)],
            advice,
        )
    if relation == "unknown":
        return None
    if relation == "reordered":
        message = f"the rows of {path} come back in another order than on one device"
        notes = ["they are grouped by replica, so they no longer line up with labels that were flattened as a whole"]
        return _finding(
            "unexpected-concat",
            message,
            output,
            evidence,
            notes,
            "put the batch first before flattening or sorting, or do that outside forward",
        )
    if evidence.cuts and relation in ("joined", "same"):
        return None  # part of the same fix
    record = next((record for record in evidence.call.outputs if record.path == str(path)), None)
    shown = (
        f"its gathered shape is {record.shape}; on one device it is {record.one_device_shape}"
        if record and record.shape and record.one_device_shape is not None
        else _returned(parts)
    )
    if relation == "joined":
        if output.joins_along(dim):
            return None
        advice = with_fix(f"return it with the batch on axis {dim}: .movedim({output.axis}, {dim})", evidence)
        return _finding(
            "unexpected-concat",
            f"{path} is joined along axis {dim}, but its batch axis is {output.axis}",
            output,
            evidence,
            [shown],
            advice,
        )
    is_one_number = all(size == 1 for size in shapes[0])
    if is_one_number and (is_biased(output) or evidence.per_replica_inputs):
        return _scalar(output, evidence)
    advice = (
        with_fix("leave it out of the output and read it from the module", evidence)
        if relation == "same"
        else "return per-sample values and reduce them outside forward"
    )
    message = f"{path} has no batch axis, but is joined along axis {dim}"
    notes = [shown, _RECOVERED_BY.get(relation, "")]
    return _finding(
        "unexpected-concat", message, output, evidence, notes, advice, severity="warning" if is_one_number else None
    )


def is_biased(output: Output) -> bool:
    """Return whether an output looks like a mean that the plain mean over the replicas gets wrong."""
    return output.relation == "weighted" or (output.relation == "reduced" and output.bracketed)


def _scalar(output: Output, evidence: Evidence) -> Finding:
    """Return the finding for a number, such as a loss, that comes back once per replica."""
    path, count = output.path, len(output.parts) or evidence.call.replicas
    per_sample = 'return per-sample values (reduction="none") and reduce them outside forward'
    if is_biased(output):
        if output.relation == "weighted":
            why = f"the chunks have {wording.listing(evidence.rows, 9)} samples, but each gets the same weight"
        else:
            why = "the chunks should count unequally, as when they have different numbers of ignored labels or padding"
        if output.gap is None:
            size = ""
        elif isnan(output.gap):
            size = "the mean of the replicas' values is NaN"
        else:
            size = f"the mean of the replicas' values is off by {wording.percent(output.gap)}"
        message = f"{path} has one value per replica, and their mean is not the one-device value"
        return _finding(
            "biased-mean", message, output, evidence, [why, size], f"{per_sample}, or return a sum and a count"
        )
    notes = [_RECOVERED_BY[output.relation]]
    reduce = {"mean": "mean", "sum": "sum", "max": "max", "min": "min"}.get(output.relation)
    advice = per_sample
    if output.relation == "same":
        advice = with_fix(
            f'call .mean() on it in the script, and give the audit ignore="scalar-gather:{path}"', evidence
        )
    elif reduce:
        advice = f"call .{reduce}() on it in the script, and give the audit loss_fn=lambda output: {path}.{reduce}()"
        if reduce in ("mean", "sum"):
            advice += f" (to dpaudit check: --reduce {reduce})"
        advice += f",\nor {per_sample}"
    if evidence.failure and evidence.call.dim != 0 and not evidence.cuts and not evidence.per_replica_inputs:
        message = f"{path} is a 0-d tensor, which gather cannot join along axis {evidence.call.dim}"
        return _finding("scalar-gather", message, output, evidence, notes, per_sample, severity="error")
    return _finding(
        "scalar-gather",
        f"{path} is a scalar on one device, but is gathered into a vector of {count}, with one value per replica",
        output,
        evidence,
        notes,
        advice,
    )
