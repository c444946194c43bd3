"""Private names of nn.Module: its registries and hooks, the wrappers around it, and batch norm."""

from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils import hooks

__all__ = ["BatchNorm"]


# The dicts in which a module keeps what reads as its attributes. A replica has its own.
REGISTRIES = ("_parameters", "_buffers", "_modules")
HOOKS = attrgetter("_forward_hooks"), attrgetter("_forward_pre_hooks")
SYNC_BATCH_NORM = (torch.nn.modules.batchnorm, "sync_batch_norm")

# Where the wrappers of FSDP1, activation checkpointing and torch.compile keep their modules.
WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
FULL_HOOK_GRADIENTS = (hooks.BackwardHook, "_pack_with_none")
MODULE_HOOK_CALL = (torch.nn.modules.module._WrappedHook, "__call__")


def submodules(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_modules", {})


def original_class_name(module: nn.Module) -> str:
    return getattr(module, "original_name", None) or class_name(module)


def uses_batch(layer: torch.nn.Module) -> bool:
    """Whether it is a batch norm that takes its statistics from this rank's batch alone."""
    local = isinstance(layer, BatchNorm) and not isinstance(layer, torch.nn.SyncBatchNorm)
    scripted = getattr(layer, "original_name", "").startswith("BatchNorm")
    return (local or scripted) and (layer.training or layer.running_mean is None)


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers, module._modules


def refresh_cached_weights(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def unwrapped(model: nn.Module) -> nn.Module:
    children = vars(model).get("_modules", {})
    inner = next((children[name] for name in WRAPPED if name in children), None)
    return model if inner is None else unwrapped(inner)


def class_name(model: nn.Module) -> str:
    """``fully_shard`` gives a module a class of its own making."""
    kind = type(unwrapped(model))
    return (kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind).__name__


def own_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED)
