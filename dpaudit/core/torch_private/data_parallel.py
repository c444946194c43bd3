"""Private names of nn.DataParallel: scatter, replicate, gather and the replicas' parameters."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch._utils import ExceptionWrapper

__all__ = ["ExceptionWrapper"]


# torch.nn.parallel hides these modules behind functions of the same names.
data_parallel_module: Any = importlib.import_module("torch.nn.parallel.data_parallel")
scatter_gather_module: Any = importlib.import_module("torch.nn.parallel.scatter_gather")

BROADCAST = (importlib.import_module("torch.nn.parallel.replicate"), "_broadcast_coalesced_reshape")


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
