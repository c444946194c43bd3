"""Observes the outermost calls of models: a call of a layer inside a model's forward is not one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dpaudit.core import taps
from dpaudit.core.patches import patched
from dpaudit.core.torch_private import autograd as private_autograd

__tracebackhide__ = True


def observing_model_calls(
    enter: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], bool],
    leave: Callable[[nn.Module, Any, bool], object],
) -> patched:
    """Return a block in which ``enter(module, args, kwargs)`` precedes each module call outside a model.

    ``enter`` returns whether that module is a model. If so, the calls inside it are not reported, and
    ``leave(module, output, returned)`` follows; if forward raised, ``output`` is None and ``returned`` is False.
    Recomputation in backward and tracing by ``torch.compile`` are left out.
    """
    in_model = False

    def observe(call: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal in_model
        if in_model or private_autograd.in_backward() or torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if not enter(module, args, kwargs):
            return call(*args, **kwargs)
        in_model, output, returned = True, None, False
        try:
            output = call(*args, **kwargs)
            returned = True
        finally:
            in_model = False
            leave(module, output, returned)
        return output

    return taps.tap(nn.Module, "__call__", observe)
