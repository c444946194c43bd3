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

MOST_BYTES = (
    2**16
)  # that are read of a file; a table that long has more numbers than are compared, which the report says
WHOLE_FILE = 0  # the line of a place that stands for a written file, and not for a line of the script


def is_written_file(place: Location | None) -> bool:
    """Return whether a place is one that ``unheard`` has given."""
    return place is not None and place.line == WHOLE_FILE


def unheard(heard: Container[str]) -> Iterator[tuple[Location, Iterator[ReportedNumber]]]:
    """Yield each text file's name with its numbers. The folder is left out, since it is often named by the time."""
    for settings in enclosing_runs()[-1:]:
        for path, copy in sorted(list_changes(settings).written.items()):
            if path not in heard and not copy.is_symlink() and (text := _text_of(copy)):
                yield Location(os.path.basename(path), WHOLE_FILE), TextReader().read(text)


def _text_of(file: Path) -> str:
    """Return the start of a text file, or "" for any other."""
    with suppress(OSError, UnicodeDecodeError), open(file, encoding="utf-8") as stream:
        return "" if "\0" in (text := stream.read(MOST_BYTES)) else text
    return ""
