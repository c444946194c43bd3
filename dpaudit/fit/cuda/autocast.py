"""CUDA's autocast with real half-precision tensors, and its cache of cast weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private.modes import no_autocast, no_function_modes
from dpaudit.fit.evidence import Role
from dpaudit.fit.inside.ledger import Ledger
from dpaudit.virtual import autocast
from dpaudit.virtual.machine import Machine
from dpaudit.virtual.operators import named
from dpaudit.virtual.placement import run

__tracebackhide__ = True

# Autocast asks these for a float32 result, and does not cast their operand first.
_TAKE_DTYPE = named("softmax log_softmax sum", torch, Tensor)


class HalfPrecision:
    """Runs functions under autocast. Other virtual GPUs compute in float32 and round, which takes more memory."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cast_weights: dict[int, tuple[Tensor, Tensor]] = {}  # by id, with the weight, which keeps that id

    def clear_cache(self) -> None:
        """Drop the cast weights, as leaving the outermost autocast block does."""
        self._cast_weights.clear()

    def __call__(
        self, machine: Machine, lower: torch.dtype | None, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run a function in the dtype ``lower``, or with None in float32, and return its result."""
        with no_autocast():
            if lower is None and func in _TAKE_DTYPE and args and args[0].dtype in (torch.float16, torch.bfloat16):
                return run(machine, func, args, {**kwargs, "dtype": torch.float32})
            if func is private_memory.cross_entropy and len(args) == 6 and not (args[1].is_floating_point() or args[5]):
                # Autocast reaches only its second half.
                logs = run(machine, torch.log_softmax, (args[0], int(args[0].dim() > 1)), {})
                return run(machine, private_memory.nll_loss, (self._cast(machine, logs, None), *args[1:5]), {})
            cast = [self._cast(machine, value, lower) for value in reversed(args)]  # the order of C++'s arguments
            cast_kwargs = {name: self._cast(machine, value, lower) for name, value in kwargs.items()}
            return run(machine, func, cast[::-1], cast_kwargs)

    def _cast(self, machine: Machine, value: Any, lower: torch.dtype | None) -> Any:
        with no_function_modes():
            is_weight = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
            is_cached = is_weight and value.dtype is torch.float32 and torch.is_autocast_cache_enabled()
        if lower is None or not is_cached or torch.is_inference_mode_enabled():
            return autocast.cast(machine, value, lower or torch.float32)
        if id(value) not in self._cast_weights:
            with torch.enable_grad(), self._ledger.making(Role.WEIGHT_CASTS):
                self._cast_weights[id(value)] = value, autocast.cast(machine, value, lower)
        return self._cast_weights[id(value)][1]
