"""Saves a tensor just before a forward writes into it, so that runs can share the model's memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private.modules import is_mutating_operator
from dpaudit.core.trees import tensors_in
from dpaudit.dp.evidence import Spot
from dpaudit.virtual.tags import tag_carrier
from dpaudit.virtual.tensor_calls import function_name

_IN_PLACE = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}  # noqa: SIM905
# Whoever holds the memory's address may write to it.
_HANDS_OUT_MEMORY = {"numpy", "__array__", "__dlpack__", "data_ptr"}
_UPDATES_STATISTICS = {"batch_norm", "instance_norm", "native_batch_norm", "fused_moving_avg_obs_fake_quant"}


@lru_cache(maxsize=4096)
def writes_to(func: Any) -> slice | None:
    """The positional arguments that a torch function may write to."""
    name = function_name(func)
    if name in _UPDATES_STATISTICS or is_mutating_operator(func):
        return slice(None)
    setter = getattr(func, "__name__", "") == "__set__" or name == "__setitem__"
    if setter or name in _IN_PLACE or name in _HANDS_OUT_MEMORY or (name.endswith("_") and not name.endswith("__")):
        return slice(1)
    return None


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if (positions := writes_to(func)) is not None:
        return tensors_in(args[positions] if args and positions.stop else (*args, *kwargs.values()))
    if not kwargs:
        return []
    if kwargs.get("max_norm") is not None:  # an embedding renormalises its weight
        return tensors_in(args[:2])
    return tensors_in((*args[: bool(kwargs.get("inplace"))], kwargs.get("out")))


@dataclass(frozen=True)
class Write:
    value: Tensor
    spot: Spot


@dataclass
class _Saved:
    view: Tensor  # the tensor as it was, sharing its memory
    memory: torch.UntypedStorage
    requires_grad: bool
    spot: Spot
    assigned: Tensor | None = None  # to a replica's copy, through .data


def address(tensor: Tensor) -> int:
    carrier = tag_carrier(tensor)
    try:
        return carrier.data_ptr() if isinstance(carrier, torch.UntypedStorage) else 0
    except RuntimeError:  # a wrapper subclass has no memory of its own
        return 0


class Journal:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._names: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            if at := address(tensor):
                self._names.setdefault(at, []).append(name)
        self._saved: dict[str, _Saved] = {}

    def before_write(self, target: Tensor, spot: Callable[[], Spot], new_data: Tensor | None = None) -> None:
        for name in self._names.get(address(target), ()):
            if name not in self._saved:
                tensor = self._tensors[name]
                self._saved[name] = _Saved(
                    tensor.detach(), tensor.untyped_storage().clone(), tensor.requires_grad, spot()
                )
            # The first replica shares a buffer's tensor with the model, but of a parameter only the memory.
            if new_data is not None and not isinstance(self._tensors[name], torch.nn.Parameter):
                self._saved[name].assigned = new_data

    def guards(self, tensor: Tensor) -> bool:
        return address(tensor) in self._names

    def save_all(self) -> None:
        """For code that runs out of the function mode's sight."""
        for tensor in self._tensors.values():
            self.before_write(tensor, Spot)

    def roll_back(self, only: Callable[[str], bool] = lambda name: True) -> dict[str, Write]:
        """Undo the writes, and return the values of the tensors that they changed."""
        entries = {name: self._saved.pop(name) for name in list(self._saved) if only(name)}
        values = {
            name: (self._tensors[name] if saved.assigned is None else saved.assigned).detach().clone()
            for name, saved in entries.items()
        }
        for name, saved in reversed(entries.items()):
            tensor, memory = self._tensors[name], saved.view.untyped_storage()
            if memory.nbytes() != saved.memory.nbytes():
                memory.resize_(saved.memory.nbytes())
            memory.copy_(saved.memory)
            tensor.data = saved.view
            if tensor.is_leaf:
                tensor.requires_grad_(saved.requires_grad)
            if at := address(tensor):  # resizing moves the memory
                self._names.setdefault(at, [name])
        return {
            name: Write(value, entries[name].spot)
            for name, value in values.items()
            if value.shape != self._tensors[name].shape or not torch.equal(value, self._tensors[name])
        }
