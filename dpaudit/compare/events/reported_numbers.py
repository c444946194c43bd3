"""Reads the numbers, each with its label, in what a script prints, logs or saves."""

import math
import re
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dpaudit.core import tolerances
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.report.records import Location

MOST_NUMBERS = 1000  # of each kind, that are compared of one line of the script between two steps; see Quota
MOST_READ = 200_000  # of all kinds, that are read of it
SMALL = 16  # elements of a tensor whose values are followed into Python
FORMATS = ("__format__", "__repr__")
CONVERSIONS = frozenset(["item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__", *FORMATS])

# The tape's keys for what a rank does after an evaluation has begun.
POOLED = "pooled"  # collectives
RECEIVED = "received"  # those of them that may bring it the results of other ranks
TAKEN = "taken"  # values that leave torch
OUT_OF_SIGHT = "out of sight"  # it may have got results of other ranks that cannot be followed
WAITED = "waited"  # at a barrier, or in another way that may bring it such results
WROTE_FILE = "wrote a file"

_DEPTH = 5  # of dicts and lists; this also ends a cycle

_TOKEN = re.compile(
    r"\x1b\[[\d;]*\w|\d+(:\d\d)+([.,]\d+)?|(?P<newline>\n)|(?P<word>[^\W\d][\w@/.-]*)"  # colours and clock times first
    r"|(?P<number>-?\d+(\.(?P<decimals>\d+))?(e(?P<power>[-+]?\d{1,3}))?)"
)
_FILLERS = ("tensor", "np.float32", "np.float64", "is", "of")
_NOT_FINITE = ("nan", "NaN", "inf", "Infinity")
_DELIMITER = re.compile(r"[,;\t]")


class ReportedNumber(NamedTuple):
    """A number that the script has printed, logged or saved."""

    label: str
    value: float
    unit: float = 0.0  # of its last printed digit, or 0 for a float that was not made into text
    is_timing: bool = False  # it works out from the script's readings of the clock

    @property
    def last_digit(self) -> float:
        """The unit of its last digit, also if the script has rounded a float that it passes on."""
        if self.unit or not math.isfinite(self.value):
            return self.unit
        return 10.0 ** int(Decimal(repr(self.value)).as_tuple().exponent)

    @property
    def is_whole(self) -> bool:
        """Whether it was reported as an integer."""
        return self.unit >= 1 and math.isfinite(self.value)

    def has_digits(self, units: float = tolerances.ENOUGH_DIGITS) -> bool:
        """Return whether it has too many digits to equal another number by chance."""
        return math.isfinite(self.value) and abs(self.value) >= units * self.last_digit > 0


class NumberFacts(NamedTuple):
    """What goes on the tape with a number that a rank reports."""

    number: ReportedNumber
    follows_evaluation: bool
    may_be_pooled: bool  # a collective has come since that evaluation began
    follows_wait: bool  # likewise


class TakenValues(NamedTuple):
    """The values of a small tensor that a rank takes out of torch after an evaluation has begun."""

    stack: tuple[tuple[str, int], ...]  # files and lines
    values: list[float]
    is_pooled: bool  # a collective's result has gone into them
    batches: int  # that the rank has evaluated in this window


class Quota:
    """Limits the numbers that are taken from each line between two steps. The report names a line with more.

    Integers, further numbers under a label, and a label's first number are counted apart. So neither a vocabulary nor
    a list of predictions crowds out the metric that follows it.
    """

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()  # by line, and by line and kind
        self._series: Counter[tuple[Location | None, str]] = Counter()
        self.cut: set[tuple[Location | None, str]] = set()  # the lines and labels that have lost a number

    def admit(self, place: Location | None, numbers: Iterable[ReportedNumber]) -> Iterator[tuple[int, ReportedNumber]]:
        """Yield the numbers within the limits, each with how many have been admitted under its label before."""
        for number in numbers:
            series = place, number.label
            kind = place, number.is_whole, number.is_whole or series in self._series
            self._counts.update([place, kind])
            if self._counts[kind] <= MOST_NUMBERS and self._counts[place] <= MOST_READ:
                self._series[series] += 1
                yield self._series[series] - 1, number
                continue
            self.cut.add(series)
            if self._counts[place] > MOST_READ:
                return


class TextReader:
    """Reads the text of one stream, which may come in pieces. A number's label is the one or two words before it.

    In a table, such as a CSV file, it is the heading of its column.
    """

    def __init__(self) -> None:
        self._words: deque[str] = deque(maxlen=2)
        self._is_used = False  # a number has taken the words
        self._is_new_line = False
        self._headings: list[str] | None = None  # None until the first piece

    def read(self, text: str) -> Iterator[ReportedNumber]:
        """Take the next piece, and return its numbers. They are worked out only when they are asked for."""
        if self._headings is None:
            first_line, newline, _ = text.partition("\n")
            cells = [cell.strip('"\r ') for cell in _DELIMITER.split(first_line)] if newline else []
            self._headings = [] if any(any(in_text(cell)) for cell in cells) else cells
        return self._in_table(text, self._headings) if len(self._headings) > 1 else self.in_prose(text)

    def _in_table(self, text: str, headings: list[str]) -> Iterator[ReportedNumber]:
        for line in text.splitlines(keepends=True):
            if len(cells := _DELIMITER.split(line)) != len(headings):
                yield from self.in_prose(line)
                continue
            for heading, cell in zip(headings, cells, strict=True):
                yield from (number._replace(label=number.label or heading) for number in in_text(cell))

    def in_prose(self, text: str) -> Iterator[ReportedNumber]:
        """Yield the numbers in the next piece, whatever the stream began with."""
        for token in _TOKEN.finditer(text):
            word = token["word"]
            if number := word if word in _NOT_FINITE else token["number"]:
                power = int(token["power"] or 0) - len(token["decimals"] or "")
                label, self._is_used = "" if self._is_used else " ".join(self._words), True
                yield ReportedNumber(label, float(number), 0.0 if word else 10.0 ** min(power, 300))
            elif word and word not in _FILLERS:
                if self._is_used or self._is_new_line:
                    self._words.clear()
                self._words.append(word)
                self._is_used = self._is_new_line = False
            elif token["newline"]:
                self._is_new_line = True


def in_text(text: str) -> Iterator[ReportedNumber]:
    """Yield the numbers in a line of text, each labelled with the one or two words before it."""
    return TextReader().in_prose(text)


def in_value(value: Any, label: str = "", depth: int = _DEPTH) -> Iterator[ReportedNumber]:
    """Yield the numbers in a dict, such as a checkpoint or a logger's, each labelled with its key."""
    if isinstance(value, Mapping):
        for key, item in value.items() if depth else ():
            yield from in_value(item, str(key), depth - 1)
    elif isinstance(value, list):  # such as a history; integers are indices or RNG state there
        for item in value if depth else ():
            yield from () if isinstance(item, int) else in_value(item, label, depth - 1)
    elif label and isinstance(value, int | np.integer) and not isinstance(value, bool):
        yield from [ReportedNumber(label, float(value), 1.0)] if int(value).bit_length() < 64 else ()
    elif label and isinstance(value, float | np.floating):
        yield ReportedNumber(label, float(value))
    elif label and isinstance(value, Tensor):
        with private_modes.no_function_modes():
            is_number = private_tensors.has_readable_values(value) and not value.ndim
            number = value.detach().real.item() if is_number else None
        yield from in_value(number, label)
