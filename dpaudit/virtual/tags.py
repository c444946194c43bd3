"""Device tags, which say what virtual device a tensor is on. A tag sits on the storage, so views share it."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core import frames
from dpaudit.core.frames import Site
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.report.records import Location

TAG = "dpaudit_place"
_PLAIN = (torch.Tensor, torch.nn.Parameter)

# A tag on such a tensor itself would be pickled with it.
_without_storage = WeakIdKeyDictionary()


@dataclass(frozen=True)
class DeviceTag:
    """A tensor's virtual device, and how it got there. One that is not ``certain`` is a guess and is never refused."""

    index: int | None  # None: the host
    origin: Site | str | None = None  # the line that put the data there, or the name of the attribute that holds it
    certain: bool = True

    @property
    def location(self) -> Location | None:
        return frames.location(self.origin) if isinstance(self.origin, tuple) else None

    def __str__(self) -> str:
        return "cpu" if self.index is None else f"cuda:{self.index}"


HOST = DeviceTag(None)


def tag_carrier(tensor: torch.Tensor) -> Any:
    """Return the object that holds a tensor's tag, usually its storage. A wrapper subclass uses its first part's."""
    with no_function_modes():
        if type(tensor) not in _PLAIN and (parts := private_tensors.wrapped_by(tensor)):
            return tag_carrier(parts[0])
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # sparse tensors and the wrappers of torch.func
            inner = private_tensors.behind_functorch(tensor)
            return _without_storage.setdefault(tensor, SimpleNamespace()) if inner is tensor else tag_carrier(inner)


def tag_carriers(tensors: list[torch.Tensor]) -> list[Any]:
    """Return ``tag_carrier`` of each tensor. This is the hot path of every operation."""
    try:
        with no_function_modes():
            return [tensor.untyped_storage() if type(tensor) in _PLAIN else tag_carrier(tensor) for tensor in tensors]
    except RuntimeError:
        return list(map(tag_carrier, tensors))


def tag_on(carrier: Any) -> DeviceTag | None:
    """Return the tag on a carrier, or None."""
    return getattr(carrier, TAG, None)


def set_tag(carrier: Any, tag: DeviceTag) -> None:
    """Put a tag on a carrier, in place of any that it has."""
    setattr(carrier, TAG, tag)


def clear_tag(carrier: Any) -> None:
    """Remove a carrier's tag, if it has one."""
    vars(carrier).pop(TAG, None)


def tag_untagged(values: Any, tag: DeviceTag) -> None:
    """Tag those of these tensors that have no tag, because the function mode did not see them being made."""
    for tensor in tensors_in(values):
        if tag_on(carrier := tag_carrier(tensor)) is None:
            set_tag(carrier, tag)
