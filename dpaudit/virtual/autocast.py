"""Emulates CUDA's autocast on the CPU.

torch itself keeps the autocast flags. The recorded table gives each function's policy, and this module applies it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_autocast, no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import rules
from dpaudit.virtual.machine import Machine
from dpaudit.virtual.operators import Autocast, function_name
from dpaudit.virtual.placement import run
from dpaudit.virtual.tags import set_tag

__tracebackhide__ = True

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def cast(machine: Machine, value: Any, *dtypes: torch.dtype, among: Sequence[torch.dtype] = _CASTABLE) -> Any:
    """Return ``value`` with each GPU tensor whose dtype is ``among`` these cast to each of ``dtypes`` in turn."""

    def cast_item(value: Any) -> Any:
        return cast(machine, value, *dtypes, among=among)

    if type(value) in (tuple, list):
        return type(value)(map(cast_item, value))
    if type(value) is dict:
        return {name: cast_item(item) for name, item in value.items()}
    if isinstance(value, tuple):  # the named results of a decomposition, say
        return private_pytree.tree_map(cast_item, value)
    if not isinstance(value, Tensor) or value.dtype not in among or (tag := machine.tag_of(value)).index is None:
        return value
    result = value
    with no_function_modes():
        for dtype in dtypes:
            result = result.to(dtype)
    if result is not value:
        set_tag(tag_carrier(result), tag)
    return result


def run_with_policy(policy: Autocast, machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function as CUDA's autocast would under this policy, and return its result."""
    operands = tensors_in((*args, *kwargs.values()))
    if kwargs.get("out") is not None or any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return run(machine, func, args, kwargs)
    if not all(map(private_tensors.is_plain, operands)):  # a wrapper computes on tensors of its own, out of sight
        with on_the_cpu():
            return run(machine, func, args, kwargs)
    if policy == "refused":
        name = function_name(func)
        machine.reject(RuntimeError(f"{name} is unsafe to autocast"), rules.unsafe_to_autocast(name))
    if policy == "promote" and len({operand.dtype for operand in operands if operand.is_floating_point()}) < 2:
        return run(machine, func, args, kwargs)
    lower = torch.float16 if policy == "float16" and torch.backends.cudnn.enabled else torch.get_autocast_dtype("cuda")
    rounding = [lower] if policy in ("lower", "float16") else []
    if machine.half_precision:
        return machine.half_precision(machine, lower if rounding else None, func, args, kwargs)
    # Most CPUs take ten times as long in half precision. Rounding the operands, computing in float32 and rounding the
    # result is also what tensor cores do.
    args, kwargs = cast(machine, (tuple(args), kwargs), *rounding, torch.float32)
    with no_autocast():
        result = run(machine, func, args, kwargs)
    return cast(machine, result, *rounding) if rounding else result


def on_the_cpu() -> Any:
    """Return a CPU autocast context with CUDA's dtype, for code that the function mode does not see."""
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"))
