"""Private names of TorchScript."""

from contextlib import suppress
from typing import Any

import torch
from torch.jit import _builtins

_C: Any = torch._C

SCRIPT_SAVES = ((_C.ScriptModule, "save"), (_C.ScriptModule, "save_to_buffer"))
SCRIPT_CALLS = ((_C.ScriptFunction, "__call__"), (_C.ScriptMethod, "__call__"))


def script_as(function: Any, original: Any) -> None:
    """Let TorchScript compile a call of ``function`` as the operator that ``original`` is, if any; None ends that.

    Its table goes by id, which Python gives to another function once this one is gone.
    """
    table = _builtins._get_builtin_table()
    if id(original) in table:
        table[id(function)] = table[id(original)]
    else:
        table.pop(id(function), None)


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
