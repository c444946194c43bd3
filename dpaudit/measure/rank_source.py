"""Two questions about the code around a line, for what running it does not show. Does not import torch."""

import ast
import linecache
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from dpaudit.records import Location

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)
_TRIMMING_CALLS = {"narrow", "unique", "dict", "set", "setdefault", "drop_duplicates", "index_copy_", "scatter_"}

LOOK_BACK = 3  # lines


def guards(stack: Iterable[Location]) -> tuple[str, ...]:
    """The branches that had to be taken to reach these lines, each as the line of its ``if``, and which side."""
    found = []
    for place in stack:
        for node in _nodes(_scope(place)):
            if isinstance(node, ast.If | ast.IfExp) and "__name__" not in ast.unparse(node.test):
                body = node.body if isinstance(node.body, list) else [node.body]
                if _spans(node, place.line) or (isinstance(body[-1], ast.Return) and node.lineno < place.line):
                    found.append(f"{node.lineno} {any(_spans(part, place.line) for part in body)}")
    return tuple(found)


def may_trim(stack: Sequence[Location], loop: Location | None, afterwards: bool) -> bool:
    """Whether repeated samples could be dropped between ``loop`` and the collective at ``stack``, or ``afterwards``."""
    spans = {_scope(place): (place.line, math.inf if afterwards else place.line) for place in reversed(stack)}
    if loop:
        scope = _scope(loop)
        spans[scope] = loop.line, spans.get(scope, (0, math.inf))[1]
    for scope, (start, end) in spans.items():
        # A statement's inner lines, and a helper's opening, come before the line of its call.
        start = start if loop and scope is _scope(loop) else start - LOOK_BACK
        nodes = ast.walk(scope) if isinstance(scope, ast.FunctionDef) else _nodes(scope)
        if scope is None or any(start <= getattr(node, "lineno", -LOOK_BACK) <= end and _trims(node) for node in nodes):
            return True
    return False


def _trims(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(slice=ast.Slice(lower=None | ast.Constant(value=0), upper=ast.expr() as upper)):
            return not isinstance(upper, ast.Constant)
        case ast.Subscript(ctx=ast.Store(), slice=ast.Name() | ast.Call()) | ast.DictComp():
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args):
            return name in _TRIMMING_CALLS and (name != "dict" or bool(args))
        case ast.Assign(value=value) | ast.Subscript(slice=value):  # a mask of the positions below a length
            return any(
                isinstance(part, ast.Compare)
                and isinstance(part.ops[0], ast.Lt | ast.GtE)
                and not isinstance(part.comparators[0], ast.Constant)
                for part in ast.walk(value)
            )
    return False


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _nodes(scope: ast.AST | None) -> Iterator[ast.AST]:
    """What is in a function, but not in the functions it defines."""
    for child in ast.iter_child_nodes(scope) if scope else ():
        if not isinstance(child, _SCOPES):
            yield child
            yield from _nodes(child)


def _scope(place: Location) -> ast.AST | None:
    tree, functions = _parsed(place.file)
    return next((node for node in reversed(functions) if _spans(node, place.line)), tree)


@lru_cache(maxsize=32)
def _parsed(file: str) -> tuple[ast.Module | None, list[ast.FunctionDef]]:
    """A file's tree, and its functions, outer ones first."""
    source = "".join(linecache.getlines(file))
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file was edited while the job ran
        return None, []
    return (tree if source else None), [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
