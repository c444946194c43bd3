"""Finds the Python state that a forward can reach: from the modules, the arguments, and the code that they name.

Where a package is installed plays no part. torch, numpy and the standard library are taken to keep no state of the
model's in their globals.
"""

import functools
import io
import queue
import random
import socket
import sys
import threading
from argparse import Namespace
from array import array
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from itertools import count
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import nn

from dpaudit.core.torch_private.modules import REGISTRIES, registries
from dpaudit.sandbox.holders import ArrayHolder, ClassHolder, Holder, IndexHolder, ItemsHolder, SlotsHolder

_MAX_DEPTH = 8  # of objects below a module
_MAX_OBJECTS = 100_000  # the nearest ones; the rest are not searched
_ATOMS = {str, bytes, int, float, bool, complex, type(None), torch.dtype, torch.device}
_PLAIN_OBJECTS = (
    SimpleNamespace,
    Namespace,
    UserDict,
    UserList,
    ChainMap,
    WeakKeyDictionary,
    WeakValueDictionary,
    WeakSet,
)
_CONTAINERS = (dict, list, set, deque, tuple, torch.Tensor)
_CACHED_FUNCTION = type(functools.cache(len))
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_STATELESS_PACKAGES = {"torch", "numpy", "dpaudit", *sys.stdlib_module_names} - {"__main__"}
# An object that holds one of these, as loggers and loaders do, is shared with the world outside the forward.
_SHARED_RESOURCES = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Thread,
    queue.Queue,
    io.IOBase,
    socket.socket,
)
_CALLED_IMPLICITLY = {
    "forward",
    "backward",
    "__call__",
    "__getitem__",
    "__setitem__",
    "__next__",
    "__enter__",
    "__exit__",
}


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_iterator(cls: type) -> bool:
    return (
        hasattr(cls, "__next__") and _package(cls.__module__) in _STATELESS_PACKAGES and not issubclass(cls, io.IOBase)
    )


def _fields_of(value: Any) -> Any:
    lookup = threading.local if issubclass(type(value), threading.local) else object
    try:
        return lookup.__getattribute__(value, "__dict__")  # past any __getattr__, which might do anything
    except AttributeError:
        return None


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """Return the global and attribute names that the code uses, nested functions included."""
    return frozenset(code.co_names).union(
        *(_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    )


class Reach:
    """A breadth-first search from the modules and ``others``, which collects holders, tensors and generators."""

    def __init__(self, modules: dict[str, nn.Module], others: Iterable[tuple[str, Any]]) -> None:
        self.holders: list[Holder] = []
        self.tensors: dict[str, torch.Tensor] = {}  # those that are neither parameter nor buffer
        self.generators: list[Any] = []
        self.other_modules: list[nn.Module] = []  # that are not registered in the model
        self.cached_functions: list[Any] = []
        self.iterators: list[tuple[Holder, Any]] = []  # each with its key there
        # Each module has a dozen empty registries of hooks. One gets a holder only once something is put into it.
        self.empty: list[Any] = []
        self._modules = modules
        self._packages = {_package(type(module).__module__) for module in modules.values()} | {"__main__"}
        self._seen = set(map(id, modules.values()))
        self._queue: deque[tuple[str, Any, int, bool]] = deque()
        self._names = set(_CALLED_IMPLICITLY)  # that the code found so far uses
        self._if_named: list[tuple[Holder, dict[str, Any], int]] = []  # slots that are followed only if code names them
        self._globals: dict[int, Holder] = {}
        self._namesakes: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
        for name, module in modules.items():
            self._add_module(name, module, 0, outside=False, per_replica=True)
        self._queue += [(name, value, 0, False) for name, value in others]
        while self._queue and len(self._seen) < _MAX_OBJECTS:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._follow_names()
        self.is_complete = not self._queue

    def _follow_names(self) -> None:
        """Queue the postponed slots whose names occur in the code found so far."""
        for holder, slots, depth in self._if_named:
            if named := slots.keys() & self._names:
                if holder.only is not None and type(holder) is Holder:
                    holder.only |= named
                self._follow(holder, {key: slots.pop(key) for key in sorted(named)}, depth)

    def _follow(self, holder: Holder, slots: dict[Any, Any], depth: int) -> None:
        """Queue the slots' values, and note the iterators among them."""
        if _ATOMS.issuperset(map(type, slots.values())):
            return
        for key, value in slots.items():
            if type(value) in _ATOMS:
                continue
            if _is_iterator(type(value)):
                self.iterators.append((holder, key))
            else:
                self._queue.append((holder.slot_name(key), value, depth + 1, holder.outside))

    def _add(self, holder: Holder, depth: int, if_named: bool = False) -> None:
        """Keep a holder, and follow its slots now or, with ``if_named``, once some code names them."""
        self.holders.append(holder)
        if if_named:
            self._if_named.append((holder, holder.read(), depth))
        else:
            self._follow(holder, holder.read(), depth)

    def _add_items(self, name: str, items: Any, depth: int, outside: bool) -> None:
        if not _ATOMS.issuperset(map(type, items)):
            numbered = zip(range(_MAX_OBJECTS), items, strict=False)
            self._queue += [(f"{name}[{index}]", item, depth + 1, outside) for index, item in numbered]

    def _add_module(self, name: str, module: nn.Module, depth: int, outside: bool, per_replica: bool) -> None:
        self.holders.append(holder := Holder(name, vars(module), True, per_replica, outside))
        rest = {}
        for key, value in vars(module).items():
            if per_replica and key in REGISTRIES:
                if isinstance(value, dict):
                    self.holders.append(Holder(name, value, attributes=True, per_replica=True))
            elif per_replica and type(value) in (OrderedDict, set) and not value:
                self.empty.append(value)
            else:
                rest[key] = value
        self._follow(holder, rest, depth)
        self._queue.append(("", type(module), depth, True))

    def _visit(self, name: str, value: Any, depth: int, outside: bool) -> None:
        """Search one object, in the way that its type needs."""
        cls = type(value)  # isinstance would ask a lazy proxy for its class, and so wake it
        if id(value) in self._seen or depth > _MAX_DEPTH or cls in _ATOMS:
            return
        self._seen.add(id(value))
        if issubclass(cls, _CONTAINERS) and (fields := _fields_of(value)) is not None and fields is not value:
            self._add(Holder(name, fields, attributes=True, outside=outside), depth, if_named=True)
        if issubclass(cls, dict):
            self._add(Holder(name, value, outside=outside), depth)
        elif issubclass(cls, list | set | deque | bytearray | array):
            self.holders.append(ItemsHolder(name, value, outside=outside))
            self._add_items(name, value, depth, outside)
            if cls is list and any(map(_is_iterator, set(map(type, value)))):
                holder = self.holders[-1] = IndexHolder(name, value, outside=outside)
                self._follow(holder, holder.read(), depth)
        elif issubclass(cls, tuple):
            self._add_items(name, value, depth, outside)
        elif issubclass(cls, torch.Tensor):
            self._add_tensor(name, value)
        elif issubclass(cls, np.ndarray):
            if value.flags.writeable:
                self.holders.append(ArrayHolder(name, value, outside=outside))
        elif issubclass(cls, _GENERATORS):
            self.generators.append(value)
        elif issubclass(cls, nn.Module):
            self.other_modules.append(value)
            self._add_module(name, value, depth, outside, per_replica=False)
        elif issubclass(cls, type):
            self._add_class(value, depth)
        elif issubclass(cls, ModuleType):
            if _package(vars(value).get("__name__")) not in _STATELESS_PACKAGES:
                self._add_globals(vars(value), depth)
        elif cls is FunctionType:
            self._add_function(value, depth)
        elif cls is _CACHED_FUNCTION:
            self.cached_functions.append(value)
            self._queue.append((name, value.__wrapped__, depth, True))
        elif issubclass(cls, threading.local):
            self._add(Holder(name, _fields_of(value), attributes=True, outside=outside, per_thread=True), depth)
        elif parts := _parts_of_callable(value):
            self._queue += [(name, part, depth, outside) for part in parts]
        else:
            self._add_object(name, value, depth, outside)

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        """Keep a tensor under a name that no other has. Closures of one function, for instance, use the same names."""
        path, _, key = name.rpartition(".")
        of_module = registries(self._modules[path]) if path in self._modules else ()
        if name in self.tensors or any(key in registry and registry[key] is not tensor for registry in of_module):
            name = f"{name}#{next(self._namesakes[name])}"
        self.tensors[name] = tensor

    def _add_object(self, name: str, value: Any, depth: int, outside: bool) -> None:
        """Search an instance of any other class. Of a logger, a loader or the like, only the tensors are taken."""
        cls, package = type(value), _package(type(value).__module__)
        if (fields := _fields_of(value)) is None:
            fields = {}
        is_models_data = issubclass(cls, _PLAIN_OBJECTS) or is_dataclass(cls) or package in self._packages - {"torch"}
        is_closed = package in _STATELESS_PACKAGES - {"torch"} or any(
            issubclass(type(attribute), _SHARED_RESOURCES) for attribute in dict(fields).values()
        )
        if is_closed and not is_models_data:
            tensors = ((key, field) for key, field in fields.items() if issubclass(type(field), torch.Tensor))
            self._queue += [(f"{name}.{key}", tensor, depth, outside) for key, tensor in tensors]
            return
        # Another package's object may lead anywhere: from a trainer to its data sets, say.
        if_named = not is_models_data and package != "torch"
        if type(fields) is dict and (fields or is_models_data):
            self._add(Holder(name, fields, attributes=True, outside=outside), depth, if_named)
        if slots := set(_slots_of(cls)):
            self._add(SlotsHolder(name, value, attributes=True, outside=outside, only=slots), depth, if_named)
        self._queue.append((name, cls, depth, True))

    def _add_class(self, cls: type, depth: int) -> None:
        self._queue += [("", base, depth, True) for base in cls.__bases__]
        if _package(cls.__module__) not in _STATELESS_PACKAGES:
            self._add(ClassHolder(cls.__name__, cls, attributes=True, outside=True), depth, if_named=True)

    def _add_globals(self, variables: dict[str, Any], depth: int) -> Holder:
        if id(variables) not in self._globals:
            holder = self._globals[id(variables)] = Holder("", variables, attributes=True, outside=True, only=set())
            self.holders.append(holder)
            self._if_named.append((holder, dict(variables), depth))
        return self._globals[id(variables)]

    def _add_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        if wrapped := vars(function).get("__wrapped__"):
            self._queue.append((function.__name__, wrapped, depth, True))
        if _package(function.__globals__.get("__name__")) in _STATELESS_PACKAGES:
            return
        self._names |= _names_in(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen.add(id(cell))
                self._add(SlotsHolder(name, cell, outside=True, only={"cell_contents"}), depth)
        self._add(Holder(function.__name__, vars(function), attributes=True, outside=True), depth)
        for defaults in filter(None, (function.__defaults__, function.__kwdefaults__)):
            self._queue.append((function.__name__, defaults, depth, True))
        # A `global` statement may make a variable that is not there yet.
        only = self._add_globals(function.__globals__, depth).only
        assert only is not None
        only |= _names_in(code).difference(function.__globals__)


def _parts_of_callable(value: Any) -> tuple[Any, ...]:
    """Return the objects that a bound method, a partial or a descriptor wraps."""
    cls = type(value)
    if cls is MethodType:
        return value.__self__, value.__func__
    if cls is BuiltinMethodType:  # such as a list's append
        return (value.__self__,)
    if cls is functools.partial:
        return value.func, value.args, value.keywords
    if cls is property:
        return value.fget, value.fset
    return (value.__func__,) if cls in (staticmethod, classmethod) else ()


def _slots_of(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            yield from (name for name, member in vars(base).items() if isinstance(member, MemberDescriptorType))
