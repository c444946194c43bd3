"""Words for ranks and source lines in the messages about a job. Does not import torch."""

import os
from collections.abc import Iterable, Mapping

from dpaudit.distributed.alignment import grouped
from dpaudit.report import wording
from dpaudit.report.records import Location


def line(location: Location | None) -> str:
    """Return ``train.py:12``. The folder is left out, since it may differ between nodes."""
    return f"{os.path.basename(location.file)}:{location.line}" if location else "an unknown line"


def who(ranks: Iterable[int]) -> str:
    """Return ``rank 0`` or ``ranks 0 and 1``."""
    numbers = sorted(ranks)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {wording.listing(numbers)}"


def per_rank(values: Mapping[int, object]) -> str:
    """Return a phrase such as ``5 on rank 0 and 3 on ranks 1 and 2``."""
    return wording.listing(f"{value} on {who(ranks)}" for value, ranks in grouped(values).items())
