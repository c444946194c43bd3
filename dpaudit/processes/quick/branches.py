"""Finds the user's branches that never ran, behind a condition on a counter that no jump could aim at."""

import ast
import os
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import NamedTuple

from dpaudit.core import frames
from dpaudit.processes.quick import expressions
from dpaudit.processes.quick.loop_source import parse
from dpaudit.processes.quick.ramps import Ramp, Unit

_LEAVING = ast.Continue | ast.Break | ast.Return
_LARGEST = 2**63  # of a counter; a larger integer, such as a set of bits, may not fit a float


class Branch(NamedTuple):
    """An ``if`` statement. A flag such as ``is_due`` stands for the test that its function assigns to it."""

    lines: range  # of its test
    sides: tuple[range, ...]  # the lines of which only one outcome runs any
    parts: tuple[ast.expr, ...]  # what `and`, `or` and `not` combine
    switches: tuple[ast.expr, ...]  # those parts that must all hold, such as `args.debug`


@cache
def branches_in(file: str) -> dict[int, Branch]:
    """Return the ``if`` statements of a source file, by each line of their tests."""
    found: dict[int, Branch] = {}
    for scope in ast.walk(parse(file)):  # an inner function comes later, and so has the last word
        if isinstance(scope, ast.Module | ast.FunctionDef):
            nodes = list(ast.walk(scope))
            flags = {
                ast.unparse(node.targets[0]): node.value
                for node in nodes
                if isinstance(node, ast.Assign) and isinstance(node.value, ast.Compare | ast.BoolOp)
            }
            blocks = (getattr(node, name, None) for node in nodes for name in ("body", "orelse", "finalbody"))
            for block in (block for block in blocks if isinstance(block, list)):
                for index, statement in enumerate(block):
                    if isinstance(statement, ast.If):
                        branch = _branch(statement, block[index + 1 :], flags)
                        found |= dict.fromkeys(branch.lines, branch)
    return found


def _branch(statement: ast.If, following: list[ast.stmt], flags: Mapping[str, ast.expr]) -> Branch:
    otherwise = statement.orelse or (following if isinstance(statement.body[-1], _LEAVING) else [])
    sides = (side for side in (statement.body, otherwise) if side and not isinstance(side[-1], ast.Raise))
    test = flags.get(statement.test.id, statement.test) if isinstance(statement.test, ast.Name) else statement.test
    required = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else []
    return Branch(
        _lines(statement.test),
        tuple(_lines(side[0]) for side in sides),
        tuple(_parts(statement.test, flags)),
        tuple(part for part in required if not any(isinstance(node, ast.Mod) for node in ast.walk(part))),
    )


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _parts(test: ast.expr, flags: Mapping[str, ast.expr]) -> Iterator[ast.expr]:
    match test:
        case ast.BoolOp(_, values):
            yield from (part for value in values for part in _parts(value, flags))
        case ast.UnaryOp(ast.Not(), operand):
            yield from _parts(operand, flags)
        case ast.Name(name) if name in flags:
            yield from _parts(flags[name], {})
        case _ if not _is_variable(test):
            yield test


def _is_variable(node: ast.expr) -> bool:
    """Return whether an expression is like ``step``, ``state.step`` or ``state["step"]``."""
    match node:
        case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant()):
            return _is_variable(owner)
    return isinstance(node, ast.Name)


def _variables(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the variables, attributes and entries in an expression, without the functions that it calls."""
    if isinstance(node, ast.expr) and _is_variable(node):
        yield node
        return
    for child in ast.iter_child_nodes(node):
        is_called = isinstance(node, ast.Call) and child is node.func
        yield from _variables(getattr(child, "value", ast.Pass()) if is_called else child)


@dataclass
class _Seen:
    """What one branch's test has shown so far."""

    site: frames.Site
    off: set[ast.expr]  # the switches that have never held
    ramps: dict[tuple[ast.expr, Unit], Ramp] = field(default_factory=dict)  # of the variables in unread parts


class Branches:
    """The ``if`` statements that the user's code has come to."""

    def __init__(self, now: Mapping[Unit, int], lines_run: Container[tuple[str, int]]) -> None:
        """The caller keeps both arguments up to date."""
        self._now, self._lines_run = now, lines_run
        self._seen: dict[Branch, _Seen] = {}

    def _has_side_left(self, branch: Branch, site: frames.Site) -> bool:
        file = os.path.normpath(site[0].co_filename)
        return any(all((file, line) not in self._lines_run for line in side) for side in branch.sides)

    def note(self, branch: Branch, frame: FrameType) -> None:
        """Look at the test that a frame is about to evaluate."""
        site = frame.f_code, frame.f_lineno
        if not (branch.parts and self._has_side_left(branch, site)):
            return
        seen = self._seen.setdefault(branch, _Seen(site, set(branch.switches)))
        seen.off = {switch for switch in seen.off if expressions.is_false(switch, frame)}
        unread = () if seen.off else (part for part in branch.parts if not expressions.is_readable(part, frame))
        for variable in (variable for part in unread for variable in _variables(part)):
            if type(value := expressions.value_of(variable, frame)) in (int, float) and abs(value) < _LARGEST:
                for unit, now in self._now.items():
                    seen.ramps.setdefault((variable, unit), Ramp(now, value)).update(now, value)

    def not_reached(
        self, skipped: Container[Unit], asking: Container[frames.Site], missed: Container[frames.Site]
    ) -> Iterator[frames.Site]:
        """Yield the tests with a side that never ran, if the skipped steps or epochs might have run it.

        ``asking`` are the lines that call a function whose conditions were read. ``missed`` are those with a condition
        that was read, and not aimed at.
        """
        for branch, seen in self._seen.items():
            sites = [(seen.site[0], line) for line in branch.lines]
            is_on_counter = any(ramp.slope and unit in skipped for (_, unit), ramp in seen.ramps.items())
            is_unread = is_on_counter and not any(site in asking for site in sites)
            is_open = not seen.off and self._has_side_left(branch, seen.site)
            if is_open and (is_unread or any(site in missed for site in sites)):
                yield seen.site
