"""``dpaudit.compare_devices``: the CPU against the GPU, operation by operation."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import nn

from dpaudit.core import options
from dpaudit.core.session import Session
from dpaudit.ops.replay import driver
from dpaudit.report.report import Report


def compare_devices(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Any = None,
    *,
    ignore: str | Iterable[str] = (),
    save_repro: str | os.PathLike[str] | None = None,
) -> Report:
    """Call ``model`` where it lives, and replay each operation, forward and backward, on the other device.

    Both devices get the same inputs in the same layout, so rounding does not pile up and the operation that
    disagrees is named. ``save_repro`` is a folder for scripts that reproduce such operations. Without a GPU,
    only the operation checks run.
    """
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise TypeError(f"model must be a module or a function, not a class: pass an instance, {model.__name__}(...)")
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    args, kwargs = options.call_arguments(args, kwargs)
    return driver.compare_call(model, args, kwargs, Session(ignore=ignore), _repro_folder(save_repro))


def _repro_folder(save_repro: Any) -> Path | None:
    """Return ``save_repro`` as the path of a folder that exists or can be made."""
    if save_repro is None:
        return None
    if not isinstance(save_repro, str | os.PathLike):
        raise TypeError(f"save_repro must be the path of a folder, not {type(save_repro).__name__}")
    folder = Path(save_repro)
    if not (nearest := next(path for path in (folder, *folder.absolute().parents) if path.exists())).is_dir():
        raise ValueError(f"save_repro must be a folder, but {nearest} is a file")
    return folder
