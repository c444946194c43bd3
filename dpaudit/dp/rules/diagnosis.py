"""All findings for one DataParallel call: one per cause, root causes first."""

from collections.abc import Container, Iterator
from dataclasses import replace

from dpaudit.core.frames import TORCH, code_owner
from dpaudit.dp.evidence import Evidence, Failure, Misplaced
from dpaudit.dp.rules import gather, replica, scatter
from dpaudit.dp.rules.phrases import at, raised
from dpaudit.ops.rules import operations
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, NotChecked


def findings(found: Evidence, ignore: Container[Finding] = ()) -> list[Finding]:
    results = _findings(found, ignore)
    for condition, other in found.alternatives:
        loud = [result for result in results if result.severity != "info"]
        known = {result.rule for result in loud} | {result.location for result in loud if result.location}
        results += [
            replace(result, notes=(*result.notes, f"this shows {condition}"))
            for result in findings(other, ignore)
            if result.severity != "info" and known.isdisjoint((result.rule, result.location))
        ]
    # Where only torch's own layers ran, the user's line is the call.
    in_torch = [result.location and code_owner(result.location.file) >= TORCH for result in results]
    return [replace(r, location=found.called_at) if hidden else r for r, hidden in zip(results, in_torch, strict=True)]


def _findings(found: Evidence, ignore: Container[Finding]) -> list[Finding]:
    everything = [
        *scatter.findings(found),
        *_in_replicas(found),
        *gather.findings(found),
        *operations.findings(found.faults),
    ]
    if found.failure and not any(result.severity == "error" for result in everything):
        everything.append(_unexplained(found.failure))
    groups: dict[object, list[Finding]] = {}
    for result in everything:
        if result not in ignore:
            key = (result.rule, result.severity, result.location or result.path)
            groups.setdefault(key, []).append(replace(result, model=found.call.model))
    return [_merged(group) for group in groups.values()]


def not_checked(found: Evidence) -> Iterator[NotChecked]:
    yield from found.not_checked
    unjoined = [o.path for o in found.outputs if o.whole and o.whole.kind == "tensor" and not o.is_right]
    if found.own_gather and found.compared and unjoined:
        yield NotChecked(
            f"the gather of {wording.listing(unjoined, 3)}", "this DataParallel joins outputs in its own way"
        )


def _unexplained(failure: Failure) -> Finding:
    if failure.stage == "gather":
        advice = "return tensors in plain tuples, lists and dicts; gather rebuilds each container by calling its type"
        return finding("ungatherable-output", raised(failure), path="output", help=advice)
    advice = "run the model on one chunk of the batch to see the whole traceback"
    return finding("output-mismatch", f"only the split call raises: {raised(failure)}", help=advice, **at(failure.spot))


def _in_replicas(found: Evidence) -> Iterator[Finding]:
    strays = set()
    for cause in found.causes:
        if isinstance(cause, Misplaced):
            # One stray tensor is one cause, however many lines use it.
            if (stray := cause.origin or cause.spot) in strays:
                continue
            strays.add(stray)
        yield replica.finding_for(cause, found)


def _merged(group: list[Finding]) -> Finding:
    """One line that affects many tensors, or many layers, is one cause."""
    first = group[0]
    others = dict.fromkeys(other.path for other in group if other.path and other.path != first.path)
    return replace(first, notes=(*first.notes, f"the same goes for {wording.listing(others)}")) if others else first
