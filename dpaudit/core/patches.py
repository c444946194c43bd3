"""Temporary changes to attributes of modules and classes. They may end in any order, in any thread.

A patched function is replaced once, by a dispatcher that runs whichever patches are open. If another library wraps
the dispatcher meanwhile, its wrapper stays when we leave, and the dispatcher inside it just calls the original.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import torch

from dpaudit.core.torch_private import jit as private_jit

__tracebackhide__ = True
_INHERITED: Any = object()


class Patch(NamedTuple):
    """Equal patches that are open together act once."""

    owner: Any
    name: str
    replace: Callable[[Any], Any]  # from what it lies over to its replacement; may be called several times
    optional: bool = False  # some supported releases of torch lack the name, and nothing is lost by that
    is_class: bool = False  # no dispatcher can stand in for a class, so the replacement itself is put there
    is_new: bool = False  # with is_class: the owner does not have the name yet


class MissingName(RuntimeError):
    """The installed torch lacks something that a check rests on."""


class _Attribute:
    def __init__(self, patch: Patch) -> None:
        self.owner, self.name = owner, name = patch.owner, patch.name
        self.before = vars(owner).get(name, _INHERITED)
        self.original = getattr(owner, name, _INHERITED)
        self.open: list[tuple[object, Patch]] = []  # each with the block that opened it
        is_inherited = self.before is _INHERITED and isinstance(owner, type) and not patch.is_new
        self.base = _inherited(owner, name) if is_inherited else self.original
        self.call = self.base

        def dispatcher(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)

        self.installed = (
            patch.replace(self.original) if patch.is_class else functools.update_wrapper(dispatcher, self.original)
        )

    @property
    def current(self) -> Any:
        return vars(self.owner).get(self.name, _INHERITED)

    def update(self) -> None:
        """Make the attribute what the open patches ask for. Doing so twice does no harm."""
        call = self.base
        for patch in dict.fromkeys(patch for _, patch in self.open if not patch.is_class):
            call = patch.replace(call)
        self.call = call
        private_jit.script_as(self.installed, self.original if self.open else None)
        if self.open and self.current is self.before:
            setattr(self.owner, self.name, self.installed)
        elif not self.open and self.current is self.installed:
            if self.before is _INHERITED:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.before)


def _inherited(owner: type, name: str) -> Callable[..., Any]:
    """Looked up at each call, as the base class may be patched or unpatched meanwhile."""

    @functools.wraps(getattr(owner, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        kind = type(args[0]) if args and issubclass(type(args[0]), owner) else owner
        return getattr(super(owner, kind), name)(*args, **kwargs)

    return method


_lock = threading.RLock()
_attributes: dict[tuple[int, str], _Attribute] = {}


class patched:
    """A block in which these patches are open.

    A required name that is missing raises ``MissingName``, or is given to ``on_missing`` if the rest is of use.
    """

    def __init__(self, patches: Iterable[Patch], on_missing: Callable[[MissingName], None] | None = None) -> None:
        self._patches, self._on_missing = list(patches), on_missing
        self._touched: list[_Attribute] = []

    def __enter__(self) -> None:
        with _lock, ExitStack() as unless_done:
            unless_done.push(self)
            for patch in self._patches:
                if patch.is_new or hasattr(patch.owner, patch.name):
                    self._open(patch)
                elif not patch.optional:
                    owner = getattr(patch.owner, "__name__", patch.owner)
                    error = MissingName(f"torch {torch.__version__} has no {owner}.{patch.name}, which dpaudit needs")
                    if self._on_missing is None:
                        raise error
                    self._on_missing(error)
            unless_done.pop_all()

    def _open(self, patch: Patch) -> None:
        attribute = _attributes.get(key := (id(patch.owner), patch.name))
        if attribute is None or not (
            attribute.open or attribute.current is attribute.before or attribute.current is attribute.installed
        ):
            attribute = _attributes[key] = _Attribute(patch)
        self._touched.append(attribute)
        attribute.open.append((self, patch))
        attribute.update()

    def __exit__(self, *exception: object) -> None:
        """After an interruption, a second call finishes the work."""
        with _lock:
            while self._touched:
                attribute = self._touched[-1]
                attribute.open = [entry for entry in attribute.open if entry[0] is not self]
                attribute.update()
                # A module's dispatcher is kept: `from module import name` may have taken it, and wants it next time.
                if not attribute.open and not isinstance(attribute.owner, ModuleType):
                    _attributes.pop((id(attribute.owner), attribute.name), None)
                self._touched.pop()


class Shared:
    """A change to the whole process that stays in place while anyone, in any thread, is inside ``with``."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make = make
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with _lock:
            if not self._users:
                self._undo.enter_context(self._make())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._undo.close()
