"""Two questions about the code around a line, for what running it does not show. Does not import torch."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache

from dpaudit.records import Location

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)
_TRIMMING_CALLS = {"narrow", "unique", "dict", "set", "setdefault", "update", "drop_duplicates", "index_copy_"}


def is_guarded(stack: Iterable[Location]) -> bool:
    """Whether an ``if`` decides that these lines are reached."""
    for place in stack:
        for node in _nodes(_scope(place)):
            if isinstance(node, ast.If | ast.IfExp) and "__name__" not in ast.unparse(node.test):
                returns = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return)
                if _spans(node, place.line) or (returns and node.lineno < place.line):
                    return True
    return False


def may_trim(stack: Iterable[Location], loop: Location | None) -> bool:
    """Whether the code from ``loop`` on, in the functions of ``stack``, could drop repeated samples."""
    for place in stack:
        scope = _scope(place)
        if scope is None:
            return True
        in_loop_scope = loop is not None and loop.file == place.file and _scope(loop) is scope
        start = loop.line if loop and in_loop_scope else place.line
        nodes = ast.walk(scope) if isinstance(scope, ast.FunctionDef) else _nodes(scope)
        if any(getattr(node, "lineno", 0) >= start and _trims(node) for node in nodes):
            return True
    return False


def _trims(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(slice=ast.Slice(lower=None | ast.Constant(value=0), upper=ast.expr() as upper)):
            return not isinstance(upper, ast.Constant)
        case ast.Subscript(ctx=ast.Store(), slice=ast.Name() | ast.Call()) | ast.DictComp():
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in _TRIMMING_CALLS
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


@lru_cache(maxsize=16)
def _parsed(file: str) -> tuple[ast.Module | None, list[ast.FunctionDef]]:
    """A file's tree, and its functions, outer ones first."""
    source = "".join(linecache.getlines(file))
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file was edited while the job ran
        return None, []
    return (tree if source else None), [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
