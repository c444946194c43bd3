"""Follows the last batch of a padded evaluation, to see whether the script may be dropping the repeated samples."""

from collections.abc import Collection

import torch

from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe.uses import TensorUse

_EXPORTS = ("tolist", "numpy", "__array__", "__iter__", "unbind", "__reduce_ex__")
_WRITES_BY_INDEX = ("__setitem__", "scatter", "index_", "put")


class TrimDetector:
    """Sets ``seen`` once the script does something to per-sample results that could drop the padding."""

    def __init__(self, lengths: Collection[int]) -> None:
        """Take a tensor of one of these ``lengths`` to have a row for each sample."""
        self._lengths = lengths
        self.seen = False

    def used(self, use: TensorUse) -> list[torch.Tensor]:
        """Look at one use, and return the results to follow further."""
        self.seen = self.seen or any(self._has_rows(tensor) and self._picks(use, tensor) for tensor in use.followed)
        return [] if self.seen else use.results

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        return private_tensors.has_readable_values(tensor) and tensor.ndim > 0 and len(tensor) in self._lengths

    def _picks(self, use: TensorUse, rows: torch.Tensor) -> bool:
        """Return whether some of the rows are cut off, masked or overwritten, or all are taken out of torch's sight."""
        if use.name in _EXPORTS or use.name.startswith(_WRITES_BY_INDEX):
            return True
        if not use.results:  # a collective, say, whose other operand is no mask
            return False
        for result in filter(private_tensors.has_readable_values, use.results):
            is_cut = result.ndim == rows.ndim and result.shape[1:] == rows.shape[1:] and len(result) < len(rows)
            if is_cut or (use.name == "__getitem__" and result.shape[:1] != rows.shape[:1]):
                return True
        masks = [
            operand
            for operand in use.others
            if self._has_rows(operand) and operand.numel() == len(rows) and type(operand) is torch.Tensor
        ]
        with private_dispatcher.unobserved():
            return any(mask.dtype == torch.bool or not mask.all() for mask in masks)
