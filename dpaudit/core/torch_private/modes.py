"""Private names of function modes, dispatch modes, autocast and the default device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

_C: Any = torch._C


no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
no_dispatch_modes: Callable[[], Any] = _disable_current_modes

no_autocast: Callable[[], Any] = torch._C._DisableAutocast
# Operations that the default device applies to.
CONSTRUCTORS = frozenset(_device._device_constructors())


def place_mode(mode: TorchFunctionMode, present: bool) -> None:
    """Put a mode under the others, or take it out, so that it need not nest with the script's own ``with`` blocks."""
    others = [
        one for one in reversed([_pop_mode() for _ in range(torch._C._len_torch_function_stack())]) if one is not mode
    ]
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)  # must stay the lowest
    at = sum(one is default_device for one in others[:1])
    for one in (*others[:at], *[mode] * present, *others[at:]):
        _push_mode(one)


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


def lasting_default_device() -> torch.device | None:
    """What ``set_default_device`` was last given."""
    return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)
