"""Runs a script or a module in this process as Python itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec
from typing import Any

from dpaudit.core import frames
from dpaudit.processes.plan import Script


def run_as_main(script: Script) -> None:
    """Run the script as ``__main__``, with the ``sys.argv`` and ``sys.path`` that ``python`` would give it."""
    name = script.name
    sys.argv = [name, *script.arguments]
    sys.modules["__mp_main__"] = _alias_of_main()
    if script.is_module:
        search_first(os.getcwd())
        runpy.run_module(name, run_name="__main__", alter_sys=True)
        return
    # runpy.run_path would take the module away again before the script's exit handlers run, and keep paths relative.
    path = os.path.abspath(name)
    importer: Any = pkgutil.get_importer(path)
    if importer is None:
        search_first(os.path.dirname(os.path.realpath(path)))
        main, loader = types.ModuleType("__main__"), SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        code = loader.source_to_code(loader.get_data(path), path)
    elif (spec := importer.find_spec("__main__")) is not None:  # a folder or a zip file
        search_first(path)
        main, code = module_from_spec(spec), spec.loader.get_code("__main__")
    else:
        raise SystemExit(f"{name!r} is not a script, and has no __main__.py")
    sys.modules["__main__"] = main
    vars(main)["__builtins__"] = builtins
    exec(code, vars(main))


def _alias_of_main() -> types.ModuleType:
    """Return a module that forwards to the current ``__main__``.

    A spawned worker knows the script's classes under ``__mp_main__``, and pickles its results by that name.
    multiprocessing has made it an alias of dpaudit's own program by now.
    """
    alias = types.ModuleType("__main__")
    vars(alias)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)
    return alias


def search_first(folder: str) -> None:
    """Make a folder ``sys.path[0]``, unless Python was told to put no folder there."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def users_frames(error: BaseException) -> types.TracebackType | None:
    """Return an exception's traceback without the frames that led from dpaudit to the user's code."""
    trace = error.__traceback__
    while trace is not None and frames.code_owner(trace.tb_frame.f_code.co_filename) == frames.PLUMBING:
        trace = trace.tb_next
    return trace


def print_traceback(error: BaseException) -> None:
    """Print an uncaught exception as Python would, without dpaudit's frames."""
    trace = users_frames(error)
    sys.excepthook(type(error), error.with_traceback(trace), trace)
