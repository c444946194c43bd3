"""Facts about torch's functions: their schemas, and what a real GPU did with them.

``cuda_table.json``, the recorded table, is written by ``scripts/cuda_table``. It lists only departures from the general
rules. A *slot* names an argument: its position as a string, or its keyword if it has no position.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor

from dpaudit.core.patches import unpatched
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.trees import tensors_in

# Where an operand may be. By default it is with the others, or is a 0-d tensor on the host.
Placement = Literal[
    "anywhere",  # it has no say in where the result is
    "anywhere if 0-d",
    "with the others or on the host",
    "with the others",  # even if it is 0-d
    "on the host",
]
Autocast = Literal["lower", "float16", "float32", "promote", "refused"]

_AUGMENTED = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}  # noqa: SIM905
_NOT_OVERRIDDEN = {f"has_torch_function{suffix}": lambda *args: False for suffix in ("", "_unary", "_variadic")}


@dataclass(frozen=True)
class Facts:
    """One function's row in the recorded table."""

    operands: Mapping[str, Placement] = field(default_factory=dict)  # by slot
    autocast: Autocast | None = None
    refused: Sequence[str] = ()  # dtypes, as ``dtypes_of`` names them, that CUDA has no kernel for
    widened: Mapping[str, str] = field(default_factory=dict)  # those that only CUDA has one for, and the result's


def _load() -> tuple[str, dict[Any, Facts]]:
    """Return the GPU and torch version that the table was recorded on, and the rows of the functions that torch has."""
    table = json.loads(files("dpaudit.virtual").joinpath("cuda_table.json").read_text(encoding="utf-8"))
    by_function = {}
    for qualified, facts in table["functions"].items():
        owner, name = qualified.split(".")
        if (func := getattr(private_operators.FUNCTION_OWNERS[owner], name, None)) is not None:
            by_function[unpatched(func)] = Facts(**facts)
    return table["recorded on"], by_function


RECORDED_ON, FACTS = _load()
NO_FACTS = Facts()


def function_name(func: Any) -> str:
    """Return a torch function's name, or the attribute's name for a getter or setter."""
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def getter(name: str) -> Any:
    """Return the function that a function mode is handed when this attribute of a tensor is read."""
    return getattr(Tensor, name).__get__


def is_in_place(func: Any) -> bool:
    """Return whether a function writes to its first argument, by torch's naming convention."""
    name = function_name(func)
    return name.endswith("_") and (not name.endswith("__") or name == "__setitem__" or name in _AUGMENTED)


def is_operator(func: Any) -> bool:
    """Return whether a function is one of ``torch.ops``."""
    return isinstance(func, private_operators.OPERATORS)


def named(names: str, *owners: Any) -> set[Any]:
    """Return the functions with these space-separated names, by default in torch, Tensor and nn.functional."""
    owners = owners or (torch, Tensor, torch.nn.functional)
    return {unpatched(getattr(owner, name)) for name in names.split() for owner in owners if hasattr(owner, name)}


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without the ``torch.`` prefix."""
    return str(dtype).removeprefix("torch.")


def dtypes_of(operands: Sequence[Tensor]) -> str:
    """Return the dtypes that choose a kernel, as in ``float16+float32``: the first, and other floating-point ones."""
    dtypes = [operands[0].dtype, *(operand.dtype for operand in operands if operand.is_floating_point())]
    return "+".join(map(dtype_name, dict.fromkeys(dtypes)))


@cache
def _parameters(name: str) -> tuple[dict[str, str], frozenset[str] | None]:
    """Return the slot of each keyword, and the slots that take a tensor in some overload (None without a schema)."""
    overloads = private_operators.schema_arguments(name)
    slots, tensors = {"input": "0"}, set()
    for arguments in overloads:
        for position, argument in enumerate(arguments):
            slot = argument.name if argument.kwarg_only else str(position)
            if "Tensor" in str(argument.type):
                tensors |= {slot, slots.setdefault(argument.name, slot)}
    return slots, frozenset(tensors) if overloads else None


def slots(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each argument of a call with its slot, whether it was passed by position or by keyword."""
    yield from zip(map(str, range(len(args))), args, strict=True)
    for keyword, value in kwargs.items():
        yield _parameters(function_name(func))[0].get(keyword, keyword), value


def operand_slots(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Return the slot of each of a call's tensors."""
    return [slot for slot, value in slots(func, args, kwargs) for _ in tensors_in((value,))]


def takes_tensor(func: Any, slot: str) -> bool:
    """Return whether a slot takes a tensor. Where it does not, torch reads a 0-d tensor as a number."""
    tensors = _parameters(function_name(func))[1]
    return tensors is None or slot in tensors


def is_composite(func: Any) -> bool:
    """Return whether a function is one that torch writes in Python, in terms of other functions."""
    return isinstance(func, FunctionType) and func.__module__ in ("torch.nn.functional", "torch.functional")


def composites() -> list[Any]:
    """Return all the functions for which ``is_composite`` holds."""
    return [
        func
        for module in (torch.nn.functional, torch.functional)
        for func in vars(module).values()
        if is_composite(func)
    ]


@cache
def body_of(composite: Any) -> Any:
    """Return a copy of a composite function that runs its body, and does not hand the call to the function mode."""
    scope = composite.__globals__ | _NOT_OVERRIDDEN
    body = FunctionType(composite.__code__, scope, None, composite.__defaults__, composite.__closure__)
    body.__kwdefaults__ = composite.__kwdefaults__
    return body
