"""Merges the findings of a sweep, and says for each which settings show it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from dpaudit import wording
from dpaudit.records import Finding

Setting = tuple[int, int]  # replicas, samples


def _cause(finding: Finding) -> tuple[object, ...]:
    return finding.rule, finding.severity, finding.location or finding.path


def _where_seen(by_setting: Mapping[Setting, Sequence[Finding]]) -> dict[object, dict[Setting, Finding]]:
    seen: dict[object, dict[Setting, Finding]] = {}
    for setting, findings in by_setting.items():
        for finding in findings:
            seen.setdefault(_cause(finding), {})[setting] = finding
    return seen


def merged(by_setting: Mapping[Setting, Sequence[Finding]], example: Setting) -> list[Finding]:
    """Remarks are kept for the user's own example only: a sweep makes idle replicas on purpose."""
    results = []
    for seen in _where_seen(by_setting).values():
        first = next(iter(seen.values()))
        if first.severity != "info":
            tried = f"{len(seen)} of the {wording.count(len(by_setting), 'setting')} tried"
            results.append(replace(first, notes=(*first.notes, f"fails in {tried}: {_described(seen)}")))
        elif example in seen:
            results.append(seen[example])
    return results


def first_failures(by_setting: Mapping[Setting, Sequence[Finding]]) -> set[Setting]:
    """The settings whose shapes the merged findings speak of."""
    firsts = (next(iter(seen.items())) for seen in _where_seen(by_setting).values())
    return {setting for setting, finding in firsts if finding.severity != "info"}


def _described(settings: Iterable[Setting]) -> str:
    sizes: dict[int, list[int]] = {}
    for replicas, size in sorted(settings):
        sizes.setdefault(replicas, []).append(size)
    return "; ".join(
        f"{replicas} replicas with batches of {wording.listing(found, 9)}" for replicas, found in sizes.items()
    )
