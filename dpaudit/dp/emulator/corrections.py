"""Hands a replica the one-device result of an operation that goes wrong there, so that what follows can be judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dpaudit.core import frames

OperationKey = tuple[str, frames.Site, str | None]  # its name, its line and its module


@dataclass
class Correction:
    """The one-device results of one operation, from which each replica takes its rows."""

    axis: int  # of the samples in the result
    size: int  # how many there are
    values: list[Tensor] = field(default_factory=list)  # for each visit; the first whole run stores them

    def share(self, visit: int, rows: Sequence[int]) -> Tensor | None:
        """Return these samples' rows of the result at the operation's n-th visit, or None if it cannot be cut."""
        if visit >= len(self.values) or (value := self.values[visit]).dim() <= self.axis:
            return None
        if value.shape[self.axis] % self.size or value.dtype == torch.int64:  # row numbers mean nothing in a chunk
            return None
        by_sample = value.unflatten(self.axis, (self.size, -1))
        return by_sample[(slice(None),) * self.axis + (list(rows),)].flatten(self.axis, self.axis + 1)
