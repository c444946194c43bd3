"""Observes draws of random numbers, at the dispatcher, and the seeding of torch's generator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import taps
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import operators as private_operators

__tracebackhide__ = True

Listener = Callable[[str, Callable[[], Tensor]], Tensor]
FusedListener = Callable[[str, dict[str, Any]], Any]

_listeners: list[tuple[Listener, FusedListener]] = []


def _draw(name: str, arguments: dict[str, Any], draw: Callable[[], Tensor]) -> Tensor:
    for listener, _ in () if taps.is_paused() else list(_listeners):
        draw = partial(listener, name, draw)
    return draw()


def _fused_draw(name: str, switch: str, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
    for _, on_fused in list(_listeners) if arguments.get(switch) and not taps.is_paused() else ():
        if (result := on_fused(name, arguments)) is not None:
            return result
    return call()


_HANDLERS: dict[str, private_dispatcher.NamedHandler] = {
    **{name: partial(_draw, name.partition(".")[0]) for name in private_operators.DRAWS},
    **{name: partial(_fused_draw, name, switch) for name, switch in private_operators.FUSED_DRAWS.items()},
}
_kernels = Shared(lambda: private_dispatcher.intercepted("aten", _HANDLERS))


@contextmanager
def observing_draws(listener: Listener, on_fused: FusedListener = lambda *_: None) -> Iterator[None]:
    """Pass each random operator through ``listener``, and use what that returns.

    ``listener`` gets the operator's name, such as ``normal_``, and a function that makes the draw.

    ``on_fused`` gets the name and arguments of a kernel that keeps its draws to itself, as a GPU's dropout does. What
    it returns, if anything, stands for the kernel's result.
    """
    with _kernels:
        _listeners.append(entry := (listener, on_fused))
        try:
            yield
        finally:
            _listeners.remove(entry)


def observing_seeds(listener: Callable[[], object]) -> patched:
    """Tell ``listener`` whenever the state of torch's default generator is about to be set."""

    def setting(*args: Any, **kwargs: Any) -> None:
        if not taps.is_paused():
            listener()

    return patched(Patch(torch, name, notifying(setting)) for name in ("manual_seed", "set_rng_state"))
