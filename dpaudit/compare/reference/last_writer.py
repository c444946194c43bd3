"""In the reference: the line that last gave each tensor its values. It is kept on the storage, which views share."""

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
    site: frames.Site
    operation: str
    moment: int  # by ``ReplayState.moment``

    @property
    def is_draw(self) -> bool:
        return any(word in self.operation for word in _DRAWS)


_LAST_WRITE: StorageTag[LastWrite] = StorageTag("dpaudit_last_write")


def of(tensor: Tensor) -> LastWrite | None:
    return _LAST_WRITE.get(tensor)


def place(tensor: Tensor) -> Location | None:
    return frames.location(stamp.site) if (stamp := of(tensor)) else None


def written(tensor: Tensor, operation: str, moment: int) -> None:
    _LAST_WRITE.set(tensor, LastWrite(frames.current_site(), operation, moment))


def made(result: Tensor, operands: Sequence[Tensor], operation: str, moment: int) -> None:
    storage, *sources = tag_carriers([result, *operands])
    if not any(storage is source for source in sources):
        copied = of(operands[0]) if sources and operation in _COPIES else None
        _LAST_WRITE.set(result, copied or LastWrite(frames.current_site(), operation, moment))
