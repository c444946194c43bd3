"""Patches for libraries that the script may import later, or never."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dpaudit.core.patches import Patch, patched

Row = tuple[str, str, Callable[[Any], Any]]  # a module, the dotted name of a function in it, and how to replace that


def _patches(module: ModuleType, rows: Iterable[Row]) -> Iterator[Patch]:
    for _, dotted, replace in rows:
        kind, _, name = dotted.rpartition(".")
        yield Patch(getattr(module, kind, None) if kind else module, name, replace, optional=True)


class _Finder:
    def __init__(self, wanted: Mapping[str, list[Row]], stack: ExitStack) -> None:
        self._wanted, self._stack = wanted, stack

    def patch(self, module: ModuleType) -> None:
        self._stack.enter_context(patched(_patches(module, self._wanted[module.__name__])))

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name not in self._wanted:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *args) for finder in later)), None)
        if spec and (execute := getattr(spec.loader, "exec_module", None)):

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self.patch(module)

            spec.loader.exec_module = exec_module  # type: ignore[union-attr,method-assign]
        return spec


@contextmanager
def patched_on_import(rows: Iterable[Row]) -> Iterator[None]:
    wanted: dict[str, list[Row]] = {}
    for row in rows:
        wanted.setdefault(row[0], []).append(row)
    with ExitStack() as stack:
        finder = _Finder(wanted, stack)
        for name in wanted.keys() & sys.modules.keys():
            stack.enter_context(patched(_patches(sys.modules[name], wanted[name])))
        sys.meta_path.insert(0, finder)
        stack.callback(sys.meta_path.remove, finder)
        yield
