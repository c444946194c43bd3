"""Reads the source of a loop to choose how ``--quick`` cuts it. It decides no finding. Does not import torch."""

import ast
import linecache
import re
from collections.abc import Container, Sequence
from functools import cache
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


def has_more_to_run(stack: Sequence[Location], lines_run: Container[tuple[str, int]]) -> bool:
    """Return whether a loop in this stack can end, and is followed by statements of which none has run yet.

    Below the stack's innermost line there may be a further loop, a library's.
    """
    following: list[tuple[str, int]] = []  # the lines between the end of the current loop and that of the one around it

    def is_new() -> bool:
        return bool(following) and not any(line in lines_run for line in following)

    for place in reversed(stack):
        for statement, later in _statements_around(place):
            following += (
                (place.file, line) for node in later for line in range(node.lineno, (node.end_lineno or 0) + 1)
            )
            if isinstance(statement, ast.For | ast.While):
                if is_new() and not _is_endless(statement):
                    return True
                following = []
    return is_new()


def _statements_around(place: Location) -> list[tuple[ast.stmt, list[ast.stmt]]]:
    """Return the statements of a function that span this line, outermost first, each with the rest of its block."""
    around = {node for node in _around(place) if isinstance(node, ast.stmt)}
    found: list[tuple[ast.stmt, list[ast.stmt]]] = []
    for block in _blocks(place.file):
        for index, statement in enumerate(block):
            if statement in around:
                found = [] if isinstance(statement, _SCOPE) else [*found, (statement, block[index + 1 :])]
    return found


@cache
def _blocks(file: str) -> list[list[ast.stmt]]:
    """Return the lists of statements in a file, each before those inside it."""
    parts = (getattr(node, name, None) for node in ast.walk(_tree(file)) for name in ("body", "orelse", "finalbody"))
    return [part for part in parts if isinstance(part, list)]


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


@cache
def _nodes(file: str) -> list[ast.stmt | ast.expr]:
    """Return all statements and expressions of a file."""
    return [node for node in ast.walk(_tree(file)) if isinstance(node, ast.stmt | ast.expr)]


@cache
def _tree(file: str) -> ast.Module:
    return parse(file)


def parse(file: str) -> ast.Module:
    """Return a source file's syntax tree, which is empty if the file was made unreadable while the job ran."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])
