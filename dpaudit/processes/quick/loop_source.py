"""Reads the source of a loop to choose how ``--quick`` cuts it. It decides no finding. Does not import torch."""

import ast
import linecache
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from dpaudit.report.records import Location

_LEAVING = ast.Break | ast.Continue | ast.Return | ast.Yield
_SCOPE = ast.FunctionDef | ast.AsyncFunctionDef


def reads_to_the_end(place: Location | None) -> bool:
    """Return whether the line is a ``for`` that shows no way to stop, or to skip work, before its data has ended."""
    if place is None:
        return False
    loop = next((node for node in _around(place) if isinstance(node, ast.For) and node.lineno == place.line), None)
    if loop is None or any(isinstance(node, _LEAVING) for node in ast.walk(loop)):
        return False
    assignments = [node for node in _nodes(place.file) if isinstance(node, ast.Assign)]
    names = _names(loop.iter)
    for name in islice(names, 256):
        for assignment in assignments:  # the list grows by the names from which its own were assigned
            if name in _names(assignment.targets[0]):
                names += set(_names(assignment.value)) - set(names)
    return {"zip", "islice", "takewhile"}.isdisjoint(names)


def expects_more(stack: Sequence[Location]) -> bool:
    """Return whether the innermost line is a bare ``next(...)``, whose StopIteration none of the lines would catch."""
    if not stack or any(place.function.endswith("__next__") for place in stack):
        return False
    calls = (node for node in _around(stack[0]) if isinstance(node, ast.Call) and len(node.args) < 2)
    tries = (node for place in stack for node in _around(place) if isinstance(node, ast.Try))
    caught = (ast.unparse(handler.type) if handler.type else "Exception" for node in tries for handler in node.handlers)
    is_next = any(name.strip("_") == "next" for call in calls for name in _names(call.func))
    return is_next and not any(re.search(r"\b(StopIteration|(Base)?Exception)\b", types) for types in caught)


def has_more_to_run(stack: Sequence[Location]) -> bool:
    """Return whether a statement follows the outermost loop in a stack, and that loop has a way to end."""
    has_more = False
    for place in reversed(stack):
        around = _around(place)
        scope = max((node for node in around if isinstance(node, _SCOPE)), key=lambda node: node.lineno, default=None)
        start, end = (scope.lineno, scope.end_lineno or place.line) if scope else (0, math.inf)
        loops = [node for node in around if isinstance(node, ast.For | ast.While) and node.lineno > start]
        after = max((node.end_lineno or place.line for node in loops), default=place.line)
        has_more |= any(isinstance(node, ast.stmt) and after < node.lineno <= end for node in _nodes(place.file))
        if loops:
            return has_more and not _is_endless(min(loops, key=lambda node: node.lineno))
    return has_more


def _is_endless(loop: ast.For | ast.While) -> bool:
    is_always_true = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)
    return is_always_true and not any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))


def _names(tree: ast.AST) -> list[str]:
    """Return the names of the variables and attributes in a syntax tree."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return [node.id if isinstance(node, ast.Name) else node.attr for node in nodes]


def _around(place: Location) -> list[ast.stmt | ast.expr]:
    """Return the statements and expressions that span this line."""
    return [node for node in _nodes(place.file) if node.lineno <= place.line <= (node.end_lineno or node.lineno)]


@lru_cache(maxsize=8)
def _nodes(file: str) -> list[ast.stmt | ast.expr]:
    """Return all statements and expressions of a file."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file was edited while the job ran
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
