"""Validation of the options that entry points share, and the meaning of ``fail_on``. Does not import torch.

Each validator takes the option's name, for its message, and raises TypeError or ValueError.
"""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from dpaudit.report.records import Results

MAX_REPLICAS = 256
FAIL_LEVELS = {"warning": ("error", "warning"), "error": ("error",), "never": ()}

LogMode = Literal["new", "all"]  # log the calls that have new shapes, or every call
LOG_MODES: tuple[LogMode, ...] = ("new", "all")


def integer(name: str, value: Any) -> int:
    """Return the value as an int. NumPy's integers are accepted, and bools are not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__} ({value!r:.40})")
    return operator.index(value)


def device_count(name: str, value: Any) -> int:
    """Return a valid number of GPUs, ranks or replicas."""
    number = integer(name, value)
    if not 1 <= number <= MAX_REPLICAS:
        raise ValueError(f"{name} must be between 1 and {MAX_REPLICAS}, not {number}")
    return number


def batch_size(name: str, value: Any) -> int:
    """Return an int of at least 1."""
    if (number := integer(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {number}")
    return number


def several(name: str, values: Any, check: Callable[[str, Any], int]) -> list[int]:
    """Return one number, or an iterable of them, as a list whose entries have passed ``check``."""
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    numbers = [check(name, value) for value in (values if is_list else [values])]
    if not numbers:
        raise ValueError(f"{name} is empty, so nothing would be checked")
    return numbers


def choice(name: str, value: Any, allowed: Iterable[str]) -> str:
    """Return the value, which must be one of ``allowed``."""
    if value not in list(allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def log_mode(name: str, value: Any) -> LogMode | None:
    """Return which calls to log, or None for none. True stands for "all"."""
    if value is None or isinstance(value, bool):
        return "all" if value else None
    if value not in LOG_MODES:
        raise ValueError(f"{name} must be 'new' (calls with new shapes), 'all' (every call) or None, not {value!r}")
    return "all" if value == "all" else "new"


def call_arguments(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the model's arguments as a tuple and a dict. A bare tensor stands for one argument."""
    if hasattr(type(args), "__torch_function__"):
        args = (args,)
    if type(args) not in (tuple, list):
        hint = "; keyword arguments go in kwargs" if isinstance(args, Mapping) else ""
        raise TypeError(
            f"args must be a tuple of the model's positional arguments, or one tensor, not {type(args).__name__}: "
            f"write args=(value,){hint}"
        )
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise TypeError(f"kwargs must be a dict from argument names to values, not {type(kwargs).__name__}")
    return tuple(args), dict(kwargs)


def refuse_notebook(path: str) -> None:
    """Raise ValueError if ``path`` names a Jupyter notebook. Python would run its JSON, and fail or do nothing."""
    if os.path.splitext(path)[1].lower() == ".ipynb":
        raise ValueError(
            f"{path!r} is a notebook: convert it with `jupyter nbconvert --to script` and name the .py file, "
            "or run its training inside `with dpaudit.watch(gpus=2):`"
        )


def has_failing_finding(results: Results, fail_on: str) -> bool:
    """Return whether a finding is at least as severe as ``fail_on``."""
    return any(finding.severity in FAIL_LEVELS[fail_on] for finding in results.findings)


def fails(results: Results, fail_on: str) -> bool:
    """Return whether the results fail a test or a command.

    An inconclusive audit may hide an error, so only "never" lets it through.
    """
    return has_failing_finding(results, fail_on) or (fail_on != "never" and bool(results.undecided))
