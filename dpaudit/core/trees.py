"""Walks and rebuilds nested arguments and outputs, like a pytree that also looks inside plain objects."""

import copy
import dataclasses
import inspect
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from itertools import islice
from types import ModuleType
from typing import Any

import torch

from dpaudit.core.paths import ARGS, KWARGS, Attribute, KeyPath, root

MAX_DEPTH = 64
MAX_NODES = 200_000
# An object may link to anything, a logger or a vocabulary included, so it is searched only this far.
_OBJECT_DEPTH, _OBJECT_WIDTH = 6, 4096
_LONG = 1024  # a longer sequence that starts with a number is taken to hold only numbers, as a sampler's does

Child = tuple[Any, Any]  # its key, and the child

_ATOMS = (torch.Tensor, str, bytes, int, float, type(None), Enum, ModuleType)


def children(value: Any) -> list[Child]:
    """Return (key, child) for the entries of a container, or the fields of a plain object."""
    if isinstance(value, _ATOMS):
        return []
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(map(Attribute, value._fields), value, strict=True))
    if isinstance(value, tuple | list | UserList | deque):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    elif isinstance(value, torch.nn.Module | type) or inspect.isroutine(value):  # code, and no data
        names = []
    else:
        slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
        names = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("__")]
    return [(Attribute(name), getattr(value, name)) for name in names]


def is_container(value: Any) -> bool:
    """Return whether torch's scatter looks inside the value."""
    return isinstance(value, tuple | list | dict)


def _descend(value: Any, ancestor_ids: tuple[int, ...], levels_left: int | None) -> tuple[list[Child], int | None]:
    """Return the children to visit, and the levels left for them. Only below an object are levels limited."""
    if levels_left is None and not is_container(value):
        levels_left = _OBJECT_DEPTH
    if levels_left is None:
        return children(value), None
    # Objects often link back to their owner, and torch never follows them.
    to_visit = children(value) if levels_left and id(value) not in ancestor_ids else []
    return to_visit if len(to_visit) <= _OBJECT_WIDTH else [], levels_left - 1


def _walk(
    value: Any, path: KeyPath, ancestor_ids: tuple[int, ...], levels_left: int | None
) -> Iterator[tuple[KeyPath, Any]]:
    if levels_left is None and id(value) in ancestor_ids:
        raise ValueError(f"{path} contains itself, so it cannot be split or joined")
    if levels_left is None and len(ancestor_ids) > MAX_DEPTH:
        raise ValueError(f"{path!s:.60}... is nested more than {MAX_DEPTH} levels deep")
    yield path, value
    to_visit, levels_left = _descend(value, ancestor_ids, levels_left)
    for key, child in to_visit:
        yield from _walk(child, path / key, (*ancestor_ids, id(value)), levels_left)


def walk(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield every node with its path, parents first. Raises ValueError for a cyclic or huge nesting."""
    for count, entry in enumerate(_walk(value, path, (), None)):
        if count > MAX_NODES:
            raise ValueError(f"{path} has more than {MAX_NODES:,} parts")
        yield entry


def inside(value: Any) -> Iterator[tuple[KeyPath, Any]]:
    """Walk a value that torch never sees. What is too deep or too large is left out, and raises no error."""
    return islice(_walk(value, root(), (), 2 * _OBJECT_DEPTH), MAX_NODES)


def tensors(value: Any, path: KeyPath) -> dict[KeyPath, torch.Tensor]:
    """Return the tensors in a value, by path."""
    return {node_path: node for node_path, node in walk(value, path) if isinstance(node, torch.Tensor)}


def call_tensors(args: Any, kwargs: Any) -> dict[KeyPath, torch.Tensor]:
    """Return the tensors among a call's arguments, by path."""
    return tensors(args, ARGS) | tensors(kwargs, KWARGS)


def rebuilt(value: Any, changes: dict[Any, Any]) -> Any:
    """Return a shallow copy of ``value`` with some children replaced."""
    if isinstance(value, tuple):
        items = [changes.get(key, item) for key, item in children(value)]
        return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return {**value, **changes}
    duplicate = _shallow_copy(value)
    for key, item in changes.items():
        if isinstance(key, Attribute):
            object.__setattr__(duplicate, key, item)
        else:
            duplicate[key] = item
    return duplicate


def _shallow_copy(value: Any) -> Any:
    """Return a copy whose children can be replaced, also of a dict whose keys read as attributes."""
    try:
        duplicate = copy.copy(value)
    except (KeyError, TypeError):  # copy has asked such a dict's __getattr__ for __getstate__ or __setstate__
        if not isinstance(value, dict):
            raise
        duplicate = type(value)(value)
    if isinstance(value, UserDict | UserList):
        duplicate.data = copy.copy(value.data)
    elif getattr(value, "__dict__", None) is value:
        object.__setattr__(duplicate, "__dict__", duplicate)
    return duplicate


def mapped(value: Any, path: KeyPath, change: Callable[[KeyPath, Any], Any]) -> Any:
    """Return ``value`` with ``change(path, node)`` applied from the top down. What is unchanged is not copied."""

    def visit(node: Any, node_path: KeyPath, ancestor_ids: tuple[int, ...], levels_left: int | None) -> Any:
        if (changed := change(node_path, node)) is not node:
            return changed
        to_visit, levels_left = _descend(node, ancestor_ids, levels_left)
        parts = [
            (key, child, visit(child, node_path / key, (*ancestor_ids, id(node)), levels_left))
            for key, child in to_visit
        ]
        changes = {key: new for key, old, new in parts if new is not old}
        return rebuilt(node, changes) if changes else node

    return visit(value, path, (), None)


def dtype_name(tensor: torch.Tensor) -> str:
    """Return the dtype as the report shows it, such as ``float32``."""
    return str(tensor.dtype).removeprefix("torch.")


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among an operation's arguments or results. For speed, only sequences are opened."""
    collected = []
    for value in values:
        if isinstance(value, torch.Tensor):
            collected.append(value)
        elif isinstance(value, (tuple, list)) and (len(value) <= _LONG or not isinstance(value[0], int | float)):
            collected += tensors_in(value)
    return collected
