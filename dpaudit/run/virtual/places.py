"""Where a tensor pretends to live. The tag sits on its storage, so views share it."""

from dataclasses import dataclass
from typing import Any

import torch

from dpaudit.run.frames import Site

_TAG = "dpaudit_place"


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
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # sparse, lazy and functorch tensors have no storage
        return tensor


def tag_on(carrier: Any) -> Place | None:
    return getattr(carrier, _TAG, None)


def set_tag(carrier: Any, place: Place) -> None:
    setattr(carrier, _TAG, place)


def clear_tag(carrier: Any) -> None:
    vars(carrier).pop(_TAG, None)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among an operation's arguments or results. This is the hot path, so only sequences are opened."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found
