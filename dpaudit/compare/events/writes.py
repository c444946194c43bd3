"""Tells which tensor a call of a torch function changes in place."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dpaudit.core import trees
from dpaudit.core.torch_private import operators as private_operators

_ONLY_BOOKKEEPING = ("retain_grad", "record_stream")  # their schemas declare a write, but they change no value
# Python functions have no schema. These write without torch's trailing underscore.
_PYTHON_WRITERS = frozenset(
    [
        *("all_reduce", "reduce", "broadcast", "__setitem__", "__setstate__", "__set_data__", "__set_grad__"),
        *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")),
        "__set_requires_grad__",
    ]
)


def written_by(operation: str, operands: list[Tensor], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensor that this call overwrites, in a list; the first, if it overwrites several.

    ``operation`` is the function's name, or ``__set_data__`` and the like for an assignment to an attribute.
    """
    if kwargs.get("out") is not None:
        return trees.tensors_in([kwargs["out"]])[:1]
    return operands[:1] if kwargs.get("inplace") or _writes_first_operand(operation) else []


def _writes_first_operand(operation: str) -> bool:
    if (by_schema := private_operators.writes_first_argument(operation)) is not None:
        return by_schema and operation not in _ONLY_BOOKKEEPING
    return operation in _PYTHON_WRITERS or (operation.endswith("_") and not operation.endswith("__"))
