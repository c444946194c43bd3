"""Finds the ``%`` and the comparisons in a source file, and works out their operands."""

import ast
import dis
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from numbers import Integral
from types import BuiltinMethodType, CodeType, FrameType
from typing import Any, Literal, NamedTuple

from dpaudit.core import frames
from dpaudit.processes.quick.counters import whole_number_in
from dpaudit.processes.quick.loop_source import parse

MOST_MILESTONES = 64  # in the list of `epoch in [30, 60]`

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_RELATIONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_SIMPLE = (type(None), bool, int, float, str)
_ASSIGNMENTS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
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
    tree, tests = parse(file), defaultdict(list)
    asserted = {node for check in ast.walk(tree) if isinstance(check, ast.Assert) for node in ast.walk(check)}
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            for test in _tests(node, parent):
                if not isinstance(test.left, ast.Constant):
                    test = test._replace(decides=False) if node in asserted else test
                    tests[node.lineno].append(test)  # type: ignore[attr-defined]
    return dict(tests)


@lru_cache(maxsize=4096)
def has_tests(code: CodeType) -> bool:
    """Return whether there is a test on any line of a function."""
    return not tests_in(code.co_filename).keys().isdisjoint(line for *_, line in code.co_lines())


def _tests(node: ast.AST, parent: ast.AST) -> Iterator[Test]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
        sides = [parent.left, *parent.comparators] if isinstance(parent, ast.Compare) else []
        is_equation = isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Eq | ast.NotEq)
        remainder = next((side for side in sides if side is not node), None) if is_equation else None
        decides = isinstance(parent, ast.Compare | ast.UnaryOp | ast.BoolOp | ast.If)
        yield Test("multiple", node.left, node.right, remainder, decides)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv) and isinstance(parent, ast.Compare):
        yield Test("multiple", node.left, node.right, decides=False)  # as in `step // 1000 > evaluations`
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
    """Return an expression's value in a frame, or None if it takes more than looking up and plain arithmetic.

    A tensor that holds one whole number is returned as that number.
    """
    try:
        return _plain(_value(node, frame))
    except Exception:  # the script's own evaluation may never get to this operand
        return None


def milestones(node: ast.expr, frame: FrameType) -> list[int] | None:
    """Return the integers in the list of ``epoch in [30, 60]``, or None if it is no short list."""
    items = value_of(node, frame)
    is_short = isinstance(items, list | tuple | set | frozenset | range | dict) and len(items) <= MOST_MILESTONES
    return [item for item in items if type(item) is int] if is_short else None


def is_readable(test: ast.expr, frame: FrameType) -> bool:
    """Return whether a test is a comparison, or a ``%`` of integers, and all its operands can be worked out."""
    try:
        match test:
            case ast.BinOp(left, ast.Mod(), right):
                return type(_number(left, frame)) is int and _number(right, frame) % 1 == 0
            case ast.Compare(left, [ast.In() | ast.NotIn()], [items]):
                is_empty = _value(items, frame) is None
                return is_empty or (milestones(items, frame) is not None and type(_number(left, frame)) is int)
            case ast.Compare(left, _, others):
                for operand in (left, *others):
                    _value(operand, frame)
                return all(is_readable(operand, frame) for operand in (left, *others) if _is_remainder(operand))
    except Exception:  # as in value_of
        return False
    return False


def is_false(test: ast.expr, frame: FrameType) -> bool:
    """Return whether a test on settings, such as ``args.debug`` or ``args.every > 0``, is known not to hold."""
    try:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return bool(_simple(operand, frame))
            case ast.Call(_, [setting], []):  # as in `exists(args.every)`
                return _value(setting, frame) is None
            case ast.Compare(left, [relation], [right]):
                return not _RELATIONS[type(relation)](_simple(left, frame), _simple(right, frame))
        return not _simple(test, frame)
    except Exception:  # as in value_of
        return False


def _simple(node: ast.expr, frame: FrameType) -> Any:
    if type(value := _value(node, frame)) not in _SIMPLE:
        raise LookupError
    return value


def is_about_shapes(node: ast.expr, frame: FrameType) -> bool:
    """Return whether an expression reads from a tensor that is no single count, as ``x.size(0)`` does."""
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute | ast.Subscript))
    return any(hasattr(type(value_of(part, frame)), "__torch_function__") for part in parts)


def _value(node: ast.expr | None, frame: FrameType) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            scopes = frames.variables(frame), frame.f_globals, frame.f_builtins
            return next(scope[name] for scope in scopes if name in scope)
        case ast.Attribute(owner, name):
            return _attribute(_value(owner, frame), name)
        case ast.Subscript(owner, key):
            return _item(_value(owner, frame), _value(key, frame))
        case ast.Call(ast.Attribute(owner, "get"), [key, *default], []):
            entries, name = _value(owner, frame), _value(key, frame)
            is_missing = default and isinstance(entries, Mapping) and name not in entries
            return _value(default[0], frame) if is_missing else _item(entries, name)
        case ast.Call(ast.Attribute(owner, "item" | "total_seconds" | "timestamp"), [], []):
            return _number(owner, frame)
        case ast.BinOp(left, operation, right):
            return _ARITHMETIC[type(operation)](_number(left, frame), _number(right, frame))
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand, frame)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_number(item, frame) for item in items]
        case ast.Call(callee, arguments, keywords):
            function = _value(callee, frame)
            if function is timedelta:
                lengths: Any = {keyword.arg: _number(keyword.value, frame) for keyword in keywords}
                return timedelta(*(_number(argument, frame) for argument in arguments), **lengths)
            if type(function) is BuiltinMethodType and function == datetime.now:
                return datetime.now()
            if keywords:
                raise LookupError
            if function is len:
                return len(_value(arguments[0], frame))
            is_clock = not arguments and ast.unparse(callee).removeprefix("time.") in _CLOCKS
            if is_clock or any(function is plain for plain in (int, float, min, max, round)):
                return function(*(_number(argument, frame) for argument in arguments))
    raise LookupError


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute, unless reading it would change something, as with a timer's property that restarts it."""
    getter = getattr(type(owner), name, None)
    if type(getter) is cached_property:
        return vars(owner)[name]
    if type(getter) is property and _assigns(getattr(getter.fget, "__code__", None)):
        raise LookupError
    return getattr(owner, name)


@lru_cache(maxsize=4096)
def _assigns(code: CodeType | None) -> bool:
    """Return whether this is a function of the user's that assigns to anything but its local variables."""
    if code is None or frames.code_owner(code.co_filename) != frames.USER:
        return False
    return any(instruction.opname in _ASSIGNMENTS for instruction in dis.get_instructions(code))


def _item(entries: Any, key: Any) -> Any:
    """Return an entry of a mapping, a list or a tuple. Indexing anything else may compute or load something."""
    if type(key) in (str, int) and (
        type(entries) in (list, tuple) or (isinstance(entries, Mapping) and key in entries)
    ):
        return entries[key]
    raise LookupError


def _plain(value: Any) -> Any:
    """Return the Python number for one of NumPy's, a time or a tensor that counts, and any other value as it is."""
    if type(value) in (datetime, timedelta):
        return value.timestamp() if type(value) is datetime else value.total_seconds()
    if type(value) is not int and issubclass(type(value), Integral) and type(value) is not bool:
        return int(value)
    return value if (number := whole_number_in(value)) is None else number


def _number(node: ast.expr, frame: FrameType) -> int | float:
    if not isinstance(value := _plain(_value(node, frame)), int | float):
        raise LookupError
    return value
