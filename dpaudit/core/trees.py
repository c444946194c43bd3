"""Walks nested arguments and outputs, naming each place as the user would index it."""

import copy
import dataclasses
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
    """The parts of a container, or the fields of a plain object."""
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
    elif callable(value):
        names = []
    else:
        slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
        names = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("__")]
    return [(Attribute(name), getattr(value, name)) for name in names]


def is_container(value: Any) -> bool:
    """Whether torch's scatter looks inside it."""
    return isinstance(value, tuple | list | dict)


def _descend(value: Any, above: tuple[int, ...], room: int | None) -> tuple[list[Child], int | None]:
    """The children to visit. ``room`` is the number of levels left below an object, or None outside any."""
    if room is None and not is_container(value):
        room = _OBJECT_DEPTH
    if room is None:
        return children(value), None
    # Objects often link back to their owner, and torch never follows them.
    steps = children(value) if room and id(value) not in above else []
    return steps if len(steps) <= _OBJECT_WIDTH else [], room - 1


def _walk(value: Any, path: KeyPath, above: tuple[int, ...], room: int | None) -> Iterator[tuple[KeyPath, Any]]:
    if room is None and id(value) in above:
        raise ValueError(f"{path} contains itself, so it cannot be split or joined")
    if room is None and len(above) > MAX_DEPTH:
        raise ValueError(f"{path!s:.60}... is nested more than {MAX_DEPTH} levels deep")
    yield path, value
    steps, room = _descend(value, above, room)
    for key, child in steps:
        yield from _walk(child, path / key, (*above, id(value)), room)


def walk(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Every node of an argument or output with its path, parents first."""
    for count, found in enumerate(_walk(value, path, (), None)):
        if count > MAX_NODES:
            raise ValueError(f"{path} has more than {MAX_NODES:,} parts")
        yield found


def inside(value: Any) -> Iterator[tuple[KeyPath, Any]]:
    """As ``walk``, for a value that torch never sees: what is too deep or too large is left out."""
    return islice(_walk(value, root(), (), 2 * _OBJECT_DEPTH), MAX_NODES)


def tensors(value: Any, path: KeyPath) -> dict[KeyPath, torch.Tensor]:
    return {place: node for place, node in walk(value, path) if isinstance(node, torch.Tensor)}


def call_tensors(args: Any, kwargs: Any) -> dict[KeyPath, torch.Tensor]:
    return tensors(args, ARGS) | tensors(kwargs, KWARGS)


def rebuilt(value: Any, changes: dict[Any, Any]) -> Any:
    """A shallow copy of ``value`` with some children replaced."""
    if isinstance(value, tuple):
        items = [changes.get(key, item) for key, item in children(value)]
        return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return {**value, **changes}
    twin = copy.copy(value)
    if isinstance(value, UserDict | UserList):
        twin.data = copy.copy(value.data)
    for key, item in changes.items():
        if isinstance(key, Attribute):
            object.__setattr__(twin, key, item)
        else:
            twin[key] = item
    return twin


def mapped(value: Any, path: KeyPath, change: Callable[[KeyPath, Any], Any]) -> Any:
    """``value`` with ``change(path, node)`` applied from the top down. What is left unchanged is not copied."""

    def visit(node: Any, place: KeyPath, above: tuple[int, ...], room: int | None) -> Any:
        if (changed := change(place, node)) is not node:
            return changed
        steps, room = _descend(node, above, room)
        parts = [(key, child, visit(child, place / key, (*above, id(node)), room)) for key, child in steps]
        changes = {key: new for key, old, new in parts if new is not old}
        return rebuilt(node, changes) if changes else node

    return visit(value, path, (), None)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operation's arguments or results. This is the hot path, so only sequences are opened."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)) and (len(value) <= _LONG or not isinstance(value[0], int | float)):
            found += tensors_in(value)
    return found
