"""Patches for modules that the script may import later, or never. An import hook applies them as each is loaded."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import lookup

# A module's name, the name of a "function" or a "Class.method" in it, and the `replace` of its Patch.
Row = tuple[str, str, Callable[[Any], Any]]


def _patches(module: ModuleType, rows: Iterable[Row], optional: bool) -> Iterator[Patch]:
    """Yield the patches of a module that has been loaded, and report what is lost with the names that it lacks."""
    for module_name, dotted_name, replace in rows:
        *owner_names, name = dotted_name.split(".")
        owner: Any = module
        for owner_name in owner_names:
            owner = getattr(owner, owner_name, None)
        if owner is not None and hasattr(owner, name):
            yield Patch(owner, name, replace)
        elif not optional and (feature := lookup.feature_lost_with(path := f"{module_name}.{dotted_name}")):
            feature.note_lost(path)


class _PatchingFinder:
    """A finder for ``sys.meta_path`` that lets the other finders load a module, and then patches it."""

    def __init__(self, rows_by_module: Mapping[str, list[Row]], undo: ExitStack, optional: bool) -> None:
        self._rows_by_module, self._undo, self._optional = rows_by_module, undo, optional

    def patch(self, name: str, module: ModuleType) -> None:
        self._undo.enter_context(patched(_patches(module, self._rows_by_module[name], self._optional)))

    def patch_when_loaded(self, name: str, module: ModuleType) -> None:
        """Patch a module of ``sys.modules``, which may be in the middle of its own ``import torch``."""
        spec = getattr(module, "__spec__", None)
        if not (isinstance(spec, ModuleSpec) and getattr(spec, "_initializing", False)) or name == "torch":
            return self.patch(name, module)
        assign = type(spec).__setattr__

        def on_assignment(instance: ModuleSpec, attribute: str, value: Any) -> None:
            assign(instance, attribute, value)
            if attribute == "_initializing" and not value and self in sys.meta_path:  # how importlib marks the end
                self.patch(name, module)

        spec.__class__ = type("ModuleSpec", (type(spec),), {"__setattr__": on_assignment})

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name not in self._rows_by_module:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        # Up to Python 3.11 a finder may have only find_module.
        specs = (finder.find_spec(name, *args) for finder in later_finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and (execute := getattr(spec.loader, "exec_module", None)):

            def exec_module(module: ModuleType) -> None:
                execute(module)
                # A loader may serve several modules, and may outlive the block, after which nothing would undo a patch.
                if module.__name__ == name and self in sys.meta_path:
                    self.patch(name, module)

            spec.loader.exec_module = exec_module  # type: ignore[union-attr,method-assign]
        return spec


@contextmanager
def patched_on_import(rows: Iterable[Row], *, optional: bool = False) -> Iterator[None]:
    """Patch the rows' modules inside this block: at once if they are loaded, and otherwise when they are imported.

    With ``optional``, the report says nothing of a name that a module lacks.
    """
    rows_by_module: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_module.setdefault(row[0], []).append(row)
    with ExitStack() as undo:
        finder = _PatchingFinder(rows_by_module, undo, optional)
        for name in rows_by_module:
            if (module := sys.modules.get(name)) is not None:
                finder.patch_when_loaded(name, module)
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        yield
