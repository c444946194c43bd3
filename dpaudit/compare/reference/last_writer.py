"""In the reference: the line that last gave each tensor its values. It is kept on the storage, which views share."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dpaudit.core import frames
from dpaudit.report.records import Location
from dpaudit.virtual.tags import tag_carrier, tag_carriers

_STAMP = "dpaudit_stamp"
_COPIES = frozenset(["to", "cuda", "cpu", "float", "half", "bfloat16", "clone", "contiguous", "__deepcopy__"])
FREEZES = ("requires_grad_", "__set_requires_grad__")
_DRAWS = ("rand", "uniform", "normal", "orthogonal")


class LastWrite(NamedTuple):
    site: frames.Site
    operation: str
    moment: int  # of the state

    @property
    def is_draw(self) -> bool:
        return any(word in self.operation for word in _DRAWS)


def of(tensor: Tensor) -> LastWrite | None:
    return getattr(tag_carrier(tensor), _STAMP, None)


def place(tensor: Tensor) -> Location | None:
    return frames.location(stamp.site) if (stamp := of(tensor)) else None


def written(tensor: Tensor, operation: str, moment: int) -> None:
    setattr(tag_carrier(tensor), _STAMP, LastWrite(frames.current_site(), operation, moment))


def made(result: Tensor, operands: Sequence[Tensor], operation: str, moment: int) -> None:
    storage, *sources = tag_carriers([result, *operands])
    if not any(storage is source for source in sources):
        copied = getattr(sources[0], _STAMP, None) if sources and operation in _COPIES else None
        setattr(storage, _STAMP, copied or LastWrite(frames.current_site(), operation, moment))
