"""Private torch names that several parts of dpaudit use."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
no_dispatch_modes: Callable[[], Any] = _disable_current_modes

# torch.nn.parallel hides these modules behind functions of the same names.
data_parallel_module: Any = importlib.import_module("torch.nn.parallel.data_parallel")
replicate_module: Any = importlib.import_module("torch.nn.parallel.replicate")
scatter_gather_module: Any = importlib.import_module("torch.nn.parallel.scatter_gather")

# Places that are swapped, as (owner, attribute name).
BROADCAST = (replicate_module, "_broadcast_coalesced_reshape")
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
CHECK_RECOMPUTED = (
    importlib.import_module("torch.utils.checkpoint")._CheckpointFrame,
    "check_recomputed_tensors_match",
)
