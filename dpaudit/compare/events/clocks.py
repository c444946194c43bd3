"""Follows the script's readings of the clock, so that a timing is not taken for a metric."""

import math
import pkgutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from dpaudit.compare.events.reported_numbers import ReportedNumber
from dpaudit.core import frames, tolerances
from dpaudit.core.patches import Patch, patched

__tracebackhide__ = True

MOST_SITES = 12  # whose readings are remembered
TICK = 1 / 64  # seconds; a power of two, so that equal numbers of ticks give equal floats
_CLOCKS = ("time", "perf_counter", "monotonic")
_UNITS = (1, 1000, 1 / 60, 1 / 3600)  # of a timing, for each second

OnReading = Callable[[str, frames.Site, float], float]  # gets the clock's name, the line and the real time


class _Clock:
    """Stands in for one of ``time``'s functions. Like those, it does not become a method inside a class."""

    def __init__(self, name: str, original: Callable[[], float], on_reading: OnReading) -> None:
        self.__name__, self._original, self._on_reading = name, original, on_reading

    def __call__(self) -> float:
        now, caller = self._original(), sys._getframe().f_back
        if caller is None or threading.get_ident() != threading.main_thread().ident:
            return now
        is_scripts = frames.code_owner(caller.f_code.co_filename) <= frames.LIBRARY
        return self._on_reading(self.__name__, (caller.f_code, caller.f_lineno), now) if is_scripts else now

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"time:{self.__name__}",)


def reading(on_reading: OnReading) -> patched:
    """Return a block in which the script and its libraries read what ``on_reading`` returns, in the main thread."""

    def patch(name: str) -> Patch:
        return Patch(time, name, lambda original: _Clock(name, original, on_reading), is_class=True)

    return patched(map(patch, _CLOCKS))


def ticking() -> patched:
    """Return a block in which each reading is one tick after the last, so that two runs measure the same timings."""
    latest: dict[str, float] = {}

    def tick(name: str, site: frames.Site, now: float) -> float:
        latest[name] = latest.get(name, now // 1) + TICK
        return latest[name]

    return reading(tick)


def is_rate(numbers: Sequence[ReportedNumber], timings: Sequence[ReportedNumber], devices: int = 1) -> bool:
    """Return whether the two runs' numbers are each a count, divided by a timing that the same run has reported.

    One device has as many samples as all ranks, but it may count N times the steps or the samples of one rank.
    """
    many, single = numbers
    shared_out = single._replace(value=single.value / devices, unit=single.last_digit / devices)
    return any(_are_of_one_count((many, number), timings) for number in (single, shared_out))


def _are_of_one_count(numbers: Sequence[ReportedNumber], timings: Sequence[ReportedNumber]) -> bool:
    lows, highs = [], []  # of the count
    for number, timing in zip(numbers, timings, strict=True):
        if not 0 < (count := number.value * timing.value) < math.inf:
            return False
        error = 0.51 * (number.last_digit * timing.value + timing.last_digit * number.value)
        lows.append(count - error - tolerances.SAME_ARITHMETIC * count)
        highs.append(count + error + tolerances.SAME_ARITHMETIC * count)
    rounding = abs(1 - min(lows) / max(highs))
    first, second = (number.value for number in numbers)
    is_telling = not math.isclose(first, second, rel_tol=tolerances.RATE_MARGIN * rounding)
    return is_telling and math.ceil(max(lows)) <= min(highs)


class Durations:
    """The spans of time that the script may just have measured."""

    def __init__(self) -> None:
        self._by_site: dict[Hashable, deque[float]] = {}
        self._latest: deque[float] = deque(maxlen=3)

    def on_reading(self, name: str, site: frames.Site, now: float) -> float:
        """Remember a reading, and return it unchanged."""
        readings = self._by_site[site] = self._by_site.pop(site, deque(maxlen=2))
        readings.append(now)
        self._latest.append(now)
        if len(self._by_site) > MOST_SITES:
            del self._by_site[list(self._by_site)[MOST_SITES // 2]]  # the first few are often the start of the run
        return now

    def _seconds(self) -> Iterator[float]:
        starts = [start for readings in self._by_site.values() for start in readings]
        return (end - start for end in self._latest for start in starts if end > start)

    def give(self, value: float, last_digit: float) -> bool:
        """Return whether a number is one of these spans, or a count divided by one, to its last digit."""
        error = 0.51 * last_digit + tolerances.SAME_TIMING * abs(value)
        for seconds in self._seconds():
            if any(abs(seconds * unit - value) <= error for unit in _UNITS):
                return True
            counted, slack = value * seconds, error * seconds
            if counted > 0.5 and slack < tolerances.WHOLE_COUNT and min(counted % 1, -counted % 1) <= slack:
                return True
        return False
