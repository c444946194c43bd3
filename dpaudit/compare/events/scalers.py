"""Hooks torch's GradScalers, so that ``before_unscale`` sees each step's gradients before their test for overflow."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from dpaudit.compare.events import weights
from dpaudit.compare.events.callbacks import Callbacks
from dpaudit.core.imports import Row, patched_on_import
from dpaudit.core.listeners import notifying

__tracebackhide__ = True

# FSDP1's inherits `step`, and has the other methods of its own.
_PLAIN, _SHARDED = ("torch.amp", "GradScaler"), ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler")


def rows(method: str, replace: Callable[[Any], Any]) -> list[Row]:
    """Return the rows for ``patched_on_import`` that replace this method in each of torch's scalers."""
    return [(module, f"{name}.{method}", replace) for module, name in (_PLAIN, _SHARDED)]


def unscaling(callbacks: Callbacks) -> AbstractContextManager[None]:
    """Return a block in which gradients are unscaled before each step, and ``before_unscale`` is called before that.

    A fused optimizer would unscale them inside its step, after they have been compared.
    """
    unscaled: WeakSet[Optimizer] = WeakSet()  # those whose step is yet to come
    tried_at: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # the number of the step that each is to take
    stepped: WeakSet[Optimizer] = WeakSet()

    def before_unscale(scaler: GradScaler, optimizer: Optimizer) -> None:
        unscaled.add(optimizer)
        if scaler.is_enabled() and not callbacks.is_idle:
            with callbacks.working():
                callbacks.before_unscale(weights.gradients(callbacks.models.trained(optimizer, {})))

    def before_step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        tried_at[optimizer] = callbacks.step
        is_torchs = type(scaler).__module__.startswith("torch.")  # another may unscale out of our sight
        if is_torchs and scaler.is_enabled() and not callbacks.is_idle and optimizer not in unscaled:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if all(parameter.dtype != torch.float16 for parameter in parameters):  # which `unscale_` may refuse
                scaler.unscale_(optimizer)

    def after_step(result: Any, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        unscaled.discard(optimizer)
        if callbacks.step != tried_at.get(optimizer):
            stepped.add(optimizer)
            callbacks.held_back.discard(optimizer)
        elif optimizer not in stepped:
            callbacks.held_back.add(optimizer)

    step = "torch.amp", "GradScaler.step", notifying(before_step, after_step)
    return patched_on_import([*rows("unscale_", notifying(before_unscale)), step])
