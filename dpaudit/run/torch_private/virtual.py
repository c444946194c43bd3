"""Private torch names that the virtual GPUs use."""

import importlib
from typing import Any

import torch
from torch.utils._pytree import tree_map

__all__ = ["tree_map"]

pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence

# Operations whose operands may be on different devices.
ANY_DEVICES: set[Any] = {torch._has_compatible_shallow_copy_type, torch.Tensor.data.__set__}  # type: ignore[attr-defined]

# Places that are swapped, as (owner, attribute name).
BROADCAST = (importlib.import_module("torch.nn.parallel.replicate"), "_broadcast_coalesced_reshape")
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
CHECK_RECOMPUTED = (
    importlib.import_module("torch.utils.checkpoint")._CheckpointFrame,
    "check_recomputed_tensors_match",
)
