"""Finds the ``%`` and the comparisons in a source file, and works out their operands. Does not import torch."""

import ast
import linecache
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from types import FrameType
from typing import Any, Literal, NamedTuple

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_CLOCKS = ("time", "perf_counter", "monotonic")


class Test(NamedTuple):
    """An expression whose outcome changes as ``left`` grows.

    It does so when ``left`` comes to a multiple of ``right`` (plus ``remainder``), reaches ``right``, exceeds it, or
    comes to one of its items.
    """

    kind: Literal["multiple", "reaches", "exceeds", "among"]
    left: ast.expr
    right: ast.expr
    remainder: ast.expr | None = None
    decides: bool = True  # False for a `%` that only computes a value, such as an index, or is asserted


@cache
def tests_in(file: str) -> dict[int, list[Test]]:
    """Return the tests of a source file by their lines."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file was edited while the job ran
        return {}
    tests = defaultdict(list)
    asserted = {node for check in ast.walk(tree) if isinstance(check, ast.Assert) for node in ast.walk(check)}
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            for test in _tests(node, parent):
                if not isinstance(test.left, ast.Constant):
                    test = test._replace(decides=False) if node in asserted else test
                    tests[node.lineno].append(test)  # type: ignore[attr-defined]
    return dict(tests)


def _tests(node: ast.AST, parent: ast.AST) -> Iterator[Test]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
        sides = [parent.left, *parent.comparators] if isinstance(parent, ast.Compare) else []
        is_equation = isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Eq | ast.NotEq)
        remainder = next((side for side in sides if side is not node), None) if is_equation else None
        decides = isinstance(parent, ast.Compare | ast.UnaryOp | ast.BoolOp | ast.If)
        yield Test("multiple", node.left, node.right, remainder, decides)
    elif isinstance(node, ast.Compare):
        for relation, (left, right) in zip(node.ops, pairwise([node.left, *node.comparators]), strict=True):
            if isinstance(relation, ast.In | ast.NotIn):
                yield Test("among", left, right)
            elif not isinstance(relation, ast.Is | ast.IsNot) and not any(map(_is_remainder, (left, right))):
                yield Test("exceeds" if isinstance(relation, ast.Gt | ast.LtE) else "reaches", left, right)
                yield Test("exceeds" if isinstance(relation, ast.Lt | ast.GtE) else "reaches", right, left)


def _is_remainder(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def value_of(node: ast.expr | None, frame: FrameType) -> Any:
    """Return an expression's value in a frame, or None if it takes more than looking up and plain arithmetic."""
    try:
        return _value(node, frame)
    except Exception:  # the script's own evaluation may never get to this operand
        return None


def _value(node: ast.expr | None, frame: FrameType) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return next(scope[name] for scope in (frame.f_locals, frame.f_globals, frame.f_builtins) if name in scope)
        case ast.Attribute(owner, name):
            return getattr(_value(owner, frame), name)
        case ast.Subscript(owner, ast.Constant(str(key))):
            entries = _value(owner, frame)
            return entries[key] if isinstance(entries, Mapping) and key in entries else None
        case ast.BinOp(left, operation, right):
            return _ARITHMETIC[type(operation)](_number(left, frame), _number(right, frame))
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand, frame)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_number(item, frame) for item in items]
        case ast.Call(callee, arguments, []):
            function = _value(callee, frame)
            if function is len:
                return len(_value(arguments[0], frame))
            is_clock = not arguments and ast.unparse(callee).removeprefix("time.") in _CLOCKS
            if is_clock or any(function is plain for plain in (int, float, min, max, round)):
                return function(*(_number(argument, frame) for argument in arguments))
    raise LookupError


def _number(node: ast.expr, frame: FrameType) -> int | float:
    """Return an operand's value. A tensor is refused, since the observers would see what is done with it."""
    if not isinstance(value := _value(node, frame), int | float):
        raise LookupError
    return value
