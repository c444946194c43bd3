"""Reads the text files in a run's private view that were not heard as they were written.

NumPy's ``savetxt``, a compiled library or another program writes such files. They are read once, as the script ends.
"""

import os
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from dpaudit.compare.events.reported_numbers import ReportedNumber, TextReader
from dpaudit.isolation.changes import list_changes
from dpaudit.isolation.settings import enclosing_runs
from dpaudit.report.records import Location

_PIECE = 2**16  # bytes; a file is read in whole lines, about this much at a time
WHOLE_FILE = 0  # the line of a place that stands for a written file, and not for a line of the script


def is_written_file(place: Location | None) -> bool:
    """Return whether a place is one that ``unheard`` has given."""
    return place is not None and place.line == WHOLE_FILE


def unheard(heard: Container[str]) -> Iterator[tuple[Location, Iterator[ReportedNumber]]]:
    """Yield each text file's name with its numbers. The folder is left out, since it is often named by the time."""
    for settings in enclosing_runs()[-1:]:
        for path, copy in sorted(list_changes(settings).written.items()):
            if path not in heard and not copy.is_symlink() and _is_text(copy):
                yield Location(os.path.basename(path), WHOLE_FILE), _numbers_in(copy)


def _is_text(file: Path) -> bool:
    """Return whether the file starts as text does."""
    with suppress(OSError, UnicodeDecodeError), open(file, encoding="utf-8") as stream:
        return "\0" not in stream.read(_PIECE)
    return False


def _numbers_in(file: Path) -> Iterator[ReportedNumber]:
    """Yield the numbers in a text file, which is read only as far as they are asked for."""
    reader = TextReader()
    with suppress(OSError), open(file, encoding="utf-8", errors="replace") as stream:
        while lines := stream.readlines(_PIECE):
            yield from reader.read("".join(lines))
