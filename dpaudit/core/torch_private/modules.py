"""Private names of nn.Module: its registries and hooks, the wrappers around it, and batch norm."""

from operator import attrgetter
from typing import Any

from torch import nn

from dpaudit.core.torch_private import deepspeed as private_deepspeed
from dpaudit.core.torch_private.lookup import Feature, find

# The dicts in which a module keeps what reads as its attributes. A replica has its own.
REGISTRIES = ("_parameters", "_buffers", "_modules")
# Each returns one of a module's dicts of hooks.
HOOKS = attrgetter("_forward_hooks"), attrgetter("_forward_pre_hooks")
# The attributes in which the wrappers of FSDP1, activation checkpointing and torch.compile keep their modules.
WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")

# The base class of every batch norm. The public classes stand in for it, though libraries subclass it too.
BatchNorm = find("torch.nn.modules.batchnorm._BatchNorm") or (
    nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
)
_SYNC_BATCH_NORM = Feature("SyncBatchNorm on virtual GPUs", used_by=["torch.nn.SyncBatchNorm.forward"])
SYNC_BATCH_NORM = _SYNC_BATCH_NORM.patch_point("torch.nn.modules.batchnorm.sync_batch_norm")

_BACKWARD_HOOKS = Feature(
    "the devices of gradients in backward hooks",
    used_by=["torch.nn.Module.register_backward_hook", "torch.nn.Module.register_full_backward_hook"],
)
FULL_HOOK_GRADIENTS = _BACKWARD_HOOKS.patch_point("torch.utils.hooks.BackwardHook._pack_with_none")
MODULE_HOOK_CALL = _BACKWARD_HOOKS.patch_point("torch.nn.modules.module._WrappedHook.__call__")


def submodules(module: nn.Module) -> dict[str, Any]:
    """Return the registry of a module's children, or an empty dict before its ``__init__``."""
    return vars(module).get("_modules", {})


def original_class_name(module: nn.Module) -> str:
    """Return ``class_name``, or for a TorchScript module the name of the class that it was made from."""
    return getattr(module, "original_name", None) or class_name(module)


def uses_local_batch_statistics(layer: nn.Module) -> bool:
    """Return whether it is a batch norm that takes its statistics from this rank's batch alone."""
    local = isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
    scripted = getattr(layer, "original_name", "").startswith("BatchNorm")
    return (local or scripted) and (layer.training or layer.running_mean is None)


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the dicts of a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def refresh_cached_weights(module: nn.Module) -> None:
    """Make an RNN read its parameters again. It keeps a list of them, which goes stale when they are replaced."""
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside any wrappers of ``WRAPPED``, and inside DeepSpeed's engine."""
    children = submodules(model := private_deepspeed.module_in_engine(model))
    inner = next((children[name] for name in WRAPPED if name in children), None)
    return model if inner is None else unwrapped(inner)


def class_name(model: nn.Module) -> str:
    """Return the name of the script's class, behind wrappers and behind the subclass that ``fully_shard`` makes."""
    model_class = type(unwrapped(model))
    return (model_class.__bases__[-1] if model_class.__bases__[0].__name__ == "FSDPModule" else model_class).__name__


def unwrapped_name(name: str) -> str:
    """Return a dotted parameter or module name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)
