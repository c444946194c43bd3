"""Reads the user's source for what a short run of a few ranks cannot show. Does not import torch.

It never makes a finding. It chooses more ranks to run, and tells where a list that grows will stop growing.
"""

import ast
import copy
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache

from dpaudit.core import frames

_RANK = re.compile(r"(^|_)(rank|process_index|procid)$", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"(^|_)(world_size|num_processes)$", re.IGNORECASE)
_SHRINKING = ("pop", "popleft", "popitem", "clear", "remove")
_ARITHMETIC = (
    ast.Compare | ast.BinOp | ast.UnaryOp | ast.Constant | ast.Tuple | ast.List | ast.Set | ast.Load
    | ast.cmpop | ast.operator | ast.unaryop
)  # fmt: skip


@cache
def _nodes_of(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # the file was edited while the job ran
        return []


def _nodes() -> list[ast.AST]:
    """Return the syntax nodes of the script and of the user's modules that it has imported."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    sources = {file for file in files if isinstance(file, str) and file.endswith(".py")}
    return [node for file in sorted(sources) if frames.code_owner(file) == frames.USER for node in _nodes_of(file)]


def _last_word(node: ast.AST) -> str:
    """Return what an expression names: ``rank`` for ``args.rank``, and ``RANK`` for ``int(os.environ["RANK"])``."""
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Subscript(slice=ast.Constant(value=str(word))):
            return word
        case ast.Call(func=ast.Name(id="int"), args=[inner]):
            return _last_word(inner)
        case ast.Call(args=[ast.Constant(value=str(word)), *_]):
            return word
        case ast.Call(func=function):
            return _last_word(function)
    return ""


def _assignments(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Return the targets that a node assigns, each with its value."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return list(zip(targets, values, strict=False))
        case ast.Assign(targets=[target, *_], value=value) | ast.NamedExpr(target=target, value=value):
            return [(target, value)]
    return []


def _conditions(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """Yield the expressions by which code chooses between paths or items."""
    for node in nodes:
        if isinstance(node, ast.Compare):
            yield node
        elif isinstance(node, ast.If | ast.IfExp | ast.BoolOp):
            tests = node.values if isinstance(node, ast.BoolOp) else [node.test]
            yield from (test for test in tests if isinstance(test, ast.BinOp | ast.UnaryOp))
        elif isinstance(node, ast.Subscript) and _last_word(node.slice):
            yield ast.Compare(node.slice, [ast.In()], [ast.Name("its items", ast.Load())])


class _WithNumbers(ast.NodeTransformer):
    """Puts a rank's numbers in place of the expressions that name them."""

    def __init__(self, aliases: dict[str, str], rank: int, world_size: int, gpus: int) -> None:
        self._aliases, self._rank, self._world_size, self._gpus = aliases, rank, world_size, gpus
        self.found_rank = False

    def visit(self, node: ast.AST) -> ast.AST:
        word = self._aliases.get(word := _last_word(node), word).lower()
        if _RANK.search(word):
            self.found_rank = True
            number = self._rank // self._gpus if "node" in word else self._rank
            return ast.Constant(number % self._gpus if "local" in word else number)
        if _WORLD_SIZE.search(word):
            return ast.Constant(min(self._gpus, self._world_size) if "local" in word else self._world_size)
        return self.generic_visit(node)


def kinds_of_ranks(world_size: int, gpus: int) -> tuple[int, ...]:
    """Return for each rank the first rank that meets the same conditions, such as ``rank == 3``.

    If a condition compares a rank with something unknown, each rank is a kind of its own.
    """
    nodes = _nodes()
    assigned = [(name, _last_word(value)) for node in nodes for name, value in _assignments(node)]
    aliases = {_last_word(name): word for name, word in assigned if _RANK.search(word) or _WORLD_SIZE.search(word)}
    aliases.pop("", None)
    outcomes: list[tuple[bool, ...]] = [()] * world_size
    for condition in _conditions(nodes):
        if isinstance(condition, ast.Compare) and isinstance(condition.ops[0], ast.Is | ast.IsNot):
            continue
        for rank in range(world_size):
            numbers = _WithNumbers(aliases, rank, world_size, gpus)
            arithmetic = numbers.visit(copy.deepcopy(condition))
            if not numbers.found_rank:
                break
            if (outcome := _outcome(arithmetic)) is None:
                return tuple(range(world_size))
            outcomes[rank] += (outcome,)
    return tuple(map(outcomes.index, outcomes))


def _outcome(condition: ast.AST) -> bool | None:
    """Return the truth of an expression of constants, or None if it is anything else."""
    if not all(isinstance(node, _ARITHMETIC) for node in ast.walk(condition)):
        return None
    try:
        return bool(eval(ast.unparse(condition), {}))
    except (ArithmeticError, TypeError):
        return None


def _shrinks(statement: ast.AST, name: str) -> bool:
    """Return whether a statement takes items from the container with this name, or replaces it."""
    match statement:
        case ast.Delete(targets=targets) | ast.Assign(targets=targets):
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            is_del = isinstance(statement, ast.Delete)
            return any(_last_word(part.value if is_del and hasattr(part, "value") else part) == name for part in parts)
        case ast.Call(func=ast.Attribute(value=container, attr=method)):
            return method in _SHRINKING and _last_word(container) == name
    return False


def most_items(name: str, value_of: Callable[[str], object], items_per_step: int) -> int:
    """Return the length at which the source cuts back the container with this name, or 0 if it shows none.

    That is the largest number in ``if len(name) > 100`` or ``if step % 100 == 0`` around a statement that shrinks it,
    or in ``name = name[-100:]``. ``value_of`` gives the value of a variable or attribute, by its last word.
    """
    bounds = [0]
    for node in _nodes():
        limit: ast.AST | None = None
        if isinstance(node, ast.If | ast.While):
            inner = (part for statement in node.body for part in ast.walk(statement))
            is_guard = isinstance(node.test, ast.Compare | ast.BoolOp | ast.UnaryOp)
            limit = node.test if is_guard and any(_shrinks(part, name) for part in inner) else None
        elif _shrinks(node, name) and any(isinstance(part, ast.Slice) for part in ast.walk(node)):
            limit = node
        parts = list(ast.walk(limit)) if limit else []
        values = (part.value if isinstance(part, ast.Constant) else value_of(_last_word(part)) for part in parts)
        largest = max((value for value in values if type(value) is int), default=0)
        if any(_last_word(part) == name for part in parts):
            bounds.append(largest)
        elif any(isinstance(part, ast.Mod) for part in parts):
            bounds.append(largest * items_per_step)
    return max(bounds)
