"""Private torch names that several parts of dpaudit use."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
no_dispatch_modes: Callable[[], Any] = _disable_current_modes

# torch.nn.parallel hides these modules behind functions of the same names.
data_parallel_module: Any = importlib.import_module("torch.nn.parallel.data_parallel")
scatter_gather_module: Any = importlib.import_module("torch.nn.parallel.scatter_gather")


def script_as(function: Any, original: Any) -> None:
    """Let TorchScript compile a call of ``function`` as the operator that ``original`` is, if any; None ends that.

    Its table goes by id, which Python gives to another function once this one is gone.
    """
    table = _builtins._get_builtin_table()
    if id(original) in table:
        table[id(function)] = table[id(original)]
    else:
        table.pop(id(function), None)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
