"""Chooses made-up values that keep a script on its usual path: no NaN, no failed check, and no early end of text."""

import math
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private.operators import Op, named_arguments, op_name
from dpaudit.core.trees import tensors_in
from dpaudit.fit.inside import blanks
from dpaudit.fit.inside.blanks import Layout

# Operators that choose positions along an axis by the values there.
_CHOOSERS = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial"}
_MOST_CHOSEN = 2**22


def make_plausible(op: Op, args: Any, kwargs: dict[str, Any], result: Any, was_computed: bool) -> None:
    """Overwrite the results of a call on made-up values where those would lead the script astray."""
    name = op_name(op)
    for tensor in tensors_in([result]):
        if tensor.is_floating_point():
            if was_computed and tensor.dtype.itemsize > 1:
                tensor.nan_to_num_(1.0, 1.0, 1.0)
        elif name in _CHOOSERS and args[0].is_floating_point():
            _spread(tensor, args[0], named_arguments(op, args, kwargs).get("dim", -1))
        elif name in (private_memory.ALL_TRUE, private_memory.ANY_TRUE):  # the checks of torch.distributions
            tensor.fill_(name == private_memory.ALL_TRUE)
        elif not was_computed and 0 < tensor.numel() <= _MOST_CHOSEN:
            if name == "all":  # as in torch.isfinite(x).all()
                tensor.fill_(True)
            elif name == "count_nonzero" or (name == "sum" and args[0].dtype is torch.bool):  # it may become a size
                tensor.fill_(args[0].numel() // tensor.numel())


def _spread(indices: Tensor, scores: Tensor, dim: int | None) -> None:
    """Choose the positions in turn, starting far from both ends of the axis, where vocabularies keep end-of-text."""
    if not 0 < indices.numel() <= _MOST_CHOSEN or not scores.dim():
        return
    length = scores.numel() if dim is None else scores.shape[dim]
    rows = indices.movedim(dim, -1) if dim is not None and indices.dim() == scores.dim() else indices
    rows.copy_(((torch.arange(rows.numel(), device="cpu") + length * 5 // 11) % length).view(rows.shape))


def every_position(mask: Tensor) -> Tensor:
    """Return the largest result that ``nonzero`` can have for a mask of this shape."""
    layout = Layout((mask.numel(), mask.dim()), (1, mask.numel()), torch.long, mask.numel() * mask.dim() * 8)
    if math.prod(layout.shape) > _MOST_CHOSEN:
        return blanks.blank(layout)
    return torch.ones(mask.shape, dtype=torch.bool, device="cpu").nonzero()
