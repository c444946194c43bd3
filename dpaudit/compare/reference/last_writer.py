"""Remembers the line that last gave each of the reference's tensors its values. Views share it with their base."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.storage_tags import StorageTag, tag_carriers
from dpaudit.report.records import Location

_COPIES = frozenset(["to", "cuda", "cpu", "float", "half", "bfloat16", "clone", "contiguous", "__deepcopy__"])
FREEZES = ("requires_grad_", "__set_requires_grad__")
_DRAWS = ("rand", "uniform", "normal", "orthogonal")


class LastWrite(NamedTuple):
    """The line and the operation that last wrote a tensor."""

    site: frames.Site
    operation: str
    moment: int  # by ``ReplayState.moment``

    @property
    def is_draw(self) -> bool:
        """Whether the operation's name is that of a random draw or initialisation."""
        return any(word in self.operation for word in _DRAWS)


_LAST_WRITE: StorageTag[LastWrite] = StorageTag("dpaudit_last_write")


def of(tensor: Tensor) -> LastWrite | None:
    """Return the tensor's last write, or None if none was seen."""
    return _LAST_WRITE.get(tensor)


def place(tensor: Tensor) -> Location | None:
    """Return the line of the tensor's last write, or None."""
    return frames.location(write.site) if (write := of(tensor)) else None


def written(tensor: Tensor, operation: str, moment: int) -> None:
    """Note that the current line changes this tensor in place."""
    _LAST_WRITE.set(tensor, LastWrite(frames.current_site(), operation, moment))


def made(result: Tensor, operands: Sequence[Tensor], operation: str, moment: int) -> None:
    """Note that the current line has made this result. A view or a copy keeps the line of its source."""
    storage, *sources = tag_carriers([result, *operands])
    if not any(storage is source for source in sources):
        copied = of(operands[0]) if sources and operation in _COPIES else None
        _LAST_WRITE.set(result, copied or LastWrite(frames.current_site(), operation, moment))
