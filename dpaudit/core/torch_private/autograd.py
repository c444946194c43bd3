"""Private names of autograd: the engine, graph nodes, custom Functions and activation checkpointing."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from dpaudit.core.torch_private.lookup import Feature, find

_BACKWARD = Feature("backward passes", used_by=["torch.autograd.backward", "torch.autograd.grad"])
# Takes (roots, gradients, ..., accumulate_grad=).
RUN_BACKWARD = _BACKWARD.patch_point("torch.autograd._engine_run_backward")
# Takes (roots, gradients, ...). It fills in the gradient of a scalar root, and refuses any other root that has none.
FILL_GRADIENTS = Feature("backward() of a gathered loss that is no scalar").patch_point("torch.autograd._make_grads")

_PHASES = Feature("whether an operation belongs to forward or to backward")
_graph_task_id = _PHASES.function("torch._C._current_graph_task_id", fallback=lambda: -1)
_is_forward_ad_enabled = _PHASES.function("torch._C._is_fwd_grad_enabled", fallback=lambda: True)

_NODE_LINES = Feature("the forward lines of operations in backward")
_next_sequence_number = _NODE_LINES.function("torch._C._autograd._get_sequence_nr", fallback=lambda: 0)
_running_node = _NODE_LINES.function("torch._C._current_autograd_node", fallback=lambda: None)

# The class of a custom Function's `ctx`, and the C++ function behind `Function.apply`, which takes the class first.
FunctionContext = find("torch.autograd.function.BackwardCFunction", Feature("devices in custom autograd Functions"))
_BASES = reversed(torch.autograd.Function.__mro__)
COMPILED_APPLY: Any = next((vars(base)["apply"] for base in _BASES if "apply" in vars(base)), None)

_CHECKPOINTING = Feature("activation checkpointing on virtual GPUs", used_by=["torch.utils.checkpoint.checkpoint"])
# Keeps as ``metadata_fn`` the function that reads a saved tensor's shape, dtype and device.
CHECKPOINT_FRAME = _CHECKPOINTING.patch_point("torch.utils.checkpoint._CheckpointFrame.__init__")
CHECKPOINT_DEVICE_MODULE = _CHECKPOINTING.patch_point("torch.utils.checkpoint._get_device_module")
_saved_tensor_hooks = find("torch._C._autograd._top_saved_tensors_default_hooks")  # from torch 2.8 on


def has_saved_tensor_hooks() -> bool:
    """Return whether hooks now take what autograd saves, as a checkpoint's do; False if torch cannot tell."""
    return bool(_saved_tensor_hooks) and _saved_tensor_hooks(False) is not None


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return _graph_task_id() != -1


def in_autograd_function() -> bool:
    """Return whether this runs inside an autograd.Function, whose forward is where forward-mode gradients are off."""
    return in_backward() or not _is_forward_ad_enabled()


def backward_caller() -> FrameType | None:
    """Return the frame that started the running backward pass, or None if that was in another thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return frame


def next_node_number() -> int:
    """Return the sequence number that the next graph node will get.

    Autograd numbers its nodes as forward makes them, which ties a backward operation to its forward line.
    """
    return _next_sequence_number()


def running_node_number() -> int | None:
    """Return the sequence number of the node that backward is running, or None outside backward."""
    node = _running_node()
    return None if node is None else node._sequence_nr()


def custom_function(node: Any) -> Any:
    """Return the ``autograd.Function`` class behind a graph node, or None if the node is one of torch's."""
    return getattr(node, "_forward_cls", None)


def is_foreign_node(node: Any) -> bool:
    """Return whether a graph node is an extension's or TorchScript's. torch's derivatives each have a class."""
    return type(node).__name__ == "CppFunction"


def backward_of(context: Any) -> Callable[..., Any]:
    """Return the ``backward`` of the custom Function that this ``ctx`` belongs to."""
    return context._forward_cls.backward


class InitializedDeviceModule:
    """A proxy of ``torch.cuda`` that says it is initialized, so that activation checkpointing saves its RNG state."""

    _initialized = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
