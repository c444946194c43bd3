"""Private names of torch.compile."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

never_compiled: Callable[[Any], Any] = torch._disable_dynamo  # imports dynamo at the first call, and not before


def hides_kernels(model: torch.nn.Module) -> bool:
    """Whether it may run as TorchScript or as a compiled graph."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs")) or any(
        isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()
    )


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a ``torch.compile`` wrapper."""
    return module._orig_mod if "_orig_mod" in module._modules else module  # type: ignore[return-value]


def make_eager(module: nn.Module) -> bool:
    """Take compilation off a module and its children, in place. True if there was any."""
    found = vars(module).pop("_compiled_call_impl", None) is not None
    for name, child in list(module._modules.items()):
        if child is not None and uncompiled(child) is not child:
            module._modules[name] = uncompiled(child)
            found = True
    return found


def eager_functions() -> AbstractContextManager[Any]:
    """Compiled functions run as plain Python. Dynamo is slow to import, and unless it was, nothing is compiled."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return torch._dynamo.config.patch(disable=True)


def eager_compilation() -> Any:
    """A context in which compiled models run as they are written."""
    return importlib.import_module("torch._dynamo").config.patch(disable=True)
