"""What a script does with some of its tensors, and with what it computes from them."""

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

MOST_CALLS = 20_000  # after which the follower gives up, so that a script that never releases it is not slowed


class Use(NamedTuple):
    name: str  # of the function
    followed: list[torch.Tensor]
    others: list[torch.Tensor]  # the rest of its operands
    results: list[torch.Tensor]

    @property
    def takes_only_shape(self) -> bool:
        return self.name.endswith("_like") or self.name.startswith("new_")


Guard = Callable[[Callable[..., Any]], Callable[..., None]]  # wraps a listener, so that it cannot fail the script
UseListener = Callable[[Use], Iterable[torch.Tensor]]  # returns the results to follow further


class Follower(TorchFunctionMode):
    """Every torch call of the thread passes through here until ``release``, so follow for a short while only."""

    def __init__(self, guarded: Guard) -> None:
        super().__init__()
        self._listeners: Any = WeakIdKeyDictionary()
        self._tell = guarded(self._used)
        self._thread: int | None = None
        self._calls = 0

    @staticmethod
    def is_harmless() -> bool:
        """Under any function mode torch's attention layers leave their fast path, which changes their rounding."""
        return all(layer.training for layer in creation.made(torch.nn.MultiheadAttention))

    @property
    def gave_up(self) -> bool:
        return self._calls > MOST_CALLS

    def follow(self, tensors: Iterable[torch.Tensor], listener: UseListener) -> None:
        for tensor in tensors:
            self._listeners[tensor] = listener
        self._thread, self._calls = threading.get_ident(), 0
        private_modes.place_mode(self, present=True)

    def release(self) -> None:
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
            listener, others = self._listeners[followed[0]], [one for one in operands if one not in self._listeners]
            results = trees.tensors_in([arguments[0] if name == "__setitem__" else result])
            with private_modes.no_function_modes():
                for tensor in listener(Use(name, followed, others, results)):
                    self._listeners[tensor] = listener
