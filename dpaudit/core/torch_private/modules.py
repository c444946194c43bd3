"""The private state of modules, replicas and autograd graphs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import nn

no_autocast: Callable[[], Any] = torch._C._DisableAutocast
standard_gamma, sample_dirichlet = torch._standard_gamma, torch._sample_dirichlet

# The dicts in which a module keeps what reads as its attributes. A replica has its own.
REGISTRIES = ("_parameters", "_buffers", "_modules")
HOOKS = attrgetter("_forward_hooks"), attrgetter("_forward_pre_hooks")


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers, module._modules


def refresh_cached_weights(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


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


class _NoParameters(dict[str, Any]):
    """A replica's empty parameter registry, which tells when it is asked."""

    on_read: Callable[[], None]

    def items(self) -> Any:
        self.on_read()
        return super().items()

    def values(self) -> Any:
        self.on_read()
        return super().values()

    def __missing__(self, key: str) -> Any:
        self.on_read()
        raise KeyError(key)


def _replicas_with_parameters(root: nn.Module) -> Iterator[dict[str, Any]]:
    return (vars(module) for module in root.modules() if vars(module).get("_former_parameters"))


def watch_parameters(replica: nn.Module, on_read: Callable[[], None]) -> None:
    for attributes in _replicas_with_parameters(replica):
        if isinstance(attributes.get("_parameters"), dict):
            attributes["_parameters"] = registry = _NoParameters(attributes["_parameters"])
            registry.on_read = on_read


def give_back_parameters(replica: nn.Module) -> None:
    for attributes in _replicas_with_parameters(replica):
        attributes["_parameters"] = {**attributes["_parameters"], **attributes["_former_parameters"]}


def custom_function(node: Any) -> Any:
    """The ``autograd.Function`` class behind a graph node, if there is one."""
    return getattr(node, "_forward_cls", None)
