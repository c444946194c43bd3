"""The Python state that a forward can reach: what it changed there, and how to put it back."""

import functools
import operator
import random
import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dpaudit.core import frames, trees
from dpaudit.core.batch import is_array
from dpaudit.core.torch_private.modules import REGISTRIES

_MAX_DEPTH = 8  # of objects below a module
_MAX_ITEMS = 4096  # longer containers are saved, but not searched
_ATOMS = (str, bytes, int, float, bool, type(None), ModuleType, torch.dtype, torch.device)
_PLAIN_OBJECTS = (SimpleNamespace, Namespace, UserDict, UserList)
_MISSING: Any = object()


@dataclass(slots=True)
class Holder:
    """One mutable object, seen as a dict of slots. A list, set or array is a single slot."""

    name: str
    target: Any
    attributes: bool = False  # its slots read as attributes
    per_replica: bool = False  # each replica gets a copy of it, which is then thrown away
    outside: bool = False  # a global, a class attribute or a closure's variable
    only: tuple[str, ...] | None = None

    def read(self) -> dict[Any, Any]:
        target = self.target
        if self.only is not None:
            return {key: target[key] for key in self.only if key in target}
        if isinstance(target, dict):
            return dict(target) if target else {}
        return {None: target.copy() if isinstance(target, np.ndarray) else list(target)}

    def when_empty(self) -> dict[Any, Any]:
        return {} if isinstance(self.target, dict) else {None: []}

    def changed_keys(self, saved: dict[Any, Any]) -> list[Any]:
        target = self.target
        if isinstance(target, np.ndarray):
            return [] if target.tobytes() == saved[None].tobytes() else [None]
        if not isinstance(target, dict):
            return [] if _identical(target, saved[None]) else [None]
        if self.only is None and _identical(target.values(), saved.values()) and target.keys() == saved.keys():
            return []
        now = self.read()
        return [key for key in {**saved, **now} if now.get(key, _MISSING) is not saved.get(key, _MISSING)]

    def write(self, saved: dict[Any, Any]) -> None:
        target = self.target
        if isinstance(target, np.ndarray):
            target[...] = saved[None]
        elif isinstance(target, dict):
            for key in [key for key in self.only or target if key in target and key not in saved]:
                del target[key]
            # Counter.update would add, and an OrderedDict must be told of new keys.
            (OrderedDict.update if isinstance(target, OrderedDict) else dict.update)(target, saved)
        else:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(saved[None])

    def slot_name(self, key: Any) -> str:
        if key is None and not isinstance(self.target, dict):
            return self.name
        return f"{self.name}.{key}".lstrip(".") if self.attributes else f"{self.name}[{key!r}]"


def _identical(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


@dataclass(frozen=True)
class Change:
    holder: Holder
    key: Any
    value: Any


def is_scripted(model: nn.Module) -> bool:
    """A snapshot cannot put back the state of such a model, nor that of a lazy one. They are run as copies."""
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


class State(NamedTuple):
    slots: list[dict[Any, Any]]  # for each holder
    contents: list[Any]


class Snapshot:
    def __init__(self, model: nn.Module, arguments: Iterable[tuple[str, Any]]) -> None:
        self.holders: list[Holder] = []
        self.tensors: dict[str, torch.Tensor] = {}  # those that are neither parameter nor buffer
        self.generators: list[Any] = []
        # Each module has a dozen empty registries of hooks. One gets a holder only once something is put into it.
        self._empty: list[Any] = []
        self._seen: set[int] = set()
        self._modules = modules = dict(model.named_modules())
        self._packages = {type(module).__module__.partition(".")[0] for module in modules.values()} - {"torch"}
        self._seen |= {id(module) for module in modules.values()}
        self._queue: deque[tuple[str, Any, int, bool]] = deque()
        for name, module in modules.items():
            self._add_module(name, module, 0, outside=False, per_replica=True)
        self._queue += [(name, value, 0, False) for name, value in arguments]
        while self._queue:
            self._visit(*self._queue.popleft())
        is_whole_dict = [isinstance(holder.target, dict) and holder.only is None for holder in self.holders]
        self._dicts = [holder.target for holder, is_dict in zip(self.holders, is_whole_dict, strict=True) if is_dict]
        self._others = [at for at, is_dict in enumerate(is_whole_dict) if not is_dict]
        self.saved = self.read()

    def read(self) -> State:
        return State([holder.read() for holder in self.holders], self._contents())

    def _contents(self) -> list[Any]:
        """All keys and values in one list, so that the usual case of no change is told without a loop in Python."""
        return [*chain.from_iterable(self._dicts), *chain.from_iterable(map(dict.values, self._dicts))]

    def _changed(self, since: State) -> Iterator[tuple[Holder, dict[Any, Any], list[Change]]]:
        if any(self._empty):
            self._hold_filled()
        dicts_are_intact = _identical(self._contents(), since.contents)
        for at in self._others if dicts_are_intact else range(len(self.holders)):
            holder = self.holders[at]
            saved = since.slots[at] if at < len(since.slots) else holder.when_empty()
            if (saved or len(holder.target)) and (keys := holder.changed_keys(saved)):
                now = holder.read()
                changes = [Change(holder, key, now.get(key)) for key in keys]
                # Outside the model, only stored tensors are its state. The rest is logging, which simply repeats.
                if not holder.outside or any(_holds_data(change.value) for change in changes):
                    yield holder, saved, changes

    def _hold_filled(self) -> None:
        filled = {id(registry) for registry in self._empty if registry}
        self._empty = [registry for registry in self._empty if not registry]
        for name, module in self._modules.items():
            for key, value in vars(module).items():
                if id(value) in filled:
                    self._others.append(len(self.holders))
                    self.holders.append(Holder(f"{name}.{key}".lstrip("."), value))

    def changes(self) -> dict[str, Change]:
        found = (change for _, _, changes in self._changed(self.saved) for change in changes)
        return {change.holder.slot_name(change.key): change for change in found}

    def restore(self, per_replica_only: bool = False) -> dict[str, Change]:
        """Undo the changes, and return them."""
        undone: dict[str, Change] = {}
        for holder, saved, changes in self._changed(self.saved):
            if holder.per_replica or not per_replica_only:
                undone |= {holder.slot_name(change.key): change for change in changes}
                holder.write(saved)
        return undone

    def reset_to(self, state: State) -> None:
        """Go back to an earlier state, from before the modules were prepared."""
        for holder, saved in zip(self.holders, state.slots, strict=False):
            if holder.per_replica and (saved or holder.target):
                holder.write(saved)
        self.saved = state
        self.restore()

    def _add(self, holder: Holder, depth: int) -> None:
        self.holders.append(holder)
        target = holder.target
        if not 0 < len(target) <= _MAX_ITEMS:
            return
        if isinstance(target, dict):
            slots = holder.read().items()
            children = [(holder.slot_name(key), value) for key, value in slots if type(value) not in _ATOMS]
        else:
            children = [(f"{holder.name}[{index}]", value) for index, value in enumerate(target)]
        self._queue += [(name, value, depth + 1, holder.outside) for name, value in children]

    def _add_module(self, name: str, module: nn.Module, depth: int, outside: bool, per_replica: bool) -> None:
        attributes = vars(module)
        self.holders.append(Holder(name, attributes, True, per_replica, outside))
        prefix = f"{name}." if name else ""
        for key, value in attributes.items():
            if per_replica and key in REGISTRIES:
                self.holders += [Holder(name, value, True, True)] if isinstance(value, dict) else []
            elif type(value) in (OrderedDict, set) and not value and per_replica:
                self._empty.append(value)
            elif type(value) not in _ATOMS:
                self._queue.append((prefix + key, value, depth + 1, outside))
        self._queue.append((type(module).__name__, type(module), depth, True))

    def _visit(self, name: str, value: Any, depth: int, outside: bool) -> None:
        if id(value) in self._seen or depth > _MAX_DEPTH or isinstance(value, _ATOMS):
            return
        self._seen.add(id(value))
        if isinstance(value, dict | list | set | deque):
            self._add(Holder(name, value, outside=outside), depth)
        elif isinstance(value, torch.Tensor):
            self.tensors[name] = value
        elif isinstance(value, tuple):
            self._queue += [(f"{name}[{at}]", item, depth + 1, outside) for at, item in enumerate(value[:_MAX_ITEMS])]
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= 2**24:
                self.holders.append(Holder(name, value, outside=outside))
        elif isinstance(value, torch.Generator | random.Random | np.random.RandomState | np.random.Generator):
            self.generators.append(value)
        elif isinstance(value, nn.Module):
            self._add_module(name, value, depth, outside, per_replica=False)
        elif isinstance(value, MethodType):
            self._queue += [(name, value.__self__, depth, outside), (name, value.__func__, depth, outside)]
        elif isinstance(value, functools.partial):
            self._queue += [(name, part, depth, outside) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, type):
            self._add_class(value, depth)
        elif hasattr(value, "__dict__") and self._belongs_to_model(type(value)):
            self._add(Holder(name, vars(value), attributes=True, outside=outside), depth)
            self._queue.append((name, type(value), depth, True))
        else:
            fields = getattr(value, "__dict__", {}).items()
            self._queue += [(f"{name}.{key}", t, depth, outside) for key, t in fields if isinstance(t, torch.Tensor)]

    def _belongs_to_model(self, kind: type) -> bool:
        """Loggers, writers and the like have threads and state of their own, which are not ours to reset."""
        return (
            issubclass(kind, _PLAIN_OBJECTS) or kind.__module__.partition(".")[0] in self._packages or _is_users(kind)
        )

    def _add_class(self, kind: type, depth: int) -> None:
        for base in filter(_is_users, kind.__mro__):
            members = [(key, value) for key, value in vars(base).items() if key == "__call__" or key[:2] != "__"]
            self._queue += [(f"{base.__name__}.{key}", value, depth + 1, True) for key, value in members]

    def _add_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        if wrapped := getattr(function, "__wrapped__", None):
            self._queue.append((function.__name__, wrapped, depth, True))
        if frames.code_owner(code.co_filename) != frames.USER:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                self._queue.append((name, cell.cell_contents, depth + 1, True))
        self._queue.append((function.__name__, function.__defaults__, depth, True))
        names = tuple(name for name in _names_in(code) if name in function.__globals__)
        if names:
            self._add(Holder("", function.__globals__, attributes=True, outside=True, only=names), depth)


def _holds_data(value: Any) -> bool:
    return any(is_array(node) for _, node in trees.inside(value))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_users(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is None or frames.code_owner(file) == frames.USER
