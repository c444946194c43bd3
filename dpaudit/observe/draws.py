"""Draws of random numbers, seen at the dispatcher."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from dpaudit.core import taps
from dpaudit.core.patches import Shared
from dpaudit.core.torch_private import kernels

__tracebackhide__ = True

Listener = Callable[[str, Callable[[], Tensor]], Tensor]

_listeners: list[tuple[Listener, Callable[[], object]]] = []


def _draw(name: str, arguments: dict[str, Any], draw: Callable[[], Tensor]) -> Tensor:
    for listener, _ in () if taps.is_paused() else list(_listeners):
        draw = partial(listener, name, draw)
    return draw()


def _fused_draw(switch: str, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
    for _, on_fused in list(_listeners) if arguments.get(switch) and not taps.is_paused() else ():
        on_fused()
    return call()


_HANDLERS: dict[str, kernels.Handler] = {
    **{name: partial(_draw, name.partition(".")[0]) for name in kernels.DRAWS},
    **{name: partial(_fused_draw, switch) for name, switch in kernels.FUSED_DRAWS.items()},
}
_kernels = Shared(lambda: kernels.intercepted("aten", _HANDLERS))


@contextmanager
def observing_draws(listener: Listener, on_fused: Callable[[], object] = lambda: None) -> Iterator[None]:
    """``listener`` gets the operator's name, such as ``normal_``, and the call that draws, and returns the result.

    ``on_fused`` is told of a kernel that keeps its draws to itself, as a GPU's dropout does.
    """
    with _kernels:
        _listeners.append(entry := (listener, on_fused))
        try:
            yield
        finally:
            _listeners.remove(entry)
