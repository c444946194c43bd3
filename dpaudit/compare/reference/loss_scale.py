"""Lowers the reference's loss scale where only its own gradients overflow, so that later steps can be compared.

A GradScaler keeps the ranks' gradients just below float16's limit. If a fault makes those N times too small, one
device's are beyond that limit in every step. The scale is divided out before the gradients are compared.
"""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

from torch.amp import GradScaler

from dpaudit.compare.events import scalers
from dpaudit.compare.events.callbacks import Callbacks
from dpaudit.core.imports import patched_on_import
from dpaudit.core.listeners import notifying

__tracebackhide__ = True

BACKOFF = 1 / 16  # a power of two, which rounds alike
MOST_BACKOFFS = 2  # beyond that the scale is not the cause, and small gradients would underflow


class LossScale:
    """Changes a scale between ``update`` and the next loss, where no gradient has it and the script sees no skip."""

    def __init__(self) -> None:
        self._has_overflowed = False  # since the last update
        self._too_high: GradScaler | None = None
        self._backoffs: Counter[int] = Counter()  # by the scaler's id

    def on_own_overflow(self) -> None:
        """Note that the reference's gradients are not finite, and the ranks' are."""
        self._has_overflowed = True

    def _after_update(self, result: None, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        if self._has_overflowed and self._backoffs[id(scaler)] < MOST_BACKOFFS:
            self._too_high = scaler
        self._has_overflowed = False

    def _before_scale(self, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        if scaler is self._too_high:
            self._too_high = None
            self._backoffs[id(scaler)] += 1
            scaler.update(scaler.get_scale() * BACKOFF)

    def observing(self, callbacks: Callbacks) -> AbstractContextManager[None]:
        """Return a block whose scalers are followed."""
        updates = scalers.rows("update", callbacks.after(self._after_update))
        return patched_on_import([*updates, *scalers.rows("scale", notifying(callbacks.guarded(self._before_scale)))])
