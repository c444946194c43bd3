"""Reads the numbers, each with its label, in what a script prints, logs or saves."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors

MOST_NUMBERS = 64  # of one report

_WORD_OR_NUMBER = re.compile(
    r"(?P<clock>\d+(:\d\d)+(\.\d+)?)|(?P<word>[^\W\d][\w@/.-]*)|(?P<number>-?\d+(\.(?P<decimals>\d+))?(e(?P<power>[-+]?\d+))?)"
)
_FILLERS = ("tensor", "np.float32", "np.float64", "is", "of")


class ReportedNumber(NamedTuple):
    """A number that the script has printed, logged or saved."""

    label: str
    value: float
    unit: float = 0.0  # of its last printed digit


def in_text(text: str) -> Iterator[ReportedNumber]:
    """Yield the numbers in a line of text, each labelled with the one or two words before it.

    Clock times are left out.
    """
    words: deque[str] = deque(maxlen=2)
    is_used = False
    for token in _WORD_OR_NUMBER.finditer(text[:4096]):
        number = token["word"] if token["word"] in ("nan", "inf") else token["number"]
        if not number and token["word"] and token["word"] not in _FILLERS:
            if is_used:
                words.clear()
            words.append(token["word"])
            is_used = False
        elif number:
            power = int(token["power"] or 0) - len(token["decimals"] or "")
            yield ReportedNumber("" if is_used else " ".join(words), float(number), 10.0 ** min(power, 300))
            is_used = True


def in_values(values: Sequence[Any]) -> Iterator[ReportedNumber]:
    """Yield the numbers in these texts and dicts."""
    return (number for value in values for number in _in_value(value))


def _in_value(value: Any, label: str = "", depth: int = 2) -> Iterator[ReportedNumber]:
    """Yield the numbers in a text, or in a small dict such as a checkpoint's or a log line's."""
    if isinstance(value, str):
        yield from in_text(value) if not label else ()
    elif isinstance(value, Mapping):
        for key, item in value.items() if depth and len(value) <= MOST_NUMBERS else ():
            yield from _in_value(item, str(key), depth - 1)
    elif label and isinstance(value, int | float | np.number) and not isinstance(value, bool | complex):
        yield ReportedNumber(label, float(value))
    elif label and isinstance(value, Tensor):
        with private_modes.no_function_modes():
            number = (
                float(value.detach().real) if private_tensors.has_readable_values(value) and not value.ndim else None
            )
        yield from () if number is None else [ReportedNumber(label, number)]
