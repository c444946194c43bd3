"""Walks nested arguments and outputs, naming each place as the user would index it."""

import copy
import dataclasses
from collections import UserDict, UserList
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import torch

MAX_DEPTH = 64

Key = int | str | Any
Step = tuple[str, Key, Any]  # the text that indexes a child, its key, the child

_ATOMS = (torch.Tensor, str, bytes, int, float, type(None), Enum, ModuleType)


class Attribute(str):
    """A key that is reached with a dot."""


def children(value: Any) -> list[Step]:
    """The parts of a container, or the public fields of a plain object."""
    if isinstance(value, _ATOMS):
        return []
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", index, item) for index, (name, item) in enumerate(zip(value._fields, value, strict=True))]
    if isinstance(value, tuple | list | UserList):
        return [(f"[{index}]", index, item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", key, item) for key, item in value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    elif callable(value):
        names = []
    else:
        names = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
    return [(f".{name}", Attribute(name), getattr(value, name)) for name in names]


def is_container(value: Any) -> bool:
    """Whether torch's scatter looks inside it."""
    return isinstance(value, tuple | list | dict)


def walk(value: Any, path: str, _above: tuple[int, ...] = (), _in_object: bool = False) -> Iterator[tuple[str, Any]]:
    """Every node with its path, parents first."""
    # Objects often link back to their owner, and torch never follows them. In plain containers it would loop.
    if id(value) in _above:
        if _in_object:
            return
        raise ValueError(f"{path} contains itself, so it cannot be split or joined")
    if len(_above) > MAX_DEPTH:
        if _in_object:
            return
        raise ValueError(f"{path:.60}... is nested more than {MAX_DEPTH} levels deep")
    yield path, value
    in_object = _in_object or not is_container(value)
    for text, _, child in children(value):
        yield from walk(child, path + text, (*_above, id(value)), in_object)


def tensors(value: Any, path: str) -> dict[str, torch.Tensor]:
    return {place: node for place, node in walk(value, path) if isinstance(node, torch.Tensor)}


def call_tensors(args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
    return tensors(args, "args") | tensors(kwargs, "kwargs")


def rebuilt(value: Any, changes: dict[Key, Any]) -> Any:
    """A shallow copy of ``value`` with some children replaced."""
    if isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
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


def mapped(value: Any, path: str, change: Callable[[str, Any], Any], _above: tuple[int, ...] = ()) -> Any:
    """``value`` with ``change(path, node)`` applied from the top down. What is left unchanged is not copied."""
    if id(value) in _above or len(_above) > MAX_DEPTH:
        return value
    if (changed := change(path, value)) is not value:
        return changed
    above = (*_above, id(value))
    parts = [(key, child, mapped(child, path + text, change, above)) for text, key, child in children(value)]
    changes = {key: new for key, old, new in parts if new is not old}
    return rebuilt(value, changes) if changes else value


def is_within(path: str, parent: str) -> bool:
    return path == parent or path.startswith((parent + "[", parent + "."))


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
