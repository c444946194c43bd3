"""Private names of function modes, dispatch modes, autocast and the default device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dpaudit.core.torch_private.lookup import find, required

# Every audit runs under a function mode, and computes outside it.
no_function_modes: Callable[[], Any] = required("torch._C.DisableTorchFunction")
no_autocast: Callable[[], Any] = required("torch._C._DisableAutocast")
_count_modes = required("torch._C._len_torch_function_stack")
_mode_at = required("torch._C._get_function_stack_at")
_pop_mode = required("torch._C._pop_torch_function_stack")
_push_mode = required("torch._C._push_on_torch_function_stack")
_constructors = required("torch.utils._device._device_constructors")

# The functions that the default device applies to.
CONSTRUCTORS = frozenset(_constructors() if _constructors else ())

# The mode behind `with torch.device(...)`, and the thread-local object in which `set_default_device` keeps its own.
_DeviceContext = required("torch.utils._device.DeviceContext")
_default_device_holder = required("torch._GLOBAL_DEVICE_CONTEXT")

# Only the replay of operations on a second device uses these.
TorchDispatchMode: Any = find("torch.utils._python_dispatch.TorchDispatchMode")
no_dispatch_modes: Callable[[], Any] = find("torch.utils._python_dispatch._disable_current_modes")


def function_modes() -> list[Any]:
    """Return this thread's function modes, innermost last. A mode is off the stack while it handles a call."""
    return [_mode_at(position) for position in range(_count_modes())]


def _set_function_modes(modes: list[Any]) -> None:
    for _ in range(_count_modes()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def place_mode(mode: TorchFunctionMode, present: bool) -> None:
    """Put a mode under the others, or take it out, so that it need not nest with the script's own ``with`` blocks."""
    modes = [other for other in function_modes() if other is not mode]
    if present:
        starts_with_default_device = bool(modes) and modes[0] is _default_device_mode()  # which must stay the lowest
        modes.insert(1 if starts_with_default_device else 0, mode)
    _set_function_modes(modes)


def _default_device_mode() -> Any:
    return getattr(_default_device_holder, "device_context", None)


def default_device() -> torch.device | None:
    """Return the device that ``set_default_device`` or ``with torch.device`` asks for in this thread, if any."""
    return next((mode.device for mode in reversed(function_modes()) if isinstance(mode, _DeviceContext)), None)


def lasting_default_device() -> torch.device | None:
    """Return the device that ``set_default_device`` was last given, if any."""
    return getattr(_default_device_mode(), "device", None)


@contextmanager
def no_default_device() -> Iterator[None]:
    """Suspend the default device inside this block, as if it ran in a new thread."""
    before = function_modes()
    _set_function_modes([mode for mode in before if not isinstance(mode, _DeviceContext)])
    try:
        yield
    finally:
        _set_function_modes(before)
