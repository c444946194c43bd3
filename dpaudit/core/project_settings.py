"""``[tool.dpaudit]`` in pyproject.toml: a project's defaults for the commands and the plugin. Does not import torch."""

import difflib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpaudit.core import options
from dpaudit.report.ignoring import Ignore

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class ProjectSettings:
    """The validated keys of ``[tool.dpaudit]``, with defaults for those that it leaves out."""

    ignore: tuple[str, ...] = ()
    fail_on: str = "warning"
    gpus: int | None = None
    ranks: int | None = None
    replicas: int | None = None


class SettingsError(ValueError):
    """A ``[tool.dpaudit]`` that cannot be used. ``keys`` are those that it sets, as far as it could be parsed."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = frozenset(keys)


def _rules(key: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise TypeError(f'{key} must be a list, such as ["idle-replica"], not {value!r:.40}')
    Ignore(value)
    return tuple(value)


_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "ignore": _rules,
    "fail-on": lambda key, value: options.choice(key, value, options.FAIL_LEVELS),
    "gpus": options.device_count,
    "ranks": options.device_count,
    "replicas": options.device_count,
}


def project_settings(start: Path) -> ProjectSettings:
    """Return the settings of the nearest pyproject.toml that has the table, from ``start`` upwards.

    Raises SettingsError if they are wrong.
    """
    for folder in (start, *start.parents):
        file, table = folder / "pyproject.toml", None
        try:
            if (table := _read_table(file)) is not None:
                return ProjectSettings(
                    **{key.replace("-", "_"): _validated(key, value) for key, value in table.items()}
                )
        except (TypeError, ValueError, RecursionError) as error:
            raise SettingsError(f"{file}: [tool.dpaudit]: {error}", table or ()) from None
    return ProjectSettings()


def _read_table(file: Path) -> dict[str, Any] | None:
    """Return the file's ``[tool.dpaudit]``, or None if there is no such file or table."""
    try:
        content = file.read_bytes()
    except OSError:
        return None
    if b"dpaudit" not in content:  # a damaged file that is not about us is not ours to refuse
        return None
    tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    table = tools.get("dpaudit") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise TypeError(f"it must be a table, not {table!r:.40}")
    return table


def _validated(key: str, value: Any) -> Any:
    if key in _VALIDATORS:
        return _VALIDATORS[key](key, value)
    close = difflib.get_close_matches(key, _VALIDATORS, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(_VALIDATORS)}"
    raise ValueError(f"unknown key {key!r}; {hint}")
