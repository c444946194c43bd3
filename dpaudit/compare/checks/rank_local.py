"""Follows, under tensor parallelism, a result that comes from one rank's part of a tensor and is never combined.

Such a result has one device's size on each rank, but other values. That is right for a partial sum, until an all_reduce
completes it. One that reaches the loss is the line to mend.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.evidence import Origin
from dpaudit.core.storage_tags import tag_carrier


class _Mark(NamedTuple):
    origin: Origin
    is_partial_sum: bool


def are_equal(theirs: Sequence[Summary]) -> bool:
    """Return whether the ranks have one and the same result. Like all here, it only chooses the line."""
    first = theirs[0]
    near = 1e-6 * math.sqrt(first.squares * first.size)
    return all(
        abs(other.total - first.total) <= near and math.isclose(other.squares, first.squares) for other in theirs
    )


class RankLocalResults:
    """Marks the results of one step that differ between the ranks of a tensor-parallel group, with their first line."""

    def __init__(self) -> None:
        self._marks: Any = WeakIdKeyDictionary()  # by storage
        self.in_loss: Origin | None = None

    def on_result(
        self, origin: Origin, ours: Summary, theirs: Sequence[Summary], operands: Sequence[Tensor], result: Tensor
    ) -> None:
        """Note a result. ``theirs`` are those of one tensor-parallel group."""
        size = math.sqrt(theirs[0].squares * theirs[0].size)
        inherited = [mark for tensor in (*operands, result) if (mark := self._marks.get(tag_carrier(tensor)))]
        if are_equal(theirs):
            self._marks.pop(tag_carrier(result), None)
        elif inherited:
            self._marks[tag_carrier(result)] = min(inherited, key=lambda mark: mark.is_partial_sum)
        elif theirs[0].size == ours.size:
            is_sum = abs(sum(other.total for other in theirs) - ours.total) <= 1e-2 * size
            self._marks[tag_carrier(result)] = _Mark(origin, is_sum)

    def on_operation(self, operation: str, operands: Sequence[Tensor]) -> None:
        """Take the mark off a tensor that the ranks combine."""
        if operation == "all_reduce" and operands:
            self._marks.pop(tag_carrier(operands[0]), None)

    def before_backward(self, loss: Tensor) -> None:
        """Set ``in_loss`` if a marked result has gone into this loss."""
        if self.in_loss is None and (mark := self._marks.get(tag_carrier(loss))):
            self.in_loss = mark.origin
