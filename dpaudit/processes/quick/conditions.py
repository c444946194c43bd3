"""Watches the conditions that a script evaluates as it trains, and predicts when each is next due."""

import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim import lr_scheduler

from dpaudit.core import frames, taps
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.processes.quick import counters, expressions
from dpaudit.processes.quick.expressions import Test
from dpaudit.report.records import Location

MOST_LINES = 2000  # of one function between two steps; one that runs more is a computation, and is slow to watch
FARTHEST = 10**8  # steps or epochs; a limit beyond that stands for "never"
MOST_SURPRISES = 3  # an epoch that ends with a shorter step makes that many
MOST_CONDITIONS = 5000
SMALL = 3  # values up to this one are equal by chance
MOST_MILESTONES = 64  # in the list of `epoch in [30, 60]`

_normal_path = cache(os.path.normpath)


class Unit(Enum):
    """What a jump is measured in."""

    STEP = "step"
    EPOCH = "epoch"


@dataclass
class _Trend:
    """How the left side of a condition grows in one unit."""

    time: int
    value: int
    slope: int | None = None
    is_measured: bool = False  # the slope is its own, and not that of a condition with the same left side
    is_flat: bool = False  # it has stood still or moved at random, so it counts something else
    surprises: int = 0  # values in a row that the slope did not predict
    pace: int | None = None  # its smallest change in one unit; 0 once it has stood still or gone both ways
    first: tuple[int, int] = field(init=False)  # the time and the value at which it was first seen

    def __post_init__(self) -> None:
        self.first = self.time, self.value

    def note_pace(self, growth: int, elapsed: int) -> None:
        if self.pace is not None:
            self.pace = min(self.pace, growth, key=abs) if self.pace * growth > 0 else 0
        elif elapsed == 1:
            self.pace = growth

    def update(self, growth: int, elapsed: int) -> None:
        """Measure the slope anew. A value that falls has started again, and keeps its slope."""
        self.surprises = 0 if growth == (self.slope or 0) * elapsed or not self.slope else self.surprises + 1
        self.is_flat |= not growth or self.surprises > MOST_SURPRISES
        if growth >= 0 or self.is_flat:
            self.slope, self.is_measured = None if self.is_flat or growth % elapsed else growth // elapsed, True

    def confirm(self, growth: int) -> None:
        """Check the slope against the growth in one unit that really ran. Some values had grown by chance."""
        self.surprises = 0 if growth == self.slope else self.surprises + 1
        if self.surprises > MOST_SURPRISES:
            self.slope, self.is_flat = None, True


@dataclass(eq=False)
class Condition:
    """One test at one line, as reached from one caller."""

    test: Test
    site: frames.Site
    left: Any = None  # the operands, as last evaluated
    right: Any = None
    remainder: Any = None
    target: int | None = None  # the left side at which it is due
    is_done: bool = False
    was_due: bool = False
    is_within_epoch: bool = False  # its left side starts again with each epoch, as a batch's index does
    has_moving_limit: bool = False  # its right side is another counter
    is_stuck: bool = False  # a jump has failed to move its left side
    rises: int = 0  # of a left side that is a float, such as the time; -1 once it has not risen
    trends: dict[Unit, _Trend] = field(default_factory=dict)

    @property
    def is_users(self) -> bool:
        return frames.code_owner(self.site[0].co_filename) == frames.USER

    @property
    def is_periodic(self) -> bool:
        return self.test.kind == "multiple"

    @property
    def counts_steps(self) -> bool:
        return Unit.STEP in self.trends and bool(self.trends[Unit.STEP].slope)

    @property
    def is_unpredictable(self) -> bool:
        """Whether the user's code waits here for something that no jump moves, such as the time or a tensor."""
        if self.is_periodic:
            is_unknown = type(self.right) is int if self.left is None else self.right is None and self.counts_steps
            return self.is_users and self.test.decides and is_unknown
        return self.is_users and self.rises > 1 and isinstance(self.right, int | float) and self.left < self.right

    def is_overdue(self, is_cut_short: bool) -> bool:
        """Return whether the whole run would have come to it, but no jump has moved its counter there."""
        if not (self.is_users and self.test.decides) or self.has_moving_limit or type(self.left) is not int:
            return False
        for trend in self.trends.values():
            pace, (first_time, first_value) = trend.pace or 0, trend.first
            reach = first_value + pace * ((FARTHEST if is_cut_short else trend.time) - first_time)
            if pace < 0 and self.test.kind in ("reaches", "exceeds") and reach <= self.right < self.left:
                return True  # a countdown
            if pace > 0 and not self.was_due and self.target is not None and self.left < self.target <= reach:
                return True
        return False

    def next_target(self, start: int) -> int | None:
        """Return the first left side, from ``start`` on, at which the outcome changes."""
        kind, right = self.test.kind, self.right
        if kind == "among":
            return min((item for item in right if item >= start), default=None)
        if right is None or not math.isfinite(right):
            return None
        if kind != "multiple":
            return math.ceil(right) if kind == "reaches" else math.floor(right) + 1
        if right < 2 or right % 1:
            return None
        start = max(start, int(right) - 1)  # scripts leave out step 0
        return start + ((self.remainder if type(self.remainder) is int else 0) - start) % int(right)

    def due_in(self, unit: Unit, now: int) -> int | None:
        """Return in how many units it is due, 1 for the coming one; None if it is not expected."""
        trend = self.trends.get(unit)
        if self.is_done or self.has_moving_limit or self.target is None or trend is None or not trend.slope:
            return None
        time = -((trend.value - self.target) // trend.slope) + (0 if self.is_stuck else trend.time - now)
        return time if 0 < time < FARTHEST else None


class Conditions:
    """A trace function for the script's thread, and the conditions that it has seen."""

    def __init__(self) -> None:
        self._all: dict[Hashable, Condition] = {}
        self._evaluated: dict[Unit, dict[Hashable, Condition]] = {unit: {} for unit in Unit}  # in the current unit
        self._lines: Counter[CodeType] = Counter()
        self._loop_code: set[CodeType] = set()
        self._other_tracer: Any = None
        self._call_tracer: Any = self._on_call
        self._line_tracer: Any = self._on_line
        self._is_tracing = self._is_in_model = False
        self._thread: int | None = None
        self._jumps: dict[Unit, int] = dict.fromkeys(Unit, 0)  # units that the latest jump passed over
        self.finished = 0  # conditions that have come due
        self.lines_run: set[tuple[str, int]] = set()  # by file and number, as in a Location

    def watch(self, stack: list[FrameType]) -> None:
        """Watch these running frames, and the functions that they call."""
        self._thread = threading.get_ident()
        if self._call_tracer == self._on_call and private_dynamo.has_compiled_graphs():  # it would compile these too
            self._call_tracer, self._line_tracer = map(torch.compiler.disable, (self._on_call, self._on_line))
        self._lines.clear()
        self._loop_code = {frame.f_code for frame in stack}
        for frame in stack:
            frame.f_trace, frame.f_trace_lines = self._line_tracer, True
        self.resume()

    def resume(self) -> None:
        if not self._is_tracing and threading.get_ident() == self._thread:
            self._other_tracer, self._is_tracing = sys.gettrace(), True
            sys.settrace(self._call_tracer)

    def pause(self) -> bool:
        """Stop watching this thread for now, and return whether it was watched."""
        if was_tracing := self._is_tracing and threading.get_ident() == self._thread:
            self._is_tracing = False
            sys.settrace(self._other_tracer)
        return was_tracing

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Watch nothing inside the block."""
        resumes = self.pause()
        try:
            yield
        finally:
            if resumes:
                self.resume()

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Watch only the user's functions inside the block, also in the threads of DataParallel's replicas."""
        if not (self._is_tracing and threading.get_ident() == self._thread):
            yield
            return
        other_tracer, self._is_in_model = threading.gettrace(), True
        threading.settrace(self._call_tracer)
        try:
            yield
        finally:
            threading.settrace(other_tracer)
            self._is_in_model = False

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        owner = frames.code_owner(code.co_filename)
        if owner > frames.LIBRARY or (self._is_in_model and (owner != frames.USER or not expressions.has_tests(code))):
            return None
        if (caller := frame.f_back) is None or caller.f_code.co_filename == lr_scheduler.__file__:
            return None
        if owner == frames.LIBRARY and not (caller.f_trace and counters.is_scripts(caller)):
            return None
        return self._line_tracer if self._lines[code] < MOST_LINES or code in self._loop_code else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if event == "line" and self._is_tracing and (self._is_in_model or threading.get_ident() == self._thread):
            self._lines[code] += 1
            self.lines_run.add((_normal_path(code.co_filename), frame.f_lineno))
            if self._lines[code] > MOST_LINES and code not in self._loop_code:
                frame.f_trace_lines = False
            else:  # before Python 3.13 the frame keeps this copy, and a stale one would keep tensors alive under `fit`
                frames.variables(frame)
            for number, test in enumerate(expressions.tests_in(code.co_filename).get(frame.f_lineno, ())):
                with taps.paused(), private_dispatcher.unobserved():
                    self._evaluate(test, number, frame)
        return self._line_tracer

    def _evaluate(self, test: Test, number: int, frame: FrameType) -> None:
        left = expressions.value_of(test.left, frame)
        if type(left) not in (int, float):
            if (
                test.kind != "multiple"
                or isinstance(left, str | bytes)
                or expressions.is_about_shapes(test.left, frame)
            ):
                return
            left = None
        right = expressions.value_of(test.right, frame)
        if test.kind == "among":
            is_small = isinstance(right, list | tuple | set | range | dict) and len(right) <= MOST_MILESTONES
            right = [item for item in right if type(item) is int] if is_small else []
        elif type(right) not in (int, float):
            if test.kind != "multiple":
                return
            right = None
        caller, site = frame.f_back or frame, (frame.f_code, frame.f_lineno)
        # One line may test the intervals of several callbacks.
        key = site, number, caller.f_code, caller.f_lasti, right if test.kind == "multiple" else None
        if (condition := self._all.get(key)) is None:
            if len(self._all) >= MOST_CONDITIONS:
                return
            condition = self._all[key] = Condition(test, site)
        elif type(left) is float and condition.rises >= 0:
            has_risen = condition.left is not None and left > condition.left and right == condition.right
            condition.rises = condition.rises + 1 if has_risen else -1
        elif right != condition.right:
            condition.has_moving_limit = True
        condition.left, condition.right = left, right
        condition.remainder = expressions.value_of(test.remainder, frame)
        if type(left) is int:
            for evaluated in self._evaluated.values():
                evaluated[key] = condition

    def close(self, unit: Unit, now: int, is_early_in_epoch: bool = False) -> None:
        """Take in what was evaluated during the step or the epoch that has just ended."""
        evaluated = [condition for condition in self._evaluated[unit].values() if type(condition.left) is int]
        self._evaluated[unit] = {}
        new = [condition for condition in evaluated if unit not in condition.trends]
        for condition in evaluated:
            starts_again = is_early_in_epoch and condition not in new and condition.left < condition.trends[unit].value
            condition.is_within_epoch |= starts_again
            if starts_again and not (condition.is_periodic or condition.is_stuck):
                condition.is_done = False  # a limit on the batch's index may end each epoch
            self._follow(condition, unit, now)
        slopes = {condition.left: slope for condition in evaluated if (slope := condition.trends[unit].slope)}
        for condition in new:  # one inside another's `if` is seldom evaluated, but tests the same counter
            near = (slopes[value] for value in range(condition.left - 1, condition.left + 2) if value in slopes)
            condition.trends[unit].slope = next(near, None) if condition.left > SMALL else None
        self._jumps[unit] = 0

    def _follow(self, condition: Condition, unit: Unit, now: int) -> None:
        """Update a condition's trend, and note whether it has come due."""
        left = condition.left
        trend = condition.trends.setdefault(unit, _Trend(now, left))
        growth, elapsed, jump = left - trend.value, now - trend.time, self._jumps[unit]
        if condition.target is None and not condition.is_done:
            condition.target = condition.next_target(min(trend.value, left))
        is_predicted = trend.is_measured and elapsed == jump + 1 and (unit is Unit.STEP or not condition.counts_steps)
        if elapsed:
            trend.note_pace(growth, elapsed)
        if is_predicted and 0 <= growth < (trend.slope or 0) * jump:
            condition.is_stuck = True
            condition.is_done |= not (condition.is_users and condition.is_periodic and condition.test.decides)
        if condition.is_stuck:
            if is_predicted:
                trend.confirm(growth)
        elif elapsed:
            trend.update(growth, elapsed)
        trend.time, trend.value = now, left
        if not condition.is_done and condition.target is not None and left >= condition.target:
            self._finish(condition, has_waited=any(trend.slope for trend in condition.trends.values()))

    def _finish(self, condition: Condition, has_waited: bool) -> None:
        is_first, condition.was_due = has_waited and not condition.was_due, True
        self.finished += is_first
        if condition.test.kind == "among":
            condition.target = condition.next_target(condition.left + 1)
        condition.is_done = condition.test.kind != "among" or condition.target is None
        if is_first and not condition.is_periodic:  # as in `step > warmup and step % 100 == 0`
            for other in self._all.values():
                if other.site == condition.site and other.is_periodic and type(other.left) is int:
                    other.is_done, other.target = False, other.next_target(other.left)

    def jumped(self, unit: Unit, units: int, steps: int) -> None:
        """Note that the script has been moved on by so many units, which make so many steps."""
        self._jumps[unit] = units
        for condition in self._all.values() if unit is Unit.EPOCH else ():
            if condition.is_within_epoch and (trend := condition.trends.get(Unit.STEP)):
                trend.time += steps

    def slopes(self, unit: Unit) -> set[int]:
        """Return the amounts by which tested values grow in this unit."""
        trends = (condition.trends.get(unit) for condition in self._all.values())
        return {trend.slope for trend in trends if trend and trend.slope}

    def coming(self, now: Mapping[Unit, int]) -> Iterator[tuple[int, Unit, Condition]]:
        """Yield the conditions that are expected, each after the number of steps or epochs in which it is due."""
        for condition in self._all.values():
            unit = Unit.STEP if condition.counts_steps else Unit.EPOCH
            if time := condition.due_in(unit, now[unit]):
                yield time, unit, condition

    def not_reached(self, is_cut_short: bool) -> list[Location]:
        """Return the user's lines that wait for something that no jump moves."""
        # The audit of a model calls its forward too, but only in some steps.
        due = [other for other in self._all.values() if other.was_due and other.counts_steps and not other.is_stuck]
        reached = {(other.site, other.test) for other in due}
        sites = dict.fromkeys(
            condition.site
            for condition in self._all.values()
            if condition.is_unpredictable
            or (condition.is_overdue(is_cut_short) and (condition.site, condition.test) not in reached)
        )
        return list(frames.locations(tuple(sites)))
