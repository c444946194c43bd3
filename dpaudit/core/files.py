"""File operations that also work on Windows while another process has the file open. Does not import torch."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_PAUSES = tuple(0.001 * 2**attempt for attempt in range(11))  # in seconds; two in all


def when_free(operation: Callable[..., Result], *args: Any) -> Result:
    """Return ``operation(*args)``, trying again for two seconds while it raises ``PermissionError``.

    Windows refuses to replace or remove a file that anyone has open, and to open one that is being replaced.
    """
    for pause in _PAUSES:
        with suppress(PermissionError):
            return operation(*args)
        time.sleep(pause)
    return operation(*args)
