"""Private names of autograd: the engine, graph nodes, custom Functions and activation checkpointing."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils import checkpoint

_C: Any = torch._C


# (roots, gradients, ...): fills in the gradient of a scalar root, and refuses any other root that has none.
FILL_GRADIENTS = torch.autograd, "_make_grads"
# (roots, gradients, ..., accumulate_grad=)
RUN_BACKWARD = torch.autograd, "_engine_run_backward"

FunctionContext = torch.autograd.function.BackwardCFunction
COMPILED_APPLY = vars(torch._C._FunctionBase)["apply"]  # takes the class first
CHECK_RECOMPUTED = (checkpoint._CheckpointFrame, "check_recomputed_tensors_match")
CHECKPOINT_DEVICE_MODULE = (checkpoint, "_get_device_module")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether this runs inside an autograd.Function, whose forward is where forward-mode gradients are off."""
    return in_backward() or not torch._C._is_fwd_grad_enabled()


def custom_function(node: Any) -> Any:
    """The ``autograd.Function`` class behind a graph node, if there is one."""
    return getattr(node, "_forward_cls", None)


def next_node_number() -> int:
    """Autograd numbers its nodes as forward makes them, which ties a backward operation to its forward line."""
    return _C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def backward_caller() -> FrameType | None:
    """The frame that started the running backward pass, unless that was in another thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return frame


class Started:
    """A device module that says it has started, so that activation checkpointing saves its random state."""

    _initialized = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def backward_of(context: Any) -> Callable[..., Any]:
    return context._forward_cls.backward
