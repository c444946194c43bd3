"""Private torch names that the virtual GPUs use."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils import _device, checkpoint, hooks
from torch.utils._pytree import tree_map

__all__ = ["ExceptionWrapper", "tree_map"]

_C: Any = torch._C

pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
parse_to = _C._nn._parse_to
lazy_clone = torch._lazy_clone  # copies the whole storage, once either side is written to
set_data = torch.Tensor.data.__set__  # type: ignore[attr-defined]

FunctionContext = torch.autograd.function.BackwardCFunction
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)

# Operations whose operands may be on different devices.
ANY_DEVICES: set[Any] = {torch._has_compatible_shallow_copy_type, torch._foreach_copy_, set_data}
ANY_DEVICES |= {getattr(torch, name) for name in dir(torch) if name.startswith("_nested_")}  # sizes stay on the host
# Operations that take lists of tensors and work through them position by position.
FOREACH = {getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")} - ANY_DEVICES
RANDOM = {torch._standard_gamma, torch._sample_dirichlet}
# Operations that the default device applies to.
CONSTRUCTORS = frozenset(_device._device_constructors())

# Places that are patched, as (owner, attribute name).
BROADCAST = (importlib.import_module("torch.nn.parallel.replicate"), "_broadcast_coalesced_reshape")
COMPILED_APPLY = vars(torch._C._FunctionBase)["apply"]  # takes the class first
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
CHECK_RECOMPUTED = (checkpoint._CheckpointFrame, "check_recomputed_tensors_match")
CHECKPOINT_DEVICE_MODULE = (checkpoint, "_get_device_module")
FULL_HOOK_GRADIENTS = (hooks.BackwardHook, "_pack_with_none")
MODULE_HOOK_CALL = (torch.nn.modules.module._WrappedHook, "__call__")
GROUP_BY_DEVICE = (_C, "_group_tensors_by_device_and_dtype")
SCRIPT_SAVES = ((_C.ScriptModule, "save"), (_C.ScriptModule, "save_to_buffer"))
SCRIPT_CALLS = ((_C.ScriptFunction, "__call__"), (_C.ScriptMethod, "__call__"))
START_CUDA = [(module, "_lazy_init") for module in (torch.cuda, torch.cuda.memory, torch.cuda.random)]
MAKE_WRAPPER = (torch.Tensor, "_make_wrapper_subclass")
WRITE_CHECKPOINT = (torch.serialization, "_save")
READ_CHECKPOINT = (torch.serialization, "_load")
UNPICKLE_STORAGE = (torch.storage, "_load_from_bytes")
LOCATION_RESTORER = (torch.serialization, "_get_restore_location")


class Started:
    """A device module that says it has started, so that activation checkpointing saves its random state."""

    _initialized = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def function_modes() -> list[Any]:
    """This thread's, innermost last. A mode is off the stack while it handles a call."""
    return [_C._get_function_stack_at(position) for position in range(_C._len_torch_function_stack())]


def default_device() -> torch.device | None:
    """What ``set_default_device`` or ``with torch.device`` asks for in this thread."""
    return next((mode.device for mode in reversed(function_modes()) if isinstance(mode, _device.DeviceContext)), None)


@contextmanager
def no_default_device() -> Iterator[None]:
    """As in a new thread."""

    def set_modes(modes: list[Any]) -> None:
        for _ in function_modes():
            _C._pop_torch_function_stack()
        for mode in modes:
            _C._push_on_torch_function_stack(mode)

    before = function_modes()
    set_modes([mode for mode in before if not isinstance(mode, _device.DeviceContext)])
    try:
        yield
    finally:
        set_modes(before)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its class leaves torch's functions and operators as they are."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def wrapped_by(tensor: torch.Tensor) -> list[Any]:
    """The tensors inside a wrapper subclass, such as a DTensor or a jagged nested tensor."""
    try:
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    except AttributeError:  # it is none, or is still being made
        return []


def backward_of(context: Any) -> Callable[..., Any]:
    return context._forward_cls.backward


@contextmanager
def tensors_from_data_shown_to(observe: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Every CPU tensor that is made from Python or numpy data passes through ``lift_fresh``, an identity."""
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("lift_fresh", observe, "CPU")
        yield
    finally:
        library._destroy()


def lasting_default_device() -> torch.device | None:
    """What ``set_default_device`` was last given."""
    return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)


def behind_functorch(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor behind the wrappers of vmap and torch.func."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def untyped(storage: Any) -> Any:
    """``TypedStorage.untyped()`` without its deprecation warning."""
    return getattr(storage, "_untyped_storage", storage)


def script_state(callee: Any) -> list[torch.Tensor]:
    """The parameters of a scripted module, or of the one that a method belongs to."""
    found = []
    with suppress(AttributeError, RuntimeError):  # a function, or a method of a class that is bound from C++
        modules = [callee if isinstance(callee, _C.ScriptModule) else callee.owner]
        while modules:
            module = modules.pop()
            found += [tensor for _, tensor in _C.ParameterDict(module).items() if tensor is not None]
            modules += [child for _, child in _C.ModuleDict(module).items()]
    return found


def eager_compilation() -> Any:
    """A context in which compiled models run as they are written."""
    return importlib.import_module("torch._dynamo").config.patch(disable=True)


# Where the functions that a function mode is handed are found, by the prefix of their names in the table.
FUNCTION_OWNERS: dict[str, Any] = {
    "aten": _C._VariableFunctions,
    "nn": _C._nn,
    "linalg": _C._linalg,
    "fft": _C._fft,
    "special": _C._special,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "torch": torch,
}


def schema_arguments(name: str) -> list[list[Any]]:
    """The arguments of each overload of an aten operator."""
    return [schema.arguments for schema in _C._jit_get_schemas_for_operator(f"aten::{name}")]
