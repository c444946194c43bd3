"""Supplies packages of GPU kernels that are not installed, since they cannot be built without CUDA.

Only an import that would end the script gets one. A script that looks for the package, or imports it under ``try``,
finds none, and takes its own way around it.
"""

import ast
import importlib
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from dpaudit.core import frames
from dpaudit.virtual.stand_ins import is_needed

Modules = Mapping[str, Mapping[str, Any]]  # the attributes of each module, by its full name


def _is_guarded(frame: FrameType) -> bool:
    """Return whether a frame's line is in a ``try`` with handlers, or in a ``with``, which may suppress errors."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return False
    blocks = (node.body for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers)
    suppressing = (
        node.body
        for node in ast.walk(tree)
        if isinstance(node, ast.With) and any("suppress" in ast.unparse(item) for item in node.items)
    )
    return any(body[0].lineno <= frame.f_lineno <= (body[-1].end_lineno or 0) for body in (*blocks, *suppressing))


def _is_required() -> bool:
    """Return whether the running search for a module is for an import whose failure the importer does not handle."""
    is_import = False
    for frame in frames.outwards():
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("dpaudit", "importlib", "_frozen_importlib"):
            return is_import and not _is_guarded(frame)
        is_import |= frame.f_code.co_name == "_find_and_load"
    return False


class _Supplier(Loader):
    """The last finder of ``sys.meta_path``, and the loader of what it finds."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self.supplied: set[str] = set()

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if name in self._modules and is_needed() and (_is_required() if name == package else package in self.supplied):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        self.supplied.add(module.__name__)
        vars(module).update(self._modules[module.__name__])
        for name in self._modules:
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)


@contextmanager
def supplying(modules: Modules) -> Iterator[None]:
    """Let the script import these modules inside the block, if their package is not installed."""
    sys.meta_path.append(supplier := _Supplier(modules))
    try:
        yield
    finally:
        sys.meta_path.remove(supplier)
        for name in supplier.supplied:
            sys.modules.pop(name, None)
