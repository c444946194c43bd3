"""Private names of TorchScript. From torch 2.16 on, no script can make or load such a module."""

from contextlib import suppress
from typing import Any

import torch

from dpaudit.core.torch_private.lookup import Feature, find

_SCRIPTED = Feature("TorchScript modules", used_by=["torch.jit.script", "torch.jit.trace", "torch.jit.load"])
SCRIPT_SAVES = _SCRIPTED.patch_points("torch._C.ScriptModule.save", "torch._C.ScriptModule.save_to_buffer")
SCRIPT_CALLS = _SCRIPTED.patch_points("torch._C.ScriptFunction.__call__", "torch._C.ScriptMethod.__call__")

_builtin_table = _SCRIPTED.function("torch.jit._builtins._get_builtin_table", fallback=dict)
_ScriptModule = find("torch._C.ScriptModule")
_ParameterDict, _ModuleDict = find("torch._C.ParameterDict"), find("torch._C.ModuleDict")


def script_as(function: Any, original: Any) -> None:
    """Let TorchScript compile a call of ``function`` as the operator that ``original`` is, if any; None ends that.

    Its table goes by id, which Python gives to another function once this one is gone.
    """
    table = _builtin_table()
    if id(original) in table:
        table[id(function)] = table[id(original)]
    else:
        table.pop(id(function), None)


def script_state(callee: Any) -> list[torch.Tensor]:
    """Return the parameters of a scripted module, or of the one that a method belongs to."""
    parameters: list[torch.Tensor] = []
    if not _SCRIPTED.has(_ScriptModule, _ParameterDict, _ModuleDict):
        return parameters
    with suppress(AttributeError, RuntimeError):  # a function, or a method of a class that is bound from C++
        modules = [callee if isinstance(callee, _ScriptModule) else callee.owner]
        while modules:
            module = modules.pop()
            parameters += [tensor for _, tensor in _ParameterDict(module).items() if tensor is not None]
            modules += [child for _, child in _ModuleDict(module).items()]
    return parameters
