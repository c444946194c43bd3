"""The sentences that open and close a report: its verdict, what was compared, and dpaudit's version."""

from collections.abc import Iterator, Sequence

from dpaudit.report import skip_codes
from dpaudit.report.records import Call, Isolation, NotChecked, Results
from dpaudit.report.wording import count, listing

REPLICA_NOUNS = {"emulated": "emulated replica", "real": "GPU replica", "virtual": "virtual GPU"}
_VERDICTS = {
    "passed": "your code passed the audit",
    "failed": "your code failed the audit",
    "inconclusive": "the audit of your code is inconclusive",
}
_BARRIERS = {"namespaces": "Linux namespaces", "landlock": "Landlock"}
_MOST_MODELS = 3


def headline(results: Results) -> str:
    """Return the first line: the verdict, with counts of the findings and the skipped checks."""
    if results.ok and _is_empty(results):
        return "dpaudit: nothing was audited"
    severities = [finding.severity for finding in results.findings]
    parts = [count(severities.count(level), level) for level in ("error", "warning") if level in severities]
    if "info" in severities:
        parts.append(f"{severities.count('info')} info")
    if results.ignored:
        parts.append(f"{len(results.ignored)} ignored")
    if skips := skipped(results):
        parts.append(f"{count(len(skips), 'check')} not done")
    if kernels := stand_ins(results):
        parts.append(count(len(kernels), "stand-in"))
    return f"dpaudit: {_VERDICTS[results.verdict]}" + (f" ({', '.join(parts)})" if parts else "")


def mood(results: Results) -> str:
    """Return the headline's colour: "ok", "warning" or "error"."""
    if results.verdict == "failed":
        return "error"
    return "ok" if results.ok and not _is_empty(results) else "warning"


def compared(results: Results) -> str:
    """Return the line that says which models were compared, and on what."""
    if results.compared:
        return results.compared
    if not results.calls:
        return "nothing was audited" if _is_empty(results) and not results.ok else ""
    by_model: dict[tuple[str, str], list[Call]] = {}
    for call in results.calls:
        by_model.setdefault((call.model, call.runner), []).append(call)
    clauses = [_clause(calls) for calls in by_model.values()]
    if len(clauses) > _MOST_MODELS:
        clauses[_MOST_MODELS:] = [f"and {len(clauses) - _MOST_MODELS} more"]
    return "; ".join(clauses)


def coverage(results: Results) -> Iterator[str]:
    """Yield the lines that say what the comparison of a script has covered, and what it saw but did not compare."""
    if (covered := results.coverage) is None:
        return
    training = count(covered.steps, "step") if covered.steps else "no step"
    if covered.steps:
        training += f" of up to {count(covered.samples_per_step, 'sample')}" if covered.samples_per_step else ""
        training += f", {covered.nonzero_steps} with a gradient that is not zero"
    parts = [training, count(covered.evaluations, "evaluation") if covered.evaluations else "no evaluation"]
    if covered.metrics:
        labels = listing((f"`{label}`" for label in dict.fromkeys(covered.metrics) if label), 4)
        parts[-1] += f" with {count(len(covered.metrics), 'metric')}" + (f" ({labels})" if labels else "")
    if covered.checkpoints_saved or covered.checkpoints_loaded:
        parts.append(f"{count(covered.checkpoints_saved, 'checkpoint')} saved, {covered.checkpoints_loaded} loaded")
    yield f"covered: {'; '.join(parts)}"
    if covered.comparisons:
        yield f"comparisons: {listing(covered.comparisons)}; seed {covered.seed}"
    if covered.not_compared:
        yield f"seen, but not compared: {listing(covered.not_compared)}"


def made_by(results: Results) -> str:
    """Return the line that names the release which made the report, and how it isolated the script; or ""."""
    if not results.dpaudit_version:
        return ""
    isolation = f"; {_how_isolated(results.isolation)}" if results.isolation else ""
    return f"audited with dpaudit {results.dpaudit_version}{isolation}"


def _how_isolated(isolation: Isolation) -> str:
    if isolation.barrier == "none":
        return "not isolated, so the script changed files and connected for real"
    network = "network allowed" if isolation.network_allowed else "no network"
    kept = ", downloads kept" if isolation.downloads else ""
    return f"isolated by {_BARRIERS.get(isolation.barrier, isolation.barrier)}, {network}{kept}"


def file_changes(results: Results) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the lists of files that an isolated run touched, each under its heading."""
    if isolation := results.isolation:
        lists = {
            "a real run would have written": isolation.written,
            "a real run would have removed": isolation.removed,
            "downloads that were kept": isolation.downloads,
        }
        yield from ((heading, paths) for heading, paths in lists.items() if paths)


def not_checked(results: Results) -> Iterator[tuple[str, Sequence[NotChecked]]]:
    """Yield the skipped checks under their headings, those that decide the verdict first."""
    if results.undecided:
        yield "could not be decided", results.undecided
    if limits := [skip for skip in skipped(results) if skip.kind == "limit"]:
        yield "not checked", limits
    if kernels := stand_ins(results):
        yield "stand-ins for GPU kernels", kernels


def skipped(results: Results) -> list[NotChecked]:
    """Return the entries of ``not_checked`` other than the stand-ins."""
    return [skip for skip in results.not_checked if skip.code != skip_codes.STAND_IN]


def stand_ins(results: Results) -> list[NotChecked]:
    """Return the entries for the kernels in whose place other code ran."""
    return [skip for skip in results.not_checked if skip.code == skip_codes.STAND_IN]


def _is_empty(results: Results) -> bool:
    return not (results.calls or results.findings or results.ignored or results.compared)


def _clause(calls: list[Call]) -> str:
    """Return what was done with one model's calls."""
    first = calls[0]
    if first.runner == "devices":
        return f"checked {first.model} operation by operation"
    if first.runner == "ddp":
        ranks = len({call.rank for call in calls})
        return f"compared {first.model} between {ranks} ranks" if ranks > 1 else f"watched {first.model} on one rank"
    split = [call for call in calls if not call.is_unsplit]
    if not split:
        return f"ran {first.model} without a split"
    *fewer, most = sorted({call.replicas for call in split})
    devices = listing([*fewer, count(most, REPLICA_NOUNS[first.runner])])
    total = sum(call.count for call in calls)
    seen = f", over {total} calls" if total > 1 else ""
    if any(map(_ran_both_ways, split)):
        return f"compared {first.model} on {devices} with one device{seen}"
    return f"checked the shapes of {first.model} on {devices}{seen}"


def _ran_both_ways(call: Call) -> bool:
    """Return whether the call also ran on one device, as opposed to having only its shapes checked."""
    has_reference = any(record.one_device_shape is not None for record in call.outputs)
    has_measured_axis = any(record.batch_dim_source == "measured" for record in call.inputs)
    return not call.shapes_only and (has_reference or has_measured_axis)
