"""Reads the code around a line, to choose a better line or a hint, and never a verdict. Does not import torch."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from dpaudit.distributed.evidence import Branch
from dpaudit.report.records import Location

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)


def branches(stack: Iterable[Location]) -> tuple[Branch, ...]:
    """Return the branches that were taken to reach these lines: the innermost call's first, each from the top."""
    taken = []
    for place in stack:
        for node in _nodes(_scope(place)):
            if isinstance(node, ast.If | ast.IfExp) and "__name__" not in ast.unparse(node.test):
                body = node.body if isinstance(node.body, list) else [node.body]
                if _spans(node, place.line) or (isinstance(body[-1], ast.Return) and node.lineno < place.line):
                    taken.append(Branch(_moved(place, node.lineno), any(_spans(part, place.line) for part in body)))
    return tuple(taken)


@lru_cache(maxsize=32)
def line_setting_condition(place: Location | None) -> Location | None:
    """Return the line that computes the flag which an ``if`` around ``place`` tests, or else ``place``."""
    if place is None:
        return None
    tests = [
        node.test for node in _nodes(_scope(place)) if isinstance(node, ast.If | ast.IfExp) and _spans(node, place.line)
    ]
    flag = tests[-1] if tests else None
    if isinstance(flag, ast.UnaryOp):
        flag = flag.operand
    assignment = _assignment(flag.id, place, place.line) if isinstance(flag, ast.Name) else None
    return _moved(place, assignment.lineno) if assignment else place


@lru_cache(maxsize=32)
def line_dividing_data(loop: Location | None) -> Location | None:
    """Return the nearest line that the loop's data comes from and that mentions the rank."""
    if loop is None or (statement := _loop_at(loop)) is None:
        return None
    pending: list[ast.expr] = [statement.iter]
    for value in islice(pending, 64):
        names = [node.id if isinstance(node, ast.Name) else getattr(node, "attr", "") for node in ast.walk(value)]
        if any("rank" in name.lower() for name in names):
            return _moved(loop, value.lineno)
        pending += [source.value for name in names if (source := _assignment(name, loop, value.lineno))]
    return None


def line_taking_length(place: Location | None) -> Location | None:
    """Return the nearest line that this line's values come from and that calls ``len``, or else ``place``."""
    if place is None:
        return None
    nodes = list(_nodes(_scope(place)))
    calls = (node for node in nodes if isinstance(node, ast.Call) and _spans(node, place.line))
    pending: list[ast.expr] = list(islice(calls, 1))
    for value in islice(pending, 64):
        names = [node for node in ast.walk(value) if isinstance(node, ast.Name)]
        if call := next((name for name in names if name.id == "len"), None):
            return _moved(place, call.lineno)
        wanted = {name.id for name in names}
        pending += [
            node.value
            for node in reversed(nodes)
            if isinstance(node, ast.Assign) and node.lineno < value.lineno
            if getattr(node.targets[0], "id", None) in wanted
        ]
    return place


@lru_cache(maxsize=32)
def line_skipping_batches(loop: Location | None) -> Location | None:
    """Return the ``if`` that skips a batch or leaves the loop, where there is just one."""
    if loop is None:
        return None
    nodes = _nodes(_loop_at(loop))
    exits = [node for node in nodes if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Continue | ast.Break)]
    return _moved(loop, exits[0].lineno) if len(exits) == 1 else None


def _loop_at(place: Location) -> ast.For | None:
    return next(
        (node for node in _nodes(_scope(place)) if isinstance(node, ast.For) and node.lineno == place.line), None
    )


def _assignment(name: str, place: Location, before: int) -> ast.Assign | None:
    """Return the latest assignment to a name above line ``before``, in the function around ``place``."""
    assignments = [
        node
        for node in _nodes(_scope(place))
        if isinstance(node, ast.Assign)
        and node.lineno < before
        and any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node.targets[0]))
    ]
    return assignments[-1] if assignments else None


def _moved(place: Location, line: int) -> Location:
    return replace(place, line=line, source=linecache.getline(place.file, line).strip())


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _nodes(scope: ast.AST | None) -> Iterator[ast.AST]:
    """Yield the nodes in a function, but not those in the functions that it defines."""
    for child in ast.iter_child_nodes(scope) if scope else ():
        if not isinstance(child, _SCOPES):
            yield child
            yield from _nodes(child)


def _scope(place: Location) -> ast.AST | None:
    """Return the innermost function around the line, or else the module."""
    tree, functions = _parsed(place.file)
    return next((node for node in reversed(functions) if _spans(node, place.line)), tree)


@lru_cache(maxsize=32)
def _parsed(file: str) -> tuple[ast.Module | None, list[ast.FunctionDef]]:
    """Return a file's tree and its functions, outer ones first."""
    source = "".join(linecache.getlines(file))
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file was edited while the job ran
        return None, []
    return (tree if source else None), [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
