"""Rules on what a script does with a value that comes back once per replica, such as a loss.

A constant factor may be a loss weight, a GradScaler or gradient accumulation, which one device has too. So the step
that reduces the replicas' values decides, and a factor counts only if it equals a number that changes with the devices.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import isclose
from typing import Literal

from dpaudit.dp.evidence import Evidence, Output
from dpaudit.dp.rules import gather
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location, NotChecked, Severity

Reduction = Literal["mean", "sum", "other"]

_PER_REPLICA = ("same", "mean", "weighted", "sum", "max", "min", "reduced")
# These only choose the line to show.
_SOURCE_PATTERNS = {
    "mean": r"\bmean\(",
    "sum": r"\bsum\(|ones_like",
    "other": r"\[-?\d+\]|\b(mean|sum|max|min)\(",
    "devices": r"(?i)[*/].*(gpu|device|replica|world)",
}


@dataclass(frozen=True)
class LossUse:
    """The measurements of how one backward pass reached a gathered value."""

    rows: tuple[int, ...]  # of each replica that ran
    weights: tuple[float, ...]  # the gradient of each replica's value; empty if the call ran on one device
    reduction: Reduction
    factors: tuple[float, ...]  # by which the other steps from the root scale the gradient
    counts: tuple[float, ...]  # the call's other summed outputs, as one replica has them on average
    is_whole_loss: bool
    tolerance: float
    lines: tuple[Location, ...]  # the call's line and those that follow it

    def equals(self, value: float, expected: float) -> bool:
        return isclose(value, expected, rel_tol=self.tolerance)

    def is_weighted_as(self, shares: Sequence[float]) -> bool:
        """Return whether the replicas' weights are proportional to these shares."""
        scale = sum(self.weights) / sum(shares)
        return all(self.equals(weight, share * scale) for weight, share in zip(self.weights, shares, strict=True))

    def line(self, pattern: str) -> Location | None:
        """Return the line that most likely holds this sort of reduction, or else the call's line."""
        likely = [line for line in self.lines if re.search(_SOURCE_PATTERNS[pattern], line.source.partition("#")[0])]
        return min(likely, key=lambda line: "loss" not in line.source.lower(), default=next(iter(self.lines), None))


def judged_by_use(evidence: Evidence) -> list[Output]:
    """Return the outputs that gather stacks, one per replica, so that it is up to the script to reduce them."""

    def is_stacked(output: Output) -> bool:
        shapes = {part and part.shape for part in (*output.parts, *filter(None, [output.whole]))}
        if len(shapes) != 1 or (shape := shapes.pop()) is None:
            return False
        if output.relation in _PER_REPLICA:
            return not shape or (-len(shape) <= evidence.call.dim < len(shape) and shape[evidence.call.dim] == 1)
        # A lone replica's loss equals one device's, but the script may still scale it by the number of devices.
        is_alone = output.relation == "equal" and len(output.parts) == 1 and output.is_scalar
        return is_alone or (output.relation == "unknown" and not shape)

    return (
        []
        if evidence.failure or evidence.cuts or evidence.custom_gather
        else list(filter(is_stacked, evidence.outputs))
    )


def without_stacked(evidence: Evidence) -> Evidence:
    """Return the evidence without those outputs, for the other rules to judge."""
    stacked = judged_by_use(evidence)
    return replace(
        evidence,
        outputs=tuple(output for output in evidence.outputs if output not in stacked),
        alternatives=tuple((condition, without_stacked(other)) for condition, other in evidence.alternatives),
    )


def unjudged(output: Output, evidence: Evidence) -> Finding | None:
    """Return an info finding for an output whose use no gradient has shown, as in evaluation or in logging."""
    if (base := _by_values(output, evidence)) is None:
        return None
    if evidence.call.runner == "emulated":
        why = "the call ran on one device, where it is a single value"
    elif _is_integer(output):
        why = "an integer has no gradient that would show how the script reduces it"
    elif output.is_zero:
        why = "it was zero, which every reduction gets right, so the script's was not judged"
    else:
        why = "backward has not reached it, so it is not known how the script reduces it"
    advice = base.help
    if output.relation in ("same", "mean", "sum", "max", "min"):
        method = "mean" if output.relation == "same" else output.relation
        advice = f"check that the script calls .{method}() on it before backward() or item()"
    elif not gather.is_biased(output):
        advice = "check how the script reduces it, or return per-sample values and reduce them outside forward"
    notes = base.notes if base.rule != "unexpected-concat" else base.notes[::-1]
    return replace(base, severity="info", notes=(*notes, why), help=advice)


def _is_integer(output: Output) -> bool:
    return output.whole is not None and output.whole.dtype.startswith(("int", "uint", "bool"))


def reduction_unseen(output: Output, evidence: Evidence, has_gradient: bool) -> NotChecked:
    """Return the entry for an output whose reduction a call on one device does not show."""
    count = evidence.call.replicas
    seen = "backward did not show how the script reduces them" if has_gradient else "no backward has reached it yet"
    if _is_integer(output):
        seen = "nothing shows how the script reduces them, as an integer has no gradient"
    reason = (
        f"on {count} GPUs it has one value per replica, and on one device {seen}; "
        f"run the script with `dpaudit run --gpus {count}`"
    )
    if has_gradient and not gather.is_biased(output) and output.relation in ("same", "mean", "sum"):
        reason += f", or call .{_right_reduction(output)}() on it on one device too"
    return NotChecked(f"the reduction of {evidence.call.model}'s {output.path}", reason, "inconclusive")


def loss_fn_raised(output: Output, evidence: Evidence, error: str, location: Location | None) -> Finding:
    """Return the error for a ``loss_fn`` that takes the one-device output, but not the gathered one."""
    return finding(
        "scalar-gather",
        f"loss_fn fails on the gathered output, in which {output.path} has one value per replica",
        severity="error",
        path=str(output.path),
        location=location,
        notes=[f"it works on one device, and here raises {error}"],
        help=f"call .{_right_reduction(output)}() on {output.path} first",
        model=evidence.call.model,
    )


def refused(output: Output, evidence: Evidence, method: str, location: Location | None) -> Finding:
    """Return the error for calling ``backward`` or ``item`` on a value that comes back once per replica."""
    base = _by_values(output, evidence)
    return finding(
        "scalar-gather",
        f"{method} is called on {output.path}, which is not a scalar: it has one value per replica",
        severity="error",
        path=str(output.path),
        location=location,
        notes=base.notes if base else (),
        help=f"call .{_right_reduction(output)}() on it first",
        model=evidence.call.model,
    )


def judged(output: Output, evidence: Evidence, use: LossUse) -> Finding | None:
    """Return the finding for the script's reduction, or None if that gives the one-device gradient."""
    if output.relation == "unknown":
        return unjudged(output, evidence)
    if not use.weights:
        if not shows_reduction(output, use):
            return _by_values(output, evidence) if gather.is_biased(output) else unjudged(output, evidence)
        use = replace(use, weights=(1.0,) * len(use.rows), is_whole_loss=False)
    scaled = _wrong_scale(output, evidence, use) if output.relation not in ("max", "min", "reduced") else None
    return scaled if scaled and scaled.severity != "info" else _wrong_weights(output, evidence, use) or scaled


def shows_reduction(output: Output, use: LossUse) -> bool:
    """Return whether a backward pass shows how the replicas' values would be reduced.

    On one device the reduction may be behind ``if n_gpu > 1``, and a factor of 1 may be the number of devices that
    makes up for a wrong one.
    """
    if use.weights or use.reduction == _right_reduction(output):
        return True
    return use.reduction != "other" and not any(use.equals(factor, 1) for factor in use.factors)


def _by_values(output: Output, evidence: Evidence) -> Finding | None:
    """Return the finding that the gather rules give an output, whatever its use."""
    base = next(gather.findings(replace(evidence, outputs=(output,))), None)
    return base and replace(base, model=evidence.call.model)


def _right_reduction(output: Output) -> Reduction:
    return "sum" if output.relation == "sum" else "mean"


def _wrong_weights(output: Output, evidence: Evidence, use: LossUse) -> Finding | None:
    """Return a finding if the replicas do not count as much as they should, relative to each other."""
    relation, counted = output.relation, sum(weight != 0 for weight in use.weights)
    is_even, is_by_rows = use.is_weighted_as([1] * len(use.rows)), use.is_weighted_as(use.rows)
    fits = {
        "sum": is_even,
        "mean": is_even or is_by_rows,
        "weighted": is_by_rows,
        "max": counted == 1,
        "min": counted == 1,
        # No weights that we know of recover it, so weights of the script's own get the benefit of the doubt.
        "reduced": not (is_even or is_by_rows) and counted > 1,
    }
    if fits.get(relation, True) or (base := _by_values(output, evidence)) is None:
        return None
    shares = wording.listing((f"{weight / sum(use.weights):.3g}" for weight in use.weights), 9)
    weighted = f"in backward, the replicas' values have the weights {shares}"
    if relation == "weighted":
        worst = max(weight / sum(use.weights) * sum(use.rows) / rows for weight, rows in _pairs(use))
        weighted += f", which gives some samples {_times(worst)} times their one-device weight"
    if is_even or is_by_rows:
        line = use.line(use.reduction)
        notes = (*base.notes, weighted, f"it is reduced at {line}" if line and base.location else "")
        advice = base.help if gather.is_biased(output) else "return per-sample values and reduce them outside forward"
        return replace(base, notes=tuple(filter(None, notes)), location=base.location or line, help=advice)
    message = f"the replicas' values of {output.path} are not weighted as on one device"
    advice = f"reduce it with .{_right_reduction(output)}() before anything else is done to it"
    return _mismatch(message, output, evidence, use.line("other"), [weighted, *base.notes], advice)


def _pairs(use: LossUse) -> Iterable[tuple[float, int]]:
    return ((weight, rows) for weight, rows in zip(use.weights, use.rows, strict=True) if rows)


def _wrong_scale(output: Output, evidence: Evidence, use: LossUse) -> Finding | None:
    """Return a finding if the gradient is too large or too small by a factor that depends on the replica count."""
    ran, devices, right = len(use.rows), evidence.call.replicas, _right_reduction(output)
    factors = [factor for factor in use.factors if not use.equals(factor, 1)]
    # Multiplying by counts and dividing by their total is one factor.
    factors += [large * small for large in factors if large > 1 for small in factors if small < 1]

    def scales_by(number: float) -> bool:
        return any(use.equals(factor, number) for factor in factors)

    def off_by(factor: float, pattern: str, *notes: str, severity: Severity | None = None) -> Finding:
        verb = "may be" if severity else "is"
        message = f"the gradient through {output.path} {verb} {_times(factor)} times the one-device gradient"
        advice = f"reduce it with .{right}(), and do not scale it by the number of GPUs"
        returned = f"each replica returns {'its part of a sum' if right == 'sum' else 'the mean of its chunk'}"
        notes = (f"{returned}, so their {right} gives the one-device value", *notes)
        return _mismatch(message, output, evidence, use.line(pattern), notes, advice, severity)

    if use.reduction in (right, "other"):
        if use.is_whole_loss and scales_by(devices) and devices != sum(use.rows):
            why = (
                f"the whole loss is then multiplied by {devices}: right if that is a constant, wrong if it counts GPUs"
            )
            return off_by(devices, "devices", why, severity="info")
        return None
    # The sum in place of the mean is `ran` times too large, and the mean in place of the sum as much too small.
    power = 1 if use.reduction == "sum" else -1
    excess, taken = ran**power, f"the script takes their {use.reduction}"
    if scales_by(1 / excess) or any(scales_by(count**power) for count in use.counts if count):
        return None
    is_prescaled = bool(evidence.per_replica_inputs) and power < 0
    if ran < devices and (scales_by(devices**-power) or is_prescaled):
        why = f"{taken} and scales for {devices} GPUs, but a batch of {sum(use.rows)} uses only {ran}"
        return off_by(excess * devices**-power, "devices", why)
    if ran == 1:
        return None
    if is_prescaled:
        why = f"{taken}: right if {evidence.per_replica_inputs[0]} was divided by the number of GPUs, and else wrong"
        return off_by(excess, use.reduction, why, severity="info")
    if scales_by((chunk := sum(use.rows) / ran) ** power):
        why = f"{taken} and scales by {chunk:g}: right if that is the batch size of one GPU, wrong if it is a constant"
        return off_by(excess, use.reduction, why, severity="info")
    if power > 0 and any(factor < 1 and use.equals(round(1 / factor / ran) * ran * factor, 1) for factor in factors):
        why = f"{taken} and divides by a multiple of {ran}: right only if the number of GPUs is part of that divisor"
        return off_by(excess, use.reduction, why, severity="warning")
    return off_by(excess, use.reduction, f"{taken}, over {ran} replicas")


def _mismatch(
    message: str,
    output: Output,
    evidence: Evidence,
    line: Location | None,
    notes: Sequence[str],
    advice: str,
    severity: Severity | None = None,
) -> Finding:
    where = {"path": str(output.path), "location": line, "model": evidence.call.model}
    return finding("gradient-mismatch", message, severity=severity, notes=notes, help=advice, **where)


def _times(factor: float) -> str:
    """Format a factor as ``4``, or as ``4/3 (1.33)``."""
    fraction = Fraction(factor).limit_denominator(256)
    return str(fraction) if fraction.denominator == 1 else f"{fraction} ({factor:.3g})"
