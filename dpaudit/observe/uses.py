"""Follows chosen tensors, and what is computed from them, through the script's torch calls.

It goes by the tensor object and not by storage, as ``core/storage_tags.py`` does, because a view is a result like any
other here: ``detach()`` ends a trail.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core import taps, trees
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.observe import creation

__tracebackhide__ = True

MAX_CALLS = 20_000  # after which the tracker gives up, so that a script that never releases it is not slowed


class TensorUse(NamedTuple):
    """A finished torch call with a followed tensor among its operands."""

    name: str  # of the function
    followed: list[torch.Tensor]
    others: list[torch.Tensor]  # the rest of its operands
    results: list[torch.Tensor]

    @property
    def takes_only_shape(self) -> bool:
        """Whether the call ignores the values, as ``zeros_like`` and ``new_ones`` do."""
        return self.name.endswith("_like") or self.name.startswith("new_")


Guard = Callable[[Callable[..., Any]], Callable[..., None]]  # wraps a listener, so that it cannot fail the script
UseListener = Callable[[TensorUse], Iterable[torch.Tensor]]  # returns the results to follow further


class UseTracker(TorchFunctionMode):
    """A function mode that tells a listener of each use of the followed tensors.

    Every torch call of the thread passes through it until ``release``, so follow for a short while only.
    """

    def __init__(self, guarded: Guard) -> None:
        super().__init__()
        self._listeners: Any = WeakIdKeyDictionary()
        self._tell = guarded(self._used)
        self._thread: int | None = None
        self._calls = 0

    @staticmethod
    def is_harmless() -> bool:
        """Return whether following leaves the script's results as they are.

        Under any function mode, attention layers in eval mode leave their fast path, which changes their rounding.
        """
        return all(layer.training for layer in creation.instances_of(torch.nn.MultiheadAttention))

    @property
    def gave_up(self) -> bool:
        """Whether it stopped following after ``MAX_CALLS`` calls."""
        return self._calls > MAX_CALLS

    def follow(self, tensors: Iterable[torch.Tensor], listener: UseListener) -> None:
        """Start to follow these tensors in this thread. ``listener`` returns the results to follow further."""
        for tensor in tensors:
            self._listeners[tensor] = listener
        self._thread, self._calls = threading.get_ident(), 0
        private_modes.place_mode(self, present=True)

    def release(self) -> None:
        """Stop following, and leave the stack of function modes."""
        self._listeners.clear()
        if self._thread == threading.get_ident():
            private_modes.place_mode(self, present=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self._listeners and not taps.is_paused():
            self._tell(getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()], result)
        return result

    def _used(self, name: str, arguments: list[Any], result: Any) -> None:
        self._calls += 1
        if self.gave_up:
            self._listeners.clear()
        operands = trees.tensors_in(arguments)
        if followed := [tensor for tensor in operands if tensor in self._listeners]:
            listener, others = (
                self._listeners[followed[0]],
                [operand for operand in operands if operand not in self._listeners],
            )
            results = trees.tensors_in([arguments[0] if name == "__setitem__" else result])
            with private_modes.no_function_modes():
                for tensor in listener(TensorUse(name, followed, others, results)):
                    self._listeners[tensor] = listener
