"""Resolves the ``batch_dims`` that a user declares against the arguments of a call."""

from typing import Any

from dpaudit.core import axis_spec
from dpaudit.core.batch import Axes, Batch
from dpaudit.dp.wrappers import Target


def declared_axes(batch_dims: Any, target: Target, batch: Batch) -> Axes:
    """Return the declared batch axis of each input, by path. Empty if none is declared."""
    if batch_dims is None:
        return {}
    return axis_spec.resolve("batch_dims", batch_dims, target.module, batch, axis_spec.UNSET)
