"""Phrases that rules and renderers share."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from dpaudit.report.records import Finding, Shape
from dpaudit.report.redaction import redact


def count(number: int, noun: str) -> str:
    """Return ``1 rank`` or ``2 ranks``."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listing(items: Iterable[object], most: int = 6) -> str:
    """Return ``a, b and c``, cut short after ``most`` items."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def shape(sizes: Shape | None) -> str:
    """Return ``(3, 5)``, or a dash for None."""
    return "-" if sizes is None else str(tuple(sizes))


def chunks(shapes: Sequence[Shape | None]) -> str:
    """Return the replicas' shapes with repeats folded: ``2 x (3, 5), (1, 5)``."""
    runs = [(len(list(run)), "nothing" if sizes is None else shape(sizes)) for sizes, run in groupby(shapes)]
    return ", ".join(f"{times} x {text}" if times > 1 else text for times, text in runs) or "-"


def error(exception: BaseException) -> str:
    """Return an exception's type and first line."""
    first = redact(str(exception).strip().split("\n")[0])
    return f"{type(exception).__name__}: {first:.200}" if first else type(exception).__name__


def context(finding: Finding) -> str:
    """Return the module and the ranks that a finding concerns, or an empty string."""
    parts = [f"module {finding.module}"] if finding.module else []
    if finding.ranks:
        parts.append(f"{'rank' if len(finding.ranks) == 1 else 'ranks'} {listing(finding.ranks, 9)}")
    return ", ".join(parts)
