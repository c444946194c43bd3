"""Lets patches of ``os`` and ``io`` reach pathlib, which in Python 3.10 and 3.13 keeps functions from its import.

Imports only the standard library.
"""

import io
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any


def late_lookups() -> list[tuple[object, str, Callable[..., Any]]]:
    """Return owners, each with a name and a function to put there, for pathlib to call what its module has by then."""
    lookups: list[tuple[object, str, Callable[..., Any]]] = []
    if sys.version_info < (3, 11):
        import pathlib  # slow to import, and every process of an isolated run comes here

        accessor = vars(pathlib)["_normal_accessor"]
        for name in vars(type(accessor)):
            if not name.startswith("_") and hasattr(module := io if name == "open" else os, name):
                lookups.append((accessor, name, partial(_call, module, name)))
    elif sys.version_info[:2] == (3, 13):
        import glob

        globber = vars(glob)["_StringGlobber"]
        lookups += ((globber, name, staticmethod(partial(_call, os, name))) for name in ("lstat", "scandir"))
    return lookups


def _call(module: ModuleType, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)
