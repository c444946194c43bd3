"""Measures what the scatter and the gather of a subclass of ``nn.DataParallel`` do."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from dpaudit.core import numerics, trees
from dpaudit.core.batch import Batch, has_axis, is_list
from dpaudit.core.paths import root
from dpaudit.core.torch_private.tensors import is_dense
from dpaudit.dp.structure import Slot


def changes_arguments(inputs: Batch, chunks: Sequence[Batch]) -> bool:
    """Return whether replicas are given anything but rows of the arguments. If not, the module is the reference."""
    given = inputs.tensors()
    for chunk in chunks:
        if chunk.tensors().keys() != given.keys() or len(chunk.args) != len(inputs.args):
            return True
        for path, tensor in chunk.tensors().items():
            whole = given[path].detach().to(tensor.device)
            if tensor.dtype != whole.dtype or tensor.dim() != whole.dim():
                return True
            if (
                is_dense(tensor)
                and not tensor.is_complex()
                and not torch.isin(tensor.double().nan_to_num(), whole.double().nan_to_num()).all()
            ):
                return True
    return False


def collated_counts(inputs: Batch, chunks: Sequence[Batch], dim: int) -> list[int]:
    """Return how many entries of the first argument each chunk was collated from, as a batch of graphs is.

    Empty unless the chunks' first tensors are as long as the entries' first tensors put end to end.
    """

    def length(value: object) -> int:
        first = next(iter(trees.tensors(value, root()).values()), None)
        return first.shape[dim] if first is not None and is_dense(first) and has_axis(first, dim) else 0

    if not inputs.args or not is_list(inputs.args[0]):
        return []
    starts = list(accumulate(map(length, inputs.args[0]), initial=0))
    bounds = list(accumulate((length(chunk.args) for chunk in chunks), initial=0))
    if not (set(bounds) <= set(starts) and 0 < bounds[-1] == starts[-1]):
        return []
    return [stop - start for start, stop in pairwise(map(starts.index, bounds))]


def gathers_as_torch_does(slots: Sequence[Slot], dim: int) -> bool:
    """Return whether an output is only tensors in containers, and each came back as torch's gather would join it."""

    def is_plain(slot: Slot) -> bool:
        output, pieces = slot.output, slot.pieces
        if not isinstance(slot.whole, Tensor):
            is_container = slot.whole is None or trees.is_container(slot.whole)
            return is_container and set(output.parts) == {output.whole} and type(slot.gathered) is type(slot.whole)
        if not pieces or not all(part and part.kind == "tensor" and not part.on_host for part in output.parts):
            return False
        try:
            joined = torch.cat([torch.atleast_1d(piece) for piece in pieces], dim)
        except (RuntimeError, IndexError):
            return False
        return numerics.same_values(slot.gathered, joined, 0)

    return all(map(is_plain, slots))
