"""Follows the few samples that a script picks out of an evaluation's outputs to show them, as with ``scores[:3]``.

What is computed from those alone is no metric: a rank rightly shows other samples than one device does.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core.torch_private import dispatcher as private_dispatcher

MOST_ROWS = 16


class PickedSamples:
    """Knows which tensors have a row for each evaluated sample, and which were picked from those."""

    def __init__(self) -> None:
        self._rows: Any = WeakIdKeyDictionary()  # the number of samples in each tensor that has a row for each
        self._picked: Any = WeakIdKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._picked

    def on_output(self, outputs: Sequence[Tensor], samples: int) -> None:
        """Note what the model has returned for so many samples."""
        for output in outputs:
            if _length(output) == samples:
                self._rows[output] = samples

    def on_operation(self, operands: Sequence[Tensor], results: Sequence[Tensor], is_slicing: bool) -> None:
        """Note an operation on these tensors of an evaluation. One that ``is_slicing`` indexes by no mask."""
        rows = [self._rows[operand] for operand in operands if operand in self._rows]
        is_from_picked = len(operands) == 1 and operands[0] in self._picked  # a sum of picks may be a total
        for result in results:
            self._picked.pop(result, None)  # it may be a total that is added to in place
            if rows and (length := _length(result)) in (rows[0], sum(rows)):
                self._rows[result] = length
            elif is_from_picked or (rows and is_slicing and _is_few(result, operands[0])):
                self._picked[result] = True


def _length(tensor: Tensor) -> int | None:
    with private_dispatcher.unobserved():
        return len(tensor) if tensor.ndim and not tensor.is_nested else None


def _is_few(part: Tensor, whole: Tensor) -> bool:
    """Return whether this part has a few of the rows. One that drops the padding of the shards has most."""
    with private_dispatcher.unobserved():
        return part.ndim < whole.ndim or len(part) <= min(MOST_ROWS, len(whole) / 2)
