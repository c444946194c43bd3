"""Adapters that show each kind of mutable Python object as a dict of slots, which can be read and written back."""

import ast
import copy
import gc
import itertools
import operator
import warnings
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Slots = dict[Any, Any]
_MISSING: Any = object()
_LARGEST_COPY = 2**30  # bytes
_SAMPLE = 2**16  # elements, of an array that is not copied


def identical(now: Any, before: Any) -> bool:
    """Return whether two collections hold the very same objects, in the same order."""
    return len(now) == len(before) and all(map(operator.is_, now, before))


@dataclass(slots=True, eq=False)
class Holder:
    """A view of a dict, or with ``only`` of some of its keys. Subclasses adapt other kinds of object."""

    name: str
    target: Any
    attributes: bool = False  # its slots read as attributes
    per_replica: bool = False  # each replica gets a copy of it, which is then thrown away
    outside: bool = False  # reached through a global, a class or a closure
    only: set[str] | None = None
    per_thread: bool = False
    unrestored: bool = False  # it changed, and could not be put back

    def read(self) -> Slots:
        """Return a shallow copy of the slots."""
        if self.only is None:
            return self.target.copy() if type(self.target) is dict else dict(dict.items(self.target))
        return {key: self.target[key] for key in self.only if key in self.target}

    def live_views(self) -> tuple[Iterable[Any], ...]:
        """Return views of the keys and the values that follow the target as it changes, if it offers such."""
        return (dict.keys(self.target), dict.values(self.target)) if type(self) is Holder and self.only is None else ()

    def changed_keys(self, saved: Slots) -> list[Any]:
        """Return the keys that were added, removed or rebound since ``saved`` was read."""
        now = self.read()
        if now.keys() == saved.keys() and identical(now.values(), saved.values()):
            return []
        return [key for key in {**saved, **now} if now.get(key, _MISSING) is not saved.get(key, _MISSING)]

    def write(self, saved: Slots) -> None:
        """Make the slots equal to ``saved``, in place."""
        # A subclass may forbid writes or, as Counter does, add. An OrderedDict must be told of new keys.
        plain: Any = OrderedDict if isinstance(self.target, OrderedDict) else dict
        for key in self.read().keys() - saved.keys():
            plain.__delitem__(self.target, key)
        is_reordered = self.only is None and list(self.target) != list(saved)
        for key, value in saved.items():
            if is_reordered and key in self.target:
                plain.__delitem__(self.target, key)
            plain.__setitem__(self.target, key, value)

    def slot_name(self, key: Any) -> str:
        """Return the slot's name as the user would write it."""
        return f"{self.name}.{key}".lstrip(".") if self.attributes else f"{self.name}[{key!r}]"


class ClassHolder(Holder):
    """The attributes of a class."""

    def read(self) -> Slots:
        return vars(self.target).copy()

    def live_views(self) -> tuple[Iterable[Any], ...]:
        return vars(self.target).keys(), vars(self.target).values()

    def write(self, saved: Slots) -> None:
        for key in self.changed_keys(saved):
            if key in saved:
                type.__setattr__(self.target, key, saved[key])
            else:
                type.__delattr__(self.target, key)


class SlotsHolder(Holder):
    """The attributes in ``only``, of an object that does not keep them in a dict."""

    def read(self) -> Slots:
        slots = {}
        for key in self.only or ():
            try:
                slots[key] = object.__getattribute__(self.target, key)
            except (AttributeError, ValueError):  # it is not set; a closure's cell raises the latter
                continue
        return slots

    def write(self, saved: Slots) -> None:
        for key in self.changed_keys(saved):
            if key in saved:
                object.__setattr__(self.target, key, saved[key])
            else:
                object.__delattr__(self.target, key)

    def slot_name(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.attributes else self.name


class ItemsHolder(Holder):
    """A list, set, deque or array of the standard library's, as a single slot."""

    def read(self) -> Slots:
        return {None: list(self.target)}

    def changed_keys(self, saved: Slots) -> list[Any]:
        before = saved.get(None, ())
        is_same = list(self.target) == before if isinstance(self.target, array) else identical(self.target, before)
        return [] if is_same else [None]

    def write(self, saved: Slots) -> None:
        if isinstance(self.target, array):
            del self.target[:]
        else:
            self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(saved.get(None, ()))

    def slot_name(self, key: Any) -> str:
        return self.name


class IndexHolder(Holder):
    """A list whose items must be replaced one by one."""

    def read(self) -> Slots:
        return dict(enumerate(self.target))

    def write(self, saved: Slots) -> None:
        self.target[:] = saved.values()


class ArrayHolder(ItemsHolder):
    """A numpy array. Of a huge or a mapped one only a sample is kept, which can show a change but not undo it."""

    def _kept(self) -> np.ndarray:
        array = self.target
        is_sampled = array.nbytes > _LARGEST_COPY or (isinstance(array, np.memmap) and array.size > _SAMPLE)
        return array.flat[:: array.size // _SAMPLE + 1] if is_sampled else array

    def read(self) -> Slots:
        return {None: np.array(self._kept())}

    def changed_keys(self, saved: Slots) -> list[Any]:
        now, before = self._kept(), saved[None]
        # Bytes are slower, but also settle NaNs and objects.
        is_same = (now.dtype.kind in "biuf" and np.array_equal(now, before)) or now.tobytes() == before.tobytes()
        return [] if is_same else [None]

    def write(self, saved: Slots) -> None:
        if saved[None].shape == self.target.shape:
            self.target[...] = saved[None]
        else:
            self.unrestored = True


def cache_restorer(cached: Any) -> Callable[[], None]:
    """Return a function that drops the entries that a ``functools.lru_cache`` gains from now on, and keeps the rest.

    Those may hold the audit's fixed random numbers, or tensors of a virtual GPU. Only the garbage collector shows the
    cache's dict, after any dicts that are cached results.
    """
    if not cached.cache_info().currsize:
        return cached.cache_clear
    entries = [part for part in gc.get_referents(cached) if type(part) is dict and part is not vars(cached)][-1]
    old_keys = {id(key): key for key in list(entries)}

    def restore() -> None:
        while entries and id(next(reversed(entries))) not in old_keys:
            entries.popitem()

    return restore


def _copy_of_iterator(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return an independent copy. Python 3.12 deprecates copies of itertools' iterators, and 3.14 refuses them."""
    if type(iterator) is itertools.count:
        # Only its repr, such as "count(5, 2)", tells its position without advancing it.
        return itertools.count(*ast.literal_eval(f"[{repr(iterator).removeprefix('count(')[:-1]}]"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return copy.deepcopy(iterator)


class IteratorNeeded(BaseException):
    """Raised, with its name, in place of taking an item from an iterator that the training still needs.

    It is no Exception, so that the model's own handlers let it through.
    """


class Rewindable:
    """A replacement for an iterator, which caches its items so that every run gets the same ones."""

    def __init__(self, original: Iterator[Any], refusal: IteratorNeeded | None) -> None:
        """If the original cannot be copied, ``refusal`` is raised. Without one, the original is advanced."""
        self._refusal = refusal
        self.position = 0
        self.used_original = False
        self._original = original
        self._source: Iterator[Any] | None = None
        self._items: list[Any] = []

    def __iter__(self) -> "Rewindable":
        return self

    def __next__(self) -> Any:
        if self._source is None:
            try:
                self._source = _copy_of_iterator(self._original)
            except Exception:  # a generator or a loader's iterator, and each refuses in a way of its own
                if self._refusal:
                    raise self._refusal from None
                self._source, self.used_original = self._original, True
        if self.position == len(self._items):
            self._items.append(next(self._source))
        self.position += 1
        return self._items[self.position - 1]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)
