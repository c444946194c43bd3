"""Replaces functions for the rest of the process's life, in modules that may be imported later or never.

``core/patches.py`` needs torch, which the script has not imported yet.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from dpaudit.core import old_pathlib

# A module, the dotted name of a function in it, and what makes the replacement from the original.
FunctionPatch = tuple[str, str, Callable[[Any], Any]]

_BUILT_IN_HOMES = ("posix", "nt", "_io", "_socket")  # importlib and the interpreter rely on their originals


def patch_for_good(patches: Iterable[FunctionPatch]) -> None:
    """Apply each patch now if its module is imported, and else when it is. A missing function is passed over."""
    finder = _PatchOnImport()
    replacements: dict[int, Any] = {}
    for patch in patches:
        if patch[0] in sys.modules:
            replacements |= _apply(sys.modules[patch[0]], patch)
        else:
            finder.waiting.setdefault(patch[0], []).append(patch)
    _replace_aliases(replacements)
    for owner, name, function in old_pathlib.late_lookups():
        setattr(owner, name, function)
    if finder.waiting:
        sys.meta_path.insert(0, finder)


class _Unbound:
    """Stands for a built-in function, which does not become a method when a class keeps it as an attribute."""

    __qualname__: str

    def __init__(self, function: Callable[..., Any], original: Any) -> None:
        self._function = function
        functools.update_wrapper(self, original, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__


def _apply(module: ModuleType, patch: FunctionPatch) -> dict[int, Any]:
    """Replace one function. Return its replacement by the original's id."""
    _, dotted_name, replace = patch
    class_name, _, name = dotted_name.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if (original := getattr(owner, name, None)) is None:
        return {}
    if isinstance(original, FunctionType | MethodDescriptorType):
        replacement: Any = functools.update_wrapper(replace(original), original, updated=())
    else:
        replacement = _Unbound(replace(original), original)
        replacement.__module__ = module.__name__  # where pickle looks for it
    try:
        setattr(owner, name, replacement)
    except TypeError:  # a compiled class that cannot be changed
        return {}
    # shutil looks here to learn what a function of os can do.
    for able_functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in able_functions:
            able_functions.add(replacement)
    return {id(original): replacement}


def _replace_aliases(replacements: dict[int, Any]) -> None:
    """Reach the modules that took a function earlier, as ``tarfile`` takes ``open``."""
    owners = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name not in _BUILT_IN_HOMES
    ]
    for owner in owners:
        for alias, value in list(vars(owner).items()):
            if id(value) in replacements:
                setattr(owner, alias, replacements[id(value)])


class _PatchOnImport:
    """An entry of ``sys.meta_path`` that patches a module as soon as it has been executed."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[FunctionPatch]] = {}

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, *args) for finder in later_finders)), None)
        if spec and (execute := getattr(spec.loader, "exec_module", None)):

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve several modules
                    for patch in self.waiting[name]:
                        _apply(module, patch)

            spec.loader.exec_module = exec_module
        return spec
