"""Python runs this as each process of a job starts. The process joins the job if, and when, it imports torch.

So a logger or a compiler is left alone, and a script can still set torch's variables before it imports torch.
The interpreter may be another than dpaudit's own: only the standard library is used until then.
"""

import atexit
import contextlib
import importlib
import os
import sys
import types
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)
_COMPILE_WORKER = os.path.join("torch", "_inductor", "")


class _JoinOnImport:
    """An import hook that joins the jobs with these folders as soon as torch has been imported."""

    def __init__(self, folders: "list[str]") -> None:
        self.folders = folders
        self.exit_handlers: list[Any] = []
        atexit.register(self.at_exit)  # the first to be registered runs last, after the script's own

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # Joining in the middle of an import of dpaudit would meet half-made modules, so that is a cue as well.
        if name not in ("torch", "dpaudit") or _COMPILE_WORKER in sys.argv[0]:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.origin:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self.load(execute, module)
        return spec

    def load(self, execute: Any, module: Any) -> None:
        """Execute the module, and join the jobs if this is the first of the two imports."""
        if self not in sys.meta_path:
            execute(module)
            return
        sys.meta_path.remove(self)
        self.mark("")
        execute(module)
        try:
            with importlib.import_module("dpaudit.core.torch_private.lookup").exiting_on_missing_names():
                following = importlib.import_module("dpaudit.processes.following")
            for folder in self.folders:
                following.join(folder, self.exit_handlers.append)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and self.would_be_the_first():
                raise  # nothing of the command's job could be audited
            self.mark(f"dpaudit could not start in {sys.executable} ({error!r:.200}); install it there")

    def would_be_the_first(self) -> bool:
        """Return whether a dpaudit command started this job, and no process of it has joined yet."""
        names = [name for folder in filter(os.path.isdir, self.folders) for name in os.listdir(folder)]
        return "supervisor.lock" in names and not any(name.endswith(".state") for name in names)

    def mark(self, problem: str) -> None:
        """Tell the jobs that this process is importing torch, or why it cannot join. Joining removes the mark."""
        for folder in self.folders:
            with contextlib.suppress(OSError), open(os.path.join(folder, f"{os.getpid()}.joining"), "w") as file:
                file.write(problem)

    def at_exit(self) -> None:
        for function in reversed(self.exit_handlers):
            function()


def _prepare_for_isolation() -> None:
    """Run ``isolation/inside/startup.py`` from dpaudit's folder, whether or not this interpreter has dpaudit.

    The modules are forgotten afterwards, so that the script's own ``import dpaudit`` is still the first.
    """
    package = sys.modules["dpaudit"] = types.ModuleType("dpaudit")
    package.__path__ = [os.path.dirname(os.path.dirname(_HERE))]
    try:
        importlib.import_module("dpaudit.isolation.inside.startup").start()
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "dpaudit"]:
            del sys.modules[name]


def _start() -> None:
    """Install the import hook, and run the sitecustomize module that this one hides."""
    # lost_path.py is for a process that does not get here, and importing it would count as the script's own import.
    sys.warnoptions = [option for option in sys.warnoptions if "dpaudit.processes.startup" not in option]
    # An older Python cannot read dpaudit's code. The barrier holds for it as for any other program.
    if "DPAUDIT_ISOLATED" in os.environ and sys.version_info[:2] >= _OLDEST_PYTHON:
        _prepare_for_isolation()
    if folders := list(filter(os.path.isdir, os.environ.get("DPAUDIT_JOBS", "").split(os.pathsep))):
        sys.meta_path.insert(0, _JoinOnImport(folders))
    # The installation's own sitecustomize, which this one hides, must run too.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _start()
