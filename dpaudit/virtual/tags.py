"""Device tags, which say what virtual device a tensor is on. A tag sits on the storage, so views share it."""

from dataclasses import dataclass
from typing import Any

from dpaudit.core import frames
from dpaudit.core.frames import Site
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.trees import tensors_in
from dpaudit.report.records import Location

TAG = "dpaudit_place"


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
