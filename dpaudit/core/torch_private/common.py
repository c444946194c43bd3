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
scatter_gather_module: Any = importlib.import_module("torch.nn.parallel.scatter_gather")
