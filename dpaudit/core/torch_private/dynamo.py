"""Private names of torch.compile."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from dpaudit.core.torch_private.lookup import Feature, find

_COMPILED_MODELS = Feature("compiled models")
_ScriptModule = find("torch.jit.ScriptModule")

# A decorator that keeps dynamo from tracing a function. It imports dynamo at the function's first call, and not before.
never_compiled: Callable[[Any], Any] = _COMPILED_MODELS.function("torch._disable_dynamo", lambda function: function)


def has_compiled_graphs() -> bool:
    """Return whether ``torch.compile`` has made any graph in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def hides_kernels(model: nn.Module) -> bool:
    """Return whether the model may run as TorchScript or as a compiled graph, whose operators are not all seen."""
    return has_compiled_graphs() or any(isinstance(layer, _ScriptModule) for layer in model.modules())


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module inside a ``torch.compile`` wrapper, or else the module itself."""
    return module._orig_mod if "_orig_mod" in module._modules else module  # type: ignore[return-value]


def make_eager(module: nn.Module) -> bool:
    """Take compilation off a module and its children, in place. Return whether there was any."""
    was_compiled = vars(module).pop("_compiled_call_impl", None) is not None
    for name, child in list(module._modules.items()):
        if child is not None and uncompiled(child) is not child:
            module._modules[name] = uncompiled(child)
            was_compiled = True
    return was_compiled


def eager_functions() -> AbstractContextManager[Any]:
    """Return a context manager in which compiled functions run as plain Python, without importing dynamo for it."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return eager_compilation()


def eager_compilation() -> AbstractContextManager[Any]:
    """Return a context manager in which ``torch.compile`` compiles nothing. This imports dynamo."""
    config = find("torch._dynamo.config")
    return config.patch(disable=True) if _COMPILED_MODELS.has(config) else nullcontext()
