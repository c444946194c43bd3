"""Merges the findings of a sweep, and says for each which settings show it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from dpaudit.report import wording
from dpaudit.report.records import Finding

Setting = tuple[int, int]  # replicas, samples


def merged(by_setting: Mapping[Setting, Sequence[Finding]], example: Setting) -> Iterator[tuple[Setting, Finding]]:
    """Yield each finding once, with the setting whose shapes it speaks of."""
    causes: dict[object, dict[Setting, Finding]] = {}
    for setting, findings in by_setting.items():
        for finding in findings:
            if finding.rule == "per-replica-norm" and setting[1] < example[1] and example in by_setting:
                continue  # an epoch's one short batch does not decide how well batch norm trains
            causes.setdefault((finding.rule, finding.severity, finding.location or finding.path), {})[setting] = finding
    errors = {
        result.location
        for findings in by_setting.values()
        for result in findings
        if result.severity == "error" and result.location
    }
    for seen in causes.values():
        setting, first = next(iter(seen.items()))
        if first.severity == "info":
            if example in seen:  # a sweep makes idle replicas on purpose
                yield example, seen[example]
        elif first.severity == "error" or first.location not in errors:  # else a milder effect of the same line
            tried = f"{len(seen)} of the {len(by_setting)} settings" if len(by_setting) > 1 else "the one setting"
            yield setting, replace(first, notes=(*first.notes, f"fails in {tried} tried: {_described(seen)}"))


def _described(settings: Iterable[Setting]) -> str:
    sizes: dict[int, list[int]] = {}
    for replicas, size in sorted(settings):
        sizes.setdefault(replicas, []).append(size)
    return "; ".join(
        f"{count} replicas with batches of {wording.listing(batch_sizes, 9)}" for count, batch_sizes in sizes.items()
    )
