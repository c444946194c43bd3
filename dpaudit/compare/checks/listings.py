"""Recognises listings: reports with a number for each sample or batch. A rank may list its own."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable

from dpaudit.compare.checks.evaluations import Evaluations
from dpaudit.compare.events.reported_numbers import SMALL, ReportedNumber
from dpaudit.compare.events.written_files import is_written_file
from dpaudit.compare.evidence import MetricKey
from dpaudit.report.records import Location

Series = tuple[Location | None, str]  # a line and a label

MOST_REMEMBERED = 256  # values of each series


class Listings:
    """Counts the new values of each series. A framework repeats a metric, and its whole history, from one line."""

    def __init__(self, evaluations: Evaluations) -> None:
        self._evaluations = evaluations
        self._earlier: defaultdict[Series, list[ReportedNumber]] = defaultdict(list)

    def among(self, numbers: Iterable[tuple[MetricKey, ReportedNumber]], cut: Container[Series] = ()) -> set[Series]:
        """Take the numbers that follow this window's evaluations, and return the series that are listings.

        The series in ``cut`` had more numbers than were taken.
        """
        by_series: defaultdict[Series, list[ReportedNumber]] = defaultdict(list)
        for key, number in numbers:
            by_series[key.place, key.label].append(number)
        return {
            series
            for series, reported in by_series.items()
            if self._is_listing(series, reported) or (series in cut and len(reported) > SMALL)
        }

    def _is_listing(self, series: Series, numbers: list[ReportedNumber]) -> bool:
        evaluations, earlier, times = self._evaluations.current, self._earlier[series], len(numbers)
        new_values = 0
        for number in numbers:
            if not any(_is_repeat(number, other) for other in earlier):
                new_values += 1
                earlier[:] = [*earlier[1 - MOST_REMEMBERED :], number]
        if is_written_file(series[0]) and times > self._evaluations.begun:  # it may hold the batches of every epoch
            return times > SMALL or any(times % each.batches == 0 for each in evaluations if each.batches > 1)
        is_long = any(times >= each.samples > SMALL for each in evaluations) and len({*numbers}) > 1
        has_one_each = any(times == each.batches or times >= each.samples for each in evaluations)
        return (has_one_each and new_values > len(evaluations)) or (is_long and times > 4 * self._evaluations.begun)


def _is_repeat(first: ReportedNumber, second: ReportedNumber) -> bool:
    return math.isclose(first.value, second.value, abs_tol=0.51 * max(first.last_digit, second.last_digit))
