"""Temporary changes to attributes of modules and classes. They may end in any order, in any thread.

A patched function is replaced once, by a dispatcher that runs whichever patches are open. If another library wraps
the dispatcher meanwhile, its wrapper stays when we leave, and the dispatcher inside it just calls the original.

A patch of a name that is missing is skipped. ``torch_private/lookup.py`` decides what the report says about it.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from dpaudit.core.torch_private import jit as private_jit
from dpaudit.core.torch_private import lookup

__tracebackhide__ = True
_ABSENT: Any = object()  # the attribute is not in the owner's own __dict__


class Patch(NamedTuple):
    """A replacement for the attribute ``name`` of a module or class. Equal patches that are open together act once."""

    owner: Any
    name: str
    replace: Callable[[Any], Any]  # takes the function underneath, returns its replacement; may be called several times
    optional: bool = False  # nothing is lost if the name is missing, even though it is private
    is_class: bool = False  # no dispatcher can stand in for a class or a value, so the replacement itself is put there
    is_new: bool = False  # with is_class: the owner does not have the name yet


class _PatchedAttribute:
    """One attribute of one owner, with the patches that are open on it."""

    def __init__(self, patch: Patch) -> None:
        self.owner, self.name = owner, name = patch.owner, patch.name
        self.unpatched_entry = vars(owner).get(name, _ABSENT)
        self.original = getattr(owner, name, _ABSENT)
        self.open_patches: list[tuple[patched, Patch]] = []  # each with the block that opened it
        is_inherited = self.unpatched_entry is _ABSENT and isinstance(owner, type) and not patch.is_new
        self.innermost = _inherited_method(owner, name) if is_inherited else self.original
        self.outermost = self.innermost

        def dispatcher(*args: Any, **kwargs: Any) -> Any:
            return self.outermost(*args, **kwargs)

        self.replacement = (
            patch.replace(self.original) if patch.is_class else functools.update_wrapper(dispatcher, self.original)
        )

    @property
    def current_entry(self) -> Any:
        return vars(self.owner).get(self.name, _ABSENT)

    @property
    def is_stale(self) -> bool:
        """Whether someone else has replaced the attribute, and no patch of ours is open under theirs."""
        entry = self.current_entry
        return not self.open_patches and entry is not self.unpatched_entry and entry is not self.replacement

    def update(self) -> None:
        """Make the attribute what the open patches ask for. Doing so twice does no harm."""
        function = self.innermost
        for patch in dict.fromkeys(patch for _, patch in self.open_patches if not patch.is_class):
            function = patch.replace(function)
        self.outermost = function
        private_jit.script_as(self.replacement, self.original if self.open_patches else None)
        if self.open_patches and self.current_entry is self.unpatched_entry:
            setattr(self.owner, self.name, self.replacement)
        elif not self.open_patches and self.current_entry is self.replacement:
            if self.unpatched_entry is _ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.unpatched_entry)


def unpatched(function: Any) -> Any:
    """Return the function in whose place a patch has put this one, or the function itself if it is no patch's.

    torch looks a function up by name before it hands it to a function mode, so a mode is given the replacement.
    """
    while type(function) is FunctionType and function.__globals__ is globals() and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _inherited_method(owner: type, name: str) -> Callable[..., Any]:
    """Return a method that calls the base class's. That is looked up at each call, as it may be patched meanwhile."""

    @functools.wraps(getattr(owner, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        subclass = type(args[0]) if args and issubclass(type(args[0]), owner) else owner
        return getattr(super(owner, subclass), name)(*args, **kwargs)

    return method


def _instead_of_missing(patch: Patch) -> list[Patch]:
    """Report what is lost with a patch's name, and return patches that notice whether the script depends on it."""
    if lookup.is_missing(patch.owner):
        path, feature = patch.owner.missing_path, patch.owner.feature
    elif patch.optional:
        return []
    else:
        path = f"{_dotted_name(patch.owner)}.{patch.name}"
        feature = lookup.feature_lost_with(path)
    if feature is None:
        return []
    feature.note_lost(path)

    def noting_use(original: Any) -> Any:
        def entry_point(*args: Any, **kwargs: Any) -> Any:
            feature.note_lost(path, script_depends=True)
            return original(*args, **kwargs)

        return entry_point

    return [Patch(owner, name, noting_use) for owner, name in feature.entry_points]


def _dotted_name(owner: Any) -> str:
    """Return the name of a module or class. A class is named under its package, whichever file defines it."""
    if isinstance(owner, ModuleType):
        return owner.__name__
    owner_class = owner if isinstance(owner, type) else type(owner)
    return f"{owner_class.__module__.partition('.')[0]}.{owner_class.__qualname__}"


_lock = threading.RLock()
_attributes: dict[tuple[int, str], _PatchedAttribute] = {}


def _renew_lock() -> None:
    """Give a forked child, such as a DataLoader worker, a free lock. The thread that held it is not in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class patched:
    """A context manager in which these patches are open."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = list(patches)
        self._attributes: list[_PatchedAttribute] = []

    def __enter__(self) -> None:
        with _lock, ExitStack() as undo_on_error:
            undo_on_error.push(self)
            for patch in self._patches:
                if not lookup.is_missing(patch.owner) and (patch.is_new or hasattr(patch.owner, patch.name)):
                    self._open(patch)
                else:
                    for substitute in _instead_of_missing(patch):
                        self._open(substitute)
            undo_on_error.pop_all()

    def _open(self, patch: Patch) -> None:
        attribute = _attributes.get(key := (id(patch.owner), patch.name))
        if attribute is None or attribute.is_stale:
            attribute = _attributes[key] = _PatchedAttribute(patch)
        self._attributes.append(attribute)
        attribute.open_patches.append((self, patch))
        attribute.update()

    def __exit__(self, *exception: object) -> None:
        """Close the patches. After an interruption, a second call finishes the work."""
        with _lock:
            while self._attributes:
                attribute = self._attributes[-1]
                attribute.open_patches = [entry for entry in attribute.open_patches if entry[0] is not self]
                attribute.update()
                # A module's dispatcher is kept: `from module import name` may have taken it, and wants it next time.
                if not attribute.open_patches and not isinstance(attribute.owner, ModuleType):
                    _attributes.pop((id(attribute.owner), attribute.name), None)
                self._attributes.pop()


class Shared:
    """A reference-counted context manager, for a change to the whole process.

    The context that ``make`` returns is entered by the first ``with``, in any thread, and left by the last.
    """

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
