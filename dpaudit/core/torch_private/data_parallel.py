"""Private names of nn.DataParallel: scatter, replicate, gather and the replicas' parameters."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from dpaudit.core.torch_private.lookup import Feature, find, required

# torch.nn.parallel hides these modules behind functions of the same names.
data_parallel_module = required("torch.nn.parallel.data_parallel")
scatter_gather_module = required("torch.nn.parallel.scatter_gather")

_REPLICATE = Feature("DataParallel's replicas on virtual GPUs", used_by=["torch.nn.DataParallel.replicate"])
BROADCAST = _REPLICATE.patch_point("torch.nn.parallel.replicate._broadcast_coalesced_reshape")

# Carries an error out of a replica's thread or a loader's worker.
ExceptionWrapper = find("torch._utils.ExceptionWrapper", Feature("unemulated calls in replicas and loader workers"))


class _WatchedParameters(dict[str, Any]):
    """A replica's empty parameter registry, which calls ``on_read`` when it is read."""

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
    """Yield the ``__dict__`` of each module in a replica whose original has parameters."""
    return (vars(module) for module in root.modules() if vars(module).get("_former_parameters"))


def watch_parameters(replica: nn.Module, on_read: Callable[[], None]) -> None:
    """Call ``on_read`` whenever code asks a replica for its parameters, of which ``replicate`` leaves it none."""
    for attributes in _replicas_with_parameters(replica):
        if isinstance(attributes.get("_parameters"), dict):
            attributes["_parameters"] = registry = _WatchedParameters(attributes["_parameters"])
            registry.on_read = on_read


def give_back_parameters(replica: nn.Module) -> None:
    """Register a replica's copies of the weights as its parameters, so that ``parameters()`` yields them."""
    for attributes in _replicas_with_parameters(replica):
        attributes["_parameters"] = {**attributes["_parameters"], **attributes["_former_parameters"]}
