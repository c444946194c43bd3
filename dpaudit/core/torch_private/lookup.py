"""Looks up names that a release of torch may lack, so that a missing name costs only the feature that needs it.

A lookup never raises. For a missing name it returns a *stand-in*: an empty class, which is false, matches no
``isinstance`` and no function, is skipped as the owner of a patch, and raises ``MissingName`` if it is called.

    CUDAGraph = find("torch.cuda.CUDAGraph")  # if it is gone, no script can call it, and nothing is said
    _FORWARD = Feature("DDP's forward passes", used_by=["torch.nn.parallel.DistributedDataParallel.forward"])
    BEFORE_FORWARD = _FORWARD.patch_point("torch.nn.parallel.DistributedDataParallel._pre_forward")
    no_function_modes = required("torch._C.DisableTorchFunction")  # without it no audit starts

Without ``_pre_forward``, a report lists "DDP's forward passes" as not checked. It is inconclusive only once the script
has called DDP's ``forward``. This module does not import torch until a name is looked up.
"""

import pkgutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from dpaudit.report.records import NotChecked

__tracebackhide__ = True

OLDEST_TORCH, NEWEST_TORCH = "2.4", "2.16"  # the releases that are known to work

PatchPoint = tuple[Any, str]  # a module or class, and the name of the attribute to patch

_missing_required: list[str] = []
_features_by_path: dict[str, "Feature"] = {}  # of the names in modules that are patched when they are imported
# The keys of both are a lost feature's ``what`` and the missing name.
_lost: dict[tuple[str, str], None] = {}  # an ordered set
_last_needed: dict[tuple[str, str], float] = {}  # when a script last depended on the feature


class MissingName(RuntimeError):
    """The installed torch lacks a name that dpaudit needs. The message is one line."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        package = self.path.partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", None)
        release = f"{package} {version}" if version else f"the installed {package}"
        advice = f"; torch {OLDEST_TORCH} to {NEWEST_TORCH} are known to work" if package == "torch" else ""
        return f"{release} has no {self.path}, which dpaudit needs{advice}"


class StandIn(type):
    """The type of what a lookup returns for a missing name. Any attribute of a stand-in is the stand-in itself."""

    missing_path: str
    feature: "Feature | None"

    def __bool__(cls) -> bool:
        return False

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingName(cls.missing_path)


def _stand_in(path: str, feature: "Feature | None") -> StandIn:
    return StandIn(path, (), {"missing_path": path, "feature": feature})


def find(path: str, feature: "Feature | None" = None) -> Any:
    """Return the module, class or function with this dotted name, or a stand-in if there is none.

    Without a ``feature``, its absence is not reported unless the stand-in is called.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _stand_in(path, feature)


def is_missing(value: Any) -> bool:
    """Return whether a lookup gave a stand-in."""
    return isinstance(value, StandIn)


def required(path: str) -> Any:
    """Look up a name without which no audit is possible. If it is missing, ``check_required`` raises."""
    value = find(path)
    if is_missing(value):
        _missing_required.append(path)
    return value


def check_required() -> None:
    """Raise ``MissingName`` if a required name of the modules imported so far is missing."""
    if _missing_required:
        raise MissingName(_missing_required[0])


@dataclass(frozen=True, eq=False)
class Feature:
    """A check or an emulation that rests on private names, and is lost if one of them is missing.

    Args:
        what: what is then not checked, in the report's words.
        used_by: public functions or methods. A script that calls one of them depends on the feature's patches. If
            torch has none of them, no script can, and nothing is reported.
        since: the first release of torch with these names, if older ones lose nothing by lacking them.
    """

    what: str
    used_by: Sequence[str] = ()
    since: str = ""

    def function(self, path: str, fallback: Callable[..., Any]) -> Any:
        """Return torch's function, or else one that reports the feature as lost and calls ``fallback``."""
        if not is_missing(function := find(path)):
            return function

        def call_fallback(*args: Any, **kwargs: Any) -> Any:
            self.note_lost(path)
            return fallback(*args, **kwargs)

        return call_fallback

    def has(self, *values: Any) -> bool:
        """Return whether torch has all of these results of ``find``. If not, report the feature as lost."""
        for stand_in in filter(is_missing, values):
            self.note_lost(stand_in.missing_path)
            return False
        return True

    def patch_point(self, path: str) -> PatchPoint:
        """Return the owner and the name of an attribute, for ``Patch`` or ``tap``."""
        return self.patch_points(path)[0]

    def patch_points(self, *paths: str) -> list[PatchPoint]:
        """Return the patch points of patches that only work together: if one is missing, none is patched."""
        stand_ins = [value for path in paths if is_missing(value := find(path, self))]
        parts = [path.rpartition(".") for path in paths]
        return [(stand_ins[0] if stand_ins else find(owner), name) for owner, _, name in parts]

    def on_import(self, module: str, name: str) -> tuple[str, str]:
        """Declare a name in a module that is too slow to import, and return both for ``patched_on_import``."""
        _features_by_path[f"{module}.{name}"] = self
        return module, name

    @cached_property
    def entry_points(self) -> list[PatchPoint]:
        """The patch points of those functions in ``used_by`` that torch has."""
        parts = [path.rpartition(".") for path in self.used_by if not is_missing(find(path))]
        return [(find(owner), name) for owner, _, name in parts]

    def note_lost(self, path: str, *, script_depends: bool = False) -> None:
        """List the feature as not checked in this process's reports, for lack of the name ``path``."""
        if self.since and find("torch.__version__") < self.since:  # torch compares it as a version
            return
        if script_depends:
            _last_needed[self.what, path] = time.monotonic()
        elif not self.used_by or self.entry_points:
            _lost[self.what, path] = None


def feature_lost_with(path: str) -> Feature | None:
    """Return what is lost if the patched name ``path`` is missing, or None if nothing is.

    Nothing is lost with a public name of torch or Python, since no script can call it any more. A private name may only
    have been renamed, so that its calls now go unseen. So may any name in a library whose releases we do not follow.
    """
    if path in _features_by_path:
        return _features_by_path[path]
    package, *names = path.split(".")
    is_private = any(name.startswith("_") and not name.endswith("__") for name in names)
    if is_private or package not in ("torch", *sys.stdlib_module_names):
        return Feature(f"what passes through {path}")
    return None


def lost_checks(since: float) -> list[NotChecked]:
    """Return the report's entries for missing names, for a session that began at this ``time.monotonic()``.

    A script's use of a lost feature does not make later sessions inconclusive.
    """
    needed = [key for key, when in list(_last_needed.items()) if when >= since]
    unneeded = [(feature, path) for feature, path in list(_lost) if feature not in dict(needed)]
    return [
        *(NotChecked(feature, str(MissingName(path)), "inconclusive") for feature, path in needed),
        *(NotChecked(feature, str(MissingName(path))) for feature, path in unneeded),
    ]


def as_missing_name(error: BaseException) -> MissingName | None:
    """Return the error as a ``MissingName`` if it says that torch lacks a name, and otherwise None.

    That covers what cannot be looked up beforehand, such as the private attributes of torch's instances.
    """
    if isinstance(error, MissingName):
        return error
    path = ""
    if isinstance(error, ModuleNotFoundError):
        path = error.name or ""
    elif isinstance(error, ImportError) and error.name:
        path = f"{error.name}.{getattr(error, 'name_from', None) or '...'}"  # Python 3.12 added name_from
    elif isinstance(error, AttributeError) and error.name:
        if isinstance(error.obj, type(sys)):
            path = f"{error.obj.__name__}.{error.name}"
        elif error.name.startswith("_"):
            owner = error.obj if isinstance(error.obj, type) else type(error.obj)
            path = f"{owner.__module__}.{owner.__qualname__}.{error.name}"
    return MissingName(path) if path.startswith("torch.") else None


@contextmanager
def raising_missing_names() -> Iterator[None]:
    """Turn an error in this block into ``MissingName`` if torch's lack of a name, such as ``nn.Module``, caused it."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if missing_name := as_missing_name(error):
            raise missing_name from None
        raise


@contextmanager
def exiting_on_missing_names() -> Iterator[None]:
    """End a job's process with one line if this block meets a missing name. The script must not run on unaudited."""
    try:
        with raising_missing_names():
            yield
    except MissingName as error:
        raise SystemExit(f"dpaudit: {error}") from None
