"""Phrases that rules and renderers share."""

import os
from collections.abc import Sequence
from itertools import groupby

from dpaudit.report.records import Location, Shape
from dpaudit.report.redaction import redact
from dpaudit.report.words import listing as listing


def count(number: int, noun: str) -> str:
    """Return ``1 rank`` or ``2 ranks``."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def with_article(noun: str) -> str:
    """Return ``a list`` or ``an int``."""
    return f"an {noun}" if noun.lower().startswith(("a", "e", "i", "o")) else f"a {noun}"


def percent(fraction: float) -> str:
    """Return a relative difference as ``0.012%``, ``17%`` or ``900%``."""
    if not fraction < 100:
        return "more than 10,000%"
    return f"{100 * fraction:.2g}%" if fraction < 0.1 else f"{fraction:,.0%}"


def size(number_of_bytes: int) -> str:
    """``1.25 GiB``, or ``770 MiB``."""
    if number_of_bytes >= 2**30:
        return f"{number_of_bytes / 2**30:,.2f} GiB"
    return f"{number_of_bytes / 2**20:.0f} MiB" if number_of_bytes >= 2**20 else f"{number_of_bytes / 2**10:.0f} KiB"


def short_place(location: Location | None) -> str:
    """Return ``train.py:12``, or only the file's name if the line is 0."""
    if location is None:
        return "an unknown line"
    return os.path.basename(location.file) + (f":{location.line}" if location.line else "")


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
