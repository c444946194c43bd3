"""Runs a script or a module in this process as Python itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

from dpaudit.run import frames


def run_as_main(name: str, arguments: list[str], is_module: bool) -> None:
    sys.argv = [name, *arguments]
    if is_module:
        search_first(os.getcwd())
        runpy.run_module(name, run_name="__main__", alter_sys=True)
        return
    search_first(os.path.dirname(os.path.realpath(name)))
    if name.endswith(".pyc") or pkgutil.get_importer(name) is not None:  # or a folder or zip with a __main__.py
        runpy.run_path(name, run_name="__main__")
        return
    # runpy would take this module away again before the script's exit handlers run, and leave __file__ relative.
    path = os.path.abspath(name)
    loader = SourceFileLoader("__main__", path)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def search_first(folder: str) -> None:
    """Put a folder where Python put dpaudit's own, unless it was told to put none."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def users_frames(error: BaseException) -> types.TracebackType | None:
    """An exception's traceback without the frames that led from dpaudit to the user's code."""
    trace = error.__traceback__
    while trace is not None and frames.standing(trace.tb_frame.f_code.co_filename) == frames.PLUMBING:
        trace = trace.tb_next
    return trace


def print_traceback(error: BaseException) -> None:
    trace = users_frames(error)
    sys.excepthook(type(error), error.with_traceback(trace), trace)
