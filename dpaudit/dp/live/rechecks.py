"""Decides when a known kind of call is compared again, because forward may now take another branch.

That is when a *setting* has a new value: a number or string among the arguments, a module's mode, an attribute of a
module or of its configuration, a global that forward names, the hooks, which weights are frozen. What cannot be seen,
such as the data, is left to a recheck now and then.
"""

import dataclasses
import inspect
import operator
import time
import weakref
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from itertools import compress, count, repeat
from numbers import Number
from types import SimpleNamespace
from typing import Any

from torch import nn

from dpaudit.core import frames, trees
from dpaudit.core.torch_private.modules import HOOKS

FIRST_RECHECK = 256  # calls of one kind; further ones follow when the count doubles, or there is time for them
_TIME_SHARE = 0.002  # for rechecks, and as much for looking at the attributes
_FEW_SETTINGS = 32
_LONGEST_TUPLE = 4
_EVERY_CALL_CHANGES, _OCCASIONAL_CHANGES = 8, 32  # of one setting, each compared; then only every 2**n-th is
_MAX_CHANGES = 64  # compared for one kind of call
_MAX_CONFIG_ENTRIES = 256  # more entries than this are data, such as a vocabulary, and no settings

_Change = tuple[str, object, object]  # a setting, its old value and its new one

_ATTRIBUTES = "the number of attributes"
_PLAIN = (bytes, str, Number, Enum, type(None))
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | frozenset(vars(nn.Module))


@dataclasses.dataclass
class _History:
    """The values of one setting that were compared, and how often it has changed."""

    values: set[object]
    changes: int = 0
    changed_at: int = -1  # the call


class Rechecks:
    """The schedule of comparisons for one kind of call. It holds no reference to the model."""

    def __init__(self) -> None:
        self.skipped: str | None = None  # the first setting that changed too often for each value to be compared
        self._calls = self._compared_changes = 0
        self._next_recheck, self._affordable_at = FIRST_RECHECK, 0.0
        self._look_at = 0.0
        self._attributes: _Attributes | None = None
        self._arguments: dict[str, object] = {}
        self._histories: dict[str, _History] = {}

    def is_due(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether this call is to be compared. The first always is. This runs on every call."""
        self._calls += 1
        before, self._arguments = self._arguments, {}
        _plain_arguments("args", enumerate(args), self._arguments)
        _plain_arguments("kwargs", kwargs.items(), self._arguments)
        changes = self._attribute_changes()
        if changes is None or (self._calls % FIRST_RECHECK == 0 and self._is_time()):
            self._attributes = _Attributes(module)
            return True
        if changes and any(name == _ATTRIBUTES for name, _, _ in changes):
            self._attributes = _Attributes(module)
        if self._arguments != before:
            changes += [
                (name, before.get(name), new) for name, new in self._arguments.items() if before.get(name) != new
            ]
        if not changes or not any([self._is_worth_comparing(*change) for change in changes]):  # noqa: C419
            return False
        self._compared_changes += 1
        return True

    def _attribute_changes(self) -> list[_Change] | None:
        """Return the model's settings that changed, or None if they must be collected anew.

        Once training is under way, a large model is looked over only as often as there is time for.
        """
        if self._attributes is None:
            return None
        if self._calls < FIRST_RECHECK or len(self._attributes) <= _FEW_SETTINGS:
            return self._attributes.changes()
        if time.monotonic() < self._look_at:
            return []
        start, changes = time.monotonic(), self._attributes.changes()
        self._look_at = _affordable_again(start)
        return changes

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Time a comparison, to work out when the next is affordable."""
        start = time.monotonic()
        yield
        self._affordable_at = _affordable_again(start)

    def _is_time(self) -> bool:
        """Return whether a periodic recheck is due, and if so schedule the next."""
        if self._calls < self._next_recheck and time.monotonic() < self._affordable_at:
            return False
        self._next_recheck = 2 * self._calls
        return True

    def _is_worth_comparing(self, name: str, old: object, new: object) -> bool:
        """Return whether a setting's new value gets a comparison. One that keeps changing gets fewer and fewer."""
        history = self._histories.get(name) or self._histories.setdefault(name, _History({old}))
        if new in history.values:
            return False
        history.changes += 1
        allowed = _EVERY_CALL_CHANGES if history.changed_at == self._calls - 1 else _OCCASIONAL_CHANGES
        history.changed_at = self._calls
        is_due = history.changes <= allowed or (history.changes.bit_count() == 1 and history.changes < FIRST_RECHECK)
        if is_due and self._compared_changes < _MAX_CHANGES:
            history.values.add(new)
            return True
        self.skipped = self.skipped or name
        return False


def _affordable_again(start: float) -> float:
    """Return the time at which work that began at ``start``, and has just ended, may be repeated."""
    return start + (time.monotonic() - start) / _TIME_SHARE


def _is_tensor_like(value: Any) -> bool:
    return hasattr(type(value), "__torch_function__")  # a config's own __getattr__ may raise KeyError, or add the key


def _is_plain(value: Any) -> bool:
    """Return whether a value can be a setting. Lists and long tuples are left out: they hold one entry per sample."""
    if type(value) is tuple:
        return len(value) <= _LONGEST_TUPLE and all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN)


def _plain_arguments(prefix: str, entries: Any, settings: dict[str, object], depth: int = 0) -> None:
    """Add the arguments that can be settings to ``settings``, also those inside dicts and namespaces."""
    for key, value in entries:
        if _is_tensor_like(value):
            continue
        if _is_plain(value):
            settings[f"{prefix}[{key!r}]"] = value
        elif depth < 2 and (inner := _entries(value)):
            _plain_arguments(f"{prefix}[{key!r}]", inner.items(), settings, depth + 1)


def _entries(value: Any) -> Mapping[Any, Any] | None:
    """Return the entries of a small mapping, namespace or dataclass, or None for anything else."""
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = dict(trees.children(value))
    return value if isinstance(value, Mapping) and len(value) <= _MAX_CONFIG_ENTRIES else None


class _Attributes:
    """A model's settings in flat lists, so that looking at them all takes no Python loop."""

    def __init__(self, model: nn.Module) -> None:
        on_modules: list[tuple[str, Any, str]] = []  # each setting's name, its holder and its key
        in_dicts: dict[tuple[int, Any], tuple[str, Any, Any]] = {}  # the same for those in a dict, each once

        def add_config(name: str, value: Any) -> None:
            for key, item in (config := _config(value) or {}).items():
                if _is_plain(item):
                    in_dicts.setdefault((id(config), key), (f"{name}.{key}", config, key))

        for path, module in model.named_modules():
            prefix, holder = f"{path}." if path else "", weakref.proxy(module)
            on_modules.append((f"{prefix}training", holder, "training"))
            for name, value in _declared(module).items():
                if _is_plain(value):
                    on_modules.append((prefix + name, holder, name))
                else:
                    add_config(prefix + name, value)
            for name, namespace in _globals_of(module):
                if _is_plain(namespace[name]):
                    in_dicts.setdefault((id(namespace), name), (name, namespace, name))
                else:
                    add_config(name, namespace[name])
        self._names = [
            *(name for name, _, _ in (*on_modules, *in_dicts.values())),
            _ATTRIBUTES,
            "the hooks",
            "requires_grad",
        ]
        self._modules = list(map(weakref.proxy, model.modules()))
        self._declaring = [weakref.proxy(module) for module in model.modules() if _user_classes(module)]
        self._weights = [weakref.proxy(weight) for weight in model.parameters()]
        self._on_modules, self._in_dicts = (
            [[setting[part] for setting in group] for part in (1, 2)] for group in (on_modules, in_dicts.values())
        )
        self._values = self._read()

    def __len__(self) -> int:
        return len(self._names)

    def _read(self) -> list[Any]:
        attributes = sum(map(len, map(vars, self._declaring)))
        hooks = sum(sum(map(len, map(read, self._modules))) for read in HOOKS)
        trained = bytes(map(operator.attrgetter("requires_grad"), self._weights))
        return [
            *map(getattr, *self._on_modules, repeat(None)),
            *map(dict.get, *self._in_dicts),
            attributes,
            hooks,
            trained,
        ]

    def changes(self) -> list[_Change] | None:
        """Return the settings that changed since the last look, or None if a module or a weight was replaced."""
        try:
            values = self._read()
        except ReferenceError:
            return None
        changes = []
        for index in compress(count(), map(operator.is_not, values, self._values)):
            # Holding a tensor that forward has left there would keep its graph alive.
            new = values[index] if _is_plain(values[index]) else type(values[index])
            if new != self._values[index]:
                changes.append((self._names[index], self._values[index], new))
            self._values[index] = new
        return changes


def _user_classes(module: nn.Module) -> list[type]:
    """Return the classes of a module that torch does not define."""
    return [base for base in type(module).__mro__[:-1] if not base.__module__.startswith("torch.")]


def _declared(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of a module and of its classes.

    Torch's own layers have none that count: only sizes and rates.
    """
    classes = _user_classes(module)
    holders = (*reversed(classes), module) if classes else ()
    attributes = {name: value for holder in holders for name, value in vars(holder).items()}
    return {
        name: value
        for name, value in attributes.items()
        if name not in _MODULE_ATTRIBUTES and not name.startswith("__")
    }


def _globals_of(module: nn.Module) -> list[tuple[str, dict[str, Any]]]:
    """Return the globals that a user's forward names, each with its namespace."""
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    if not inspect.isfunction(forward) or frames.code_owner(forward.__code__.co_filename) != frames.USER:
        return []
    return [(name, forward.__globals__) for name in forward.__code__.co_names if name in forward.__globals__]


def _config(value: Any) -> dict[Any, Any] | None:
    """Return the entries of a dict or a configuration object.

    None if it has tensors or modules, which must not be kept alive.
    """
    if callable(value) or _is_tensor_like(value):
        return None
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(entries, dict) or len(entries) > _MAX_CONFIG_ENTRIES:
        return None
    return None if any(callable(item) or _is_tensor_like(item) for item in entries.values()) else entries
