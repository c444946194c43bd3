"""Notices a fused layer, such as one for query, key and value, by the blocks into which its output is split.

Each rank has a part of every block, so its rows do not simply follow those of the rank before. This matters where the
ranks draw their own weights: then no values tell where their rows belong.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dpaudit.compare.reference.cuts import Cut
from dpaudit.core import trees
from dpaudit.core.storage_tags import StorageTag, tag_carrier
from dpaudit.core.torch_private import dispatcher as private_dispatcher

MOST_BLOCKS = 3  # more are taken for heads, of which a rank has whole ones


class _Source(NamedTuple):
    """The cut parameters that a tensor's last dimension comes from, and its length."""

    names: frozenset[str]
    length: int


_PARAMETER: StorageTag[_Source] = StorageTag("dpaudit_cut_parameter")
_OUTPUT: StorageTag[_Source] = StorageTag("dpaudit_cut_output")


def watch(name: str, parameter: Tensor, cut: Cut) -> None:
    """Follow the outputs of a parameter that is cut in the order of the ranks."""
    with private_dispatcher.unobserved():
        if parameter.shape.count(cut.length) == 1 and parameter.nbytes == parameter.untyped_storage().nbytes():
            _PARAMETER.set(parameter, _Source(frozenset([name]), cut.length))


def blocks_in(operands: Sequence[Tensor], result: Any) -> Mapping[str, tuple[int, ...]]:
    """Return the parameters whose output this operation splits, each with the sizes of the blocks."""
    with private_dispatcher.unobserved():
        if not (operands and (results := trees.tensors_in([result]))):
            return {}
        if all(tag_carrier(tensor) is tag_carrier(operands[0]) for tensor in results):
            output = _OUTPUT.get(operands[0])
            return dict.fromkeys(output.names, sizes) if output and (sizes := _sizes(results, output.length)) else {}
        if any(map(_PARAMETER.get, operands)) and results[0].is_contiguous():
            sources = [source for operand in operands if (source := _PARAMETER.get(operand) or _OUTPUT.get(operand))]
            if names := [source.names for source in sources if results[0].shape[-1:] == (source.length,)]:
                _OUTPUT.set(results[0], _Source(frozenset().union(*names), results[0].shape[-1]))
        return {}


def _sizes(views: Sequence[Tensor], length: int) -> tuple[int, ...]:
    """Return the sizes of the blocks of columns that these views are, or () if they are none.

    A single view stands for blocks of one size.
    """
    sizes = []
    for view in views:
        within_row = [(size, stride) for size, stride in zip(view.shape, view.stride(), strict=True) if stride < length]
        size = math.prod(size for size, _ in within_row)
        if not size or size != 1 + sum((size - 1) * stride for size, stride in within_row):
            return ()
        sizes.append(size)
    if len(sizes) == 1:
        sizes *= length // sizes[0]
    return tuple(sizes) if sum(sizes) == length and 1 < len(sizes) <= MOST_BLOCKS else ()
