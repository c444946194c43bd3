"""Facts about a tensor's memory, such as its virtual GPU or the line that last wrote it.

A tag is an attribute of the tensor's storage, so views share it and it is freed with the memory::

    WRITER: StorageTag[int] = StorageTag("dpaudit_writer")
    WRITER.set(weight, 12)
    WRITER.get(weight[0])  # 12
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_function_modes

T = TypeVar("T")

_PLAIN = (torch.Tensor, torch.nn.Parameter)

# Stand-ins for the storages of tensors that have none. A tag on the tensor itself would be pickled with it.
_without_storage = WeakIdKeyDictionary()


def tag_carrier(tensor: torch.Tensor) -> Any:
    """Return the object that carries a tensor's tags: its storage or, for a wrapper subclass, its first part's."""
    with no_function_modes():
        if type(tensor) not in _PLAIN and (parts := private_tensors.wrapped_by(tensor)):
            return tag_carrier(parts[0])
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # sparse tensors and the wrappers of torch.func
            inner = private_tensors.behind_functorch(tensor)
            return _without_storage.setdefault(tensor, SimpleNamespace()) if inner is tensor else tag_carrier(inner)


def tag_carriers(tensors: list[torch.Tensor]) -> list[Any]:
    """Return each tensor's ``tag_carrier``, quickly enough to be called for every operation."""
    try:
        with no_function_modes():
            return [tensor.untyped_storage() if type(tensor) in _PLAIN else tag_carrier(tensor) for tensor in tensors]
    except RuntimeError:
        return list(map(tag_carrier, tensors))


@dataclass(frozen=True)
class StorageTag(Generic[T]):
    """One fact that is kept for each storage, under the attribute ``name``."""

    name: str

    def get(self, tensor: torch.Tensor) -> T | None:
        """Return the value for this tensor's storage, or None if it has none."""
        return getattr(tag_carrier(tensor), self.name, None)

    def set(self, tensor: torch.Tensor, value: T) -> None:
        """Set the value for this tensor and all its views."""
        setattr(tag_carrier(tensor), self.name, value)
