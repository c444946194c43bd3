"""Watches the conditions that a script evaluates as it trains, and predicts when each is next due."""

import inspect
import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim import lr_scheduler

from dpaudit.core import frames, taps
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.processes.quick import counters, expressions, tracing
from dpaudit.processes.quick.branches import Branches, branches_in
from dpaudit.processes.quick.expressions import Test
from dpaudit.processes.quick.ramps import MOST_SURPRISES, Ramp, Unit
from dpaudit.report.records import Location

MOST_LINES = 2000  # of one function between two steps; one that runs more is a computation, and is slow to watch
FARTHEST = 10**8  # steps or epochs; a limit beyond that stands for "never"
MOST_CONDITIONS = 5000
SMALL = 3  # values up to this one are equal by chance
NEAREST_CALLERS = 3  # of a condition, whose own tests may only be asking it

_normal_path = cache(os.path.normpath)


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
    is_in_model: bool = False
    left: Any = None  # the operands, as last evaluated
    right: Any = None
    remainder: Any = None
    target: int | None = None  # the left side at which it is due
    is_done: bool = False
    was_due: bool = False
    is_within_epoch: bool = False  # its left side starts again with each epoch, as a batch's index does
    limit_moves: int = 0  # the changes of its right side
    is_stuck: bool = False  # a jump has failed to move its left side
    rises: int = 0  # of a left side that is a float, such as the time; -1 once it has not risen
    direction: int | None = None  # in which the left side has moved, as 1 or -1; 0 once it has gone both ways
    evaluated_at: tuple[int, int] = (0, 0)  # the step and the epoch
    is_tally: bool | None = None  # its left side counts something that happens once in many steps, such as a validation
    was_past: bool | None = None  # whether a left side that is a float was at first beyond the right one
    has_crossed: bool = False  # it has since come to the other side
    trends: dict[Unit, _Trend] = field(default_factory=dict)  # of an integer
    ramps: dict[Unit, Ramp] = field(default_factory=dict)  # of a float

    @property
    def is_users(self) -> bool:
        return frames.code_owner(self.site[0].co_filename) == frames.USER

    @property
    def is_trainings(self) -> bool:
        """Whether it is the user's or a model's. Most others only decide when a framework logs."""
        return self.is_users or self.is_in_model

    @property
    def has_moving_limit(self) -> bool:
        """Whether its right side is another counter. A training's own may move once, as ``last + 1000`` does."""
        return self.limit_moves > (1 if self.is_trainings else 0)

    @property
    def is_periodic(self) -> bool:
        return self.test.kind == "multiple"

    @property
    def counts_steps(self) -> bool:
        growth = (self.ramps if type(self.left) is float else self.trends).get(Unit.STEP)
        return bool(growth and growth.slope)

    @property
    def is_unpredictable(self) -> bool:
        """Whether the user's code waits here for something that no jump moves, such as the time or a tensor."""
        if self.is_periodic:
            is_unknown = type(self.right) is int if self.left is None else self.right is None and self.counts_steps
            return self.is_users and self.test.decides and is_unknown
        is_waiting = self.rises > 1 and isinstance(self.right, int | float) and self.left < self.right
        return self.is_users and is_waiting and not any(ramp.slope for ramp in self.ramps.values())

    def note_operands(self, left: Any, right: Any, now: tuple[int, int]) -> None:
        """Take in one evaluation, at this step and epoch."""
        if self.left is not None and left is not None:
            if type(left) is float and self.rises >= 0:
                self.rises = self.rises + 1 if left > self.left and right == self.right else -1
            if left != self.left:
                direction = 1 if left > self.left else -1
                self.direction = direction if self.direction in (None, direction) else 0
                steps, epochs = (time - earlier for time, earlier in zip(now, self.evaluated_at, strict=True))
                self.is_tally = self.is_tally is not False and 0 < left - self.left < steps and epochs != 1
            if right != self.right:
                self.limit_moves, self.target = self.limit_moves + 1, None
        self.left, self.right, self.evaluated_at = left, right, now
        if type(left) is float and self.test.kind in ("reaches", "exceeds"):
            is_past = left >= right if self.test.kind == "reaches" else left > right
            self.was_past = is_past if self.was_past is None else self.was_past
            self.has_crossed |= is_past != self.was_past

    def is_overdue(self, is_cut_short: bool) -> bool:
        """Return whether the whole run would have come to it, but no jump has moved its counter there."""
        if not (self.is_trainings and self.test.decides) or self.has_moving_limit or type(self.left) is not int:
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
        if self.is_done or self.has_moving_limit:
            return None
        if type(self.left) is float and unit in self.ramps:
            time = self.ramps[unit].reaches_in(self.right, now) or 0
        elif self.target is not None and (trend := self.trends.get(unit)) and trend.slope:
            time = -((trend.value - self.target) // trend.slope) + (0 if self.is_stuck else trend.time - now)
        else:
            return None
        return time if 0 < time < FARTHEST else None


class Conditions:
    """A trace function for the script's thread, and the conditions that it has seen."""

    def __init__(self, now: Mapping[Unit, int]) -> None:
        """``now`` has the number of the current step and epoch, and is kept up to date by the caller."""
        self._now = now
        self._all: dict[Hashable, Condition] = {}
        self._evaluated: dict[Unit, dict[Hashable, Condition]] = {unit: {} for unit in Unit}  # in the current unit
        self._lines: Counter[CodeType] = Counter()
        self._loop_code: set[CodeType] = set()
        self._other_tracer: Any = None
        self._look_at_call: Any = self._is_worth_watching
        self._look_at_line: Any = self._note_line
        self._is_tracing = self._is_in_model = False
        self._thread: int | None = None
        self._jumps: dict[Unit, int] = dict.fromkeys(Unit, 0)  # units that the latest jump passed over
        self.finished = 0  # conditions that have come due
        self.lines_run: set[tuple[str, int]] = set()  # by file and number, as in a Location
        self.libraries = counters.CountingLibraries()
        self._branches = Branches(now, self.lines_run)
        self._asking: set[frames.Site] = set()  # lines whose calls have led to a condition that was read
        self._jumped_units: set[Unit] = set()

    def watch(self, stack: list[FrameType]) -> None:
        """Watch these running frames, and the functions that they call."""
        self._thread = threading.get_ident()
        if self._look_at_line == self._note_line and private_dynamo.has_compiled_graphs():  # it would compile these too
            self._look_at_call, self._look_at_line = map(torch.compiler.disable, (self._look_at_call, self._note_line))
            for tracer in (Conditions._on_call, Conditions._on_line):  # no wrapper may run after these
                private_dispatcher.hide_from_compiler(tracer.__code__)
        self._lines.clear()
        self._loop_code = {frame.f_code for frame in stack}
        for frame in stack:
            frame.f_trace, frame.f_trace_lines = self._on_line, True
        self.resume()

    def resume(self) -> None:
        if not self._is_tracing and threading.get_ident() == self._thread:
            self._other_tracer, self._is_tracing = sys.gettrace(), True
            sys.settrace(self._on_call)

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
        """Watch only the user's functions and counting libraries' inside the block, also in DataParallel's threads."""
        if not (self._is_tracing and threading.get_ident() == self._thread):
            yield
            return
        other_tracer, self._is_in_model = threading.gettrace(), True
        threading.settrace(self._on_call)
        try:
            yield
        finally:
            threading.settrace(other_tracer)
            self._is_in_model = False

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        tracer = self._on_line if self._look_at_call(frame) else None
        if sys.version_info < (3, 11) and frame.f_code.co_freevars:
            _ = frame.f_locals  # as in _on_line
        return tracer

    def _is_worth_watching(self, frame: FrameType) -> bool:
        code = frame.f_code
        owner = frames.code_owner(code.co_filename)
        if owner > frames.LIBRARY or (caller := frame.f_back) is None:
            return False
        if self._is_in_model:
            if not ((owner == frames.USER or code.co_filename in self.libraries.files) and expressions.has_tests(code)):
                return False
        elif owner == frames.LIBRARY and not (caller.f_trace and counters.is_scripts(caller)):
            return False
        if caller.f_code.co_filename == lr_scheduler.__file__:
            return False
        return code in self._loop_code or (self._lines[code] < MOST_LINES and not tracing.would_change(code))

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        # Before Python 3.13 the frame's copy of its variables is written back when this function returns. It is renewed
        # last of all, with no call after it, or it would undo what another thread has meanwhile assigned to one.
        tracer = self._on_line
        if self._look_at_line(frame, event):
            _ = frame.f_locals
        return tracer

    def _note_line(self, frame: FrameType, event: str) -> bool:
        """Read a line's conditions. Return whether the frame has variables that another thread may assign to."""
        code, line = frame.f_code, frame.f_lineno
        may_read = line not in tracing.lines_to_leave_unread(code)
        if event == "line" and self._is_tracing and (self._is_in_model or threading.get_ident() == self._thread):
            self._lines[code] += 1
            self.lines_run.add((_normal_path(code.co_filename), line))
            if self._lines[code] > MOST_LINES and code not in self._loop_code:
                frame.f_trace_lines = False
            elif may_read:  # before Python 3.13 the frame keeps this copy, and under `fit` a stale one keeps tensors
                frames.variables(frame)
            if may_read:
                self._read_line(frame)
        return may_read and bool((code.co_cellvars or code.co_freevars) and code.co_flags & inspect.CO_OPTIMIZED)

    def _read_line(self, frame: FrameType) -> None:
        file = frame.f_code.co_filename
        tests = expressions.tests_in(file).get(frame.f_lineno, ())
        branch = branches_in(file).get(frame.f_lineno) if frames.code_owner(file) == frames.USER else None
        if tests or branch:
            with taps.paused(), private_dispatcher.unobserved():
                for number, test in enumerate(tests):
                    self._evaluate(test, number, frame)
                if branch:
                    self._branches.note(branch, frame)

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
        right: Any = (expressions.milestones if test.kind == "among" else expressions.value_of)(test.right, frame)
        if type(right) not in ((list,) if test.kind == "among" else (int, float)):
            if test.kind != "multiple":
                return
            right = None
        caller, site = frame.f_back or frame, (frame.f_code, frame.f_lineno)
        # One line may test the intervals of several callbacks.
        key = site, number, caller.f_code, caller.f_lasti, right if test.kind == "multiple" else None
        if (condition := self._all.get(key)) is None:
            if len(self._all) >= MOST_CONDITIONS:
                return
            condition = self._all[key] = Condition(test, site, self._is_in_model)
        if type(left) is int or condition.ramps:
            self._asking.update((outer.f_code, outer.f_lineno) for outer in _callers(frame))
        condition.note_operands(left, right, (self._now[Unit.STEP], self._now[Unit.EPOCH]))
        condition.remainder = expressions.value_of(test.remainder, frame)
        if type(left) is int or condition.was_past is not None:
            for evaluated in self._evaluated.values():
                evaluated[key] = condition

    def close(self, unit: Unit, now: int, is_early_in_epoch: bool = False) -> None:
        """Take in what was evaluated during the step or the epoch that has just ended."""
        for condition in self._evaluated[unit].values():
            if type(condition.left) is float and condition.was_past is not None:
                self._follow_float(condition, unit, now)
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

    def _follow_float(self, condition: Condition, unit: Unit, now: int) -> None:
        """Update a condition's ramp, and note whether it has come due."""
        ramp = condition.ramps.setdefault(unit, Ramp(now, condition.left))
        ramp.update(now, condition.left)
        condition.is_within_epoch |= ramp.starts_again and unit is Unit.STEP
        if condition.has_crossed and not condition.is_done:
            self._finish(condition, has_waited=any(ramp.slope for ramp in condition.ramps.values()))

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
        self._jumped_units |= {unit, Unit.STEP}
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
        """Return the lines that wait for something that no jump moves, or that none could aim at."""
        # The audit of a model calls its forward too, but only in some steps.
        due = [other for other in self._all.values() if other.was_due and other.counts_steps and not other.is_stuck]
        reached = {(other.site, other.test) for other in due}
        sites = dict.fromkeys(
            condition.site
            for condition in self._all.values()
            if condition.is_unpredictable
            or (condition.is_overdue(is_cut_short) and (condition.site, condition.test) not in reached)
        )
        skipped = set(Unit) if is_cut_short else self._jumped_units
        sites |= dict.fromkeys(self._branches.not_reached(skipped, self._asking, self._missed_sites()))
        return list(frames.locations(tuple(sites)))

    def _missed_sites(self) -> set[frames.Site]:
        """Return the lines with a window that a float has gone through, or with a ``%`` of a tally."""
        conditions = self._all.values()
        crossed = {(other.site, other.test) for other in conditions if other.has_crossed and other.direction}
        windows = {site for site, limits in Counter(site for site, _ in crossed).items() if limits > 1}
        return windows | {other.site for other in conditions if other.is_periodic and other.is_tally}


def _callers(frame: FrameType) -> Iterator[FrameType]:
    return islice(frames.outwards(frame), 1, 1 + NEAREST_CALLERS)
