"""Imports the user's file or module into this process, and builds the model that ``dpaudit check`` names."""

import difflib
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from dpaudit.processes import script
from dpaudit.report import wording


def build_model(source: str, name: str, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Return the model ``name`` of a file or module, or what that class or function builds from the arguments.

    Raises ValueError with a message for the user.
    """
    target = _attribute(_import(source), name, source)
    if isinstance(target, torch.nn.Module):
        if positional or named:
            raise ValueError(f"{name} is a model already, so it takes no constructor arguments")
        return target
    if not callable(target):
        raise ValueError(f"{name} is of type {type(target).__name__}, not a model or something that builds one")
    with _users_code(f"building {name}", "; constructor arguments go in --arg VALUE or --arg NAME=VALUE"):
        return target(*positional, **named)


def _import(source: str) -> ModuleType:
    """Import a file by its path, or else a module by its name."""
    path = Path(os.path.expanduser(source)).absolute()
    sys.argv = [source]  # for a file that parses options as it is imported
    sys.path.insert(0, os.getcwd())
    if not path.is_file():
        if source.endswith(".py") or not all(part.isidentifier() for part in source.split(".")):
            raise ValueError(f"cannot open {source!r}: no such file")
        with _users_code(f"importing {source}"):
            return importlib.import_module(source)
    # Inside a package the file gets its full name, so that its relative imports work.
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    name = ".".join([*path.parent.relative_to(root).parts, path.stem])
    sys.path[:0] = [str(root)]
    sys.path.append(str(path.parent))
    name = f"{name}_checked" if name in sys.modules else name
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = module_from_spec(spec_from_loader(name, loader))  # type: ignore[arg-type]
    with _users_code(f"importing {source}"):
        loader.exec_module(module)
    return module


def _attribute(module: ModuleType, name: str, source: str) -> Any:
    """Return the module's attribute with this dotted name."""
    target: Any = module
    for part in name.split("."):
        if not hasattr(target, part):
            defined = [
                key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
            ]
            close = difflib.get_close_matches(part, dir(target), n=1)
            hint = f"; it defines {wording.listing(defined)}" if defined else ""
            if close:
                hint = f"; did you mean {close[0]}?"
            raise ValueError(f"{source} has no {name}{hint}")
        target = getattr(target, part)
    return target


@contextmanager
def _users_code(doing: str, type_error_hint: str = "") -> Iterator[None]:
    """Turn an exception of the user's code into a ValueError, after printing its traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if script.users_frames(error):
            script.print_traceback(error)
        hint = type_error_hint if isinstance(error, TypeError) else ""
        raise ValueError(f"{doing} failed with {wording.error(error)}{hint}") from None
