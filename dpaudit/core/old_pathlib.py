"""Lets patches of ``os`` and ``io`` reach Python 3.10's pathlib, which keeps the functions that it found at its import.

Imports only the standard library.
"""

import io
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any


def late_lookups() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """Yield an owner, a name and a function to put there, for pathlib to call what its module has at the time."""
    if sys.version_info < (3, 11):
        import pathlib  # slow to import, and every process of an isolated run comes here

        accessor = vars(pathlib)["_normal_accessor"]
        for name in vars(type(accessor)):
            if not name.startswith("_") and hasattr(module := io if name == "open" else os, name):
                yield accessor, name, partial(_call, module, name)


def _call(module: ModuleType, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)
