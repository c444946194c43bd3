"""Where a tensor pretends to live. The tag sits on its storage, so views share it."""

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
    """The object that carries a tensor's tag. A wrapper is where its first part is."""
    with no_function_modes():
        if type(tensor) not in _PLAIN and (parts := private_tensors.wrapped_by(tensor)):
            return tag_carrier(parts[0])
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # sparse tensors and the wrappers of torch.func
            inner = private_tensors.behind_functorch(tensor)
            return _without_storage.setdefault(tensor, SimpleNamespace()) if inner is tensor else tag_carrier(inner)


def tag_carriers(tensors: list[torch.Tensor]) -> list[Any]:
    """The same for an operation's tensors. This is the hot path."""
    try:
        with no_function_modes():
            return [tensor.untyped_storage() if type(tensor) in _PLAIN else tag_carrier(tensor) for tensor in tensors]
    except RuntimeError:
        return list(map(tag_carrier, tensors))


def tag_on(carrier: Any) -> DeviceTag | None:
    return getattr(carrier, TAG, None)


def set_tag(carrier: Any, tag: DeviceTag) -> None:
    setattr(carrier, TAG, tag)


def clear_tag(carrier: Any) -> None:
    vars(carrier).pop(TAG, None)


def adopt(values: Any, tag: DeviceTag) -> None:
    """Give a place to those of these tensors that have none, because they were made out of sight."""
    for tensor in tensors_in(values):
        if tag_on(held := tag_carrier(tensor)) is None:
            set_tag(held, tag)
