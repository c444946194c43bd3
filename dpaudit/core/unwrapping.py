"""Finds the user's module inside torch's wrappers: DataParallel, DDP, FSDP1, checkpointing and ``torch.compile``."""

from typing import Any

import torch
from torch import nn

from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.core.torch_private import modules as private_modules

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def module_inside(model: nn.Module, wrappers: tuple[type[nn.Module], ...] = PARALLEL_WRAPPERS) -> nn.Module:
    """Return ``model.module`` if the model is one of these wrappers and has it yet, or else the model itself."""
    inner = private_modules.submodules(model).get("module") if isinstance(model, wrappers) else None
    return model if inner is None else inner


def unwrap(model: Any, *, runnable: bool = False) -> Any:
    """Return the module inside any nesting of wrappers. What is not a module is returned as it is.

    With ``runnable``, FSDP1's and checkpointing's wrappers stay on, since calling the module without them would
    compute something else.
    """
    while issubclass(type(model), nn.Module):  # isinstance would wake a lazy proxy among the script's variables
        inner = module_inside(model)
        if not isinstance(inner, torch.jit.ScriptModule):
            inner = private_dynamo.uncompiled(inner) if runnable else private_modules.unwrapped(inner)
        if inner is model:
            break
        model = inner
    return model
