"""Tells whether the code that an exception has cut off could have trained or evaluated a model.

That code cannot be run, so its names are looked up in the traceback's frames, and followed to what they hold.
"""

import ast
import inspect
import linecache
import os
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from dpaudit.core import frames

_MOST_STEPS = 5  # from a name to a model; Lightning's loops need four
_MOST_ITEMS = 100  # of a container, that are looked at
_LOOPS = ast.For | ast.AsyncFor | ast.While
_STARTS_A_PROGRAM = (os.system, subprocess.Popen, subprocess.run, subprocess.call, subprocess.check_call)
_UNKNOWN = object()  # stands for code that cannot be read


def cuts_off_model_code(error: BaseException) -> bool:
    """Return whether the code that would have run without this exception can reach a model or a data loader."""
    places = {(frame.f_code, line): frame for frame, line in traceback.walk_tb(error.__traceback__)}  # without repeats
    values = (value for (_, line), frame in places.items() for value in _values_used_later(frame, line))
    try:
        return _leads_to_model(values)
    except Exception:  # the script's objects can raise anything when they are looked at
        return True


def _values_used_later(frame: FrameType, line: int) -> Iterator[Any]:
    """Yield what a frame's remaining code names. Of a library only the open loops count, as a trainer's epochs do."""
    owner = frames.code_owner(file := frame.f_code.co_filename)
    if owner not in (frames.USER, frames.LIBRARY):
        return
    if not (source := "".join(linecache.getlines(file))):
        if owner == frames.USER and not file.startswith("<"):
            yield _UNKNOWN
        return
    loops, later = _code_after(ast.parse(source), line)
    variables = frame.f_globals | dict(frames.variables(frame))
    for statement in loops + later if owner == frames.USER else loops:
        yield from _named_values(statement, variables, owner == frames.USER)


def _code_after(tree: ast.Module, line: int) -> tuple[list[ast.AST], list[ast.AST]]:
    """Return the loops around a line, and the statements that follow it, both within its function."""
    loops: list[ast.AST] = []
    later: list[ast.AST] = []
    node: Any = tree
    while True:
        blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody", "handlers", "cases")]
        inner = [(block, child) for block in blocks for child in block if _holds_line(child, line)]
        if not inner:  # a simple statement, or the first line of a compound one
            return loops, later + [child for block in blocks for child in block]
        block, child = inner[0]  # the first of several statements on one line
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            loops, later = [], []
        elif isinstance(node, ast.Try) and block is node.body:
            later += node.orelse
        later += [sibling for sibling in block[block.index(child) + 1 :] if isinstance(sibling, ast.stmt)]
        if isinstance(node := child, _LOOPS):
            loops.append(node)


def _holds_line(node: ast.AST, line: int) -> bool:
    return any(getattr(part, "lineno", 0) <= line <= getattr(part, "end_lineno", 0) for part in ast.walk(node))


def _named_values(node: ast.AST, variables: dict[str, Any], is_users: bool) -> Iterator[Any]:
    """Yield the value of each dotted name in a piece of code."""
    if isinstance(node, ast.Import | ast.ImportFrom) and is_users:
        modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        if any(name.partition(".")[0] not in sys.stdlib_module_names for name in modules):
            yield _UNKNOWN
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        value = variables.get(node.id)
        for name in attributes:
            if _is_model_or_loader(value) or (member := _member(value, name)) is None:
                break
            value = member
        yield value
    for child in ast.iter_child_nodes(node):
        yield from _named_values(child, variables, is_users)


def _member(value: Any, name: str) -> Any:
    """Return an attribute, or None, without running any of the object's code. A property gives its method."""
    member = inspect.getattr_static(value, name, None)
    member = member.fget if isinstance(member, property) else member
    if isinstance(member, FunctionType) and not isinstance(value, ModuleType | type):
        return MethodType(member, value)
    return member


def _leads_to_model(values: Iterable[Any]) -> bool:
    queue, seen = deque((value, 0) for value in values), {}
    while queue:
        value, steps = queue.popleft()
        key = (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)
        if key in seen:
            continue
        seen[key] = value  # keeps its id in use
        if value is _UNKNOWN or _is_model_or_loader(value) or any(value is start for start in _STARTS_A_PROGRAM):
            return True
        if steps < _MOST_STEPS:
            is_call = isinstance(value, FunctionType | MethodType)  # calls are followed to any depth
            queue += ((part, steps if is_call else steps + 1) for part in _parts(value))
    return False


def _parts(value: Any) -> list[Any]:
    """Return what code can reach through a value. Libraries' functions are followed only within their object."""
    if isinstance(value, MethodType) and isinstance(function := inspect.unwrap(value.__func__), FunctionType):
        return [function, *(_member(value.__self__, name) for name in _names_in(function.__code__))]
    if isinstance(value, FunctionType):
        if not _is_users(value.__code__.co_filename):
            return [getattr(value, "__wrapped__", None)]
        names = _names_in(value.__code__)
        used = [value.__globals__.get(name) for name in names]
        members = used
        for _ in range(_MOST_STEPS):  # as in torch.utils.data.DataLoader
            modules = {module for module in members if isinstance(module, ModuleType)}
            members = [vars(module).get(name) for module in modules for name in names]
            used = used + members
        return [*used, *(value.__defaults__ or ()), *(cell.cell_contents for cell in value.__closure__ or ())]
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, type):
        is_users = _is_users(getattr(sys.modules.get(value.__module__), "__file__", None) or os.__file__)
        return [*vars(value).values(), *value.__bases__] if is_users else []
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value)[:_MOST_ITEMS]
    return [type(value), *getattr(value, "__dict__", {}).values()]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_users(file: str) -> bool:
    return frames.code_owner(file) == frames.USER


def _is_model_or_loader(value: Any) -> bool:
    torch = sys.modules["torch"]  # a process joins its job by importing it
    value_class = value if isinstance(value, type) else type(value)
    return issubclass(value_class, (torch.nn.Module, torch.utils.data.DataLoader))
