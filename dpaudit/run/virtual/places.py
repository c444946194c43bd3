"""Where a tensor pretends to live. The tag sits on its storage, so views share it."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.run.frames import Site
from dpaudit.run.torch_private import virtual as private
from dpaudit.run.torch_private.common import no_function_modes
from dpaudit.run.trees import tensors_in

_TAG = "dpaudit_place"

# A tag on such a tensor itself would be pickled with it.
_without_storage = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Place:
    index: int | None  # None: the host
    origin: Site | str | None = None  # the line that put the data there, or the name of the attribute that holds it
    certain: bool = True

    def __str__(self) -> str:
        return "cpu" if self.index is None else f"cuda:{self.index}"


HOST = Place(None)


def holder(tensor: torch.Tensor) -> Any:
    """The object that carries a tensor's tag."""
    with no_function_modes():
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # sparse tensors and the wrappers of torch.func
            inner = private.unwrapped(tensor)
            return _without_storage.setdefault(tensor, SimpleNamespace()) if inner is tensor else holder(inner)


def tag_on(carrier: Any) -> Place | None:
    return getattr(carrier, _TAG, None)


def set_tag(carrier: Any, place: Place) -> None:
    setattr(carrier, _TAG, place)


def clear_tag(carrier: Any) -> None:
    vars(carrier).pop(_TAG, None)


def adopt(values: Any, place: Place) -> None:
    """Give a place to those of these tensors that have none, because they were made out of sight."""
    for tensor in tensors_in(values):
        if tag_on(held := holder(tensor)) is None:
            set_tag(held, place)
