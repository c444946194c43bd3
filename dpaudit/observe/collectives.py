"""Observes collectives at the dispatcher, which also sees the functional ones and those of DTensor, FSDP and compiled
code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core import taps, trees
from dpaudit.core.patches import Shared
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private import dispatcher as private_dispatcher

__tracebackhide__ = True


@dataclass(frozen=True)
class CollectiveCall:
    """A collective that is about to be made. It is valid only while the listener runs."""

    operation: str  # all_reduce, reduce, broadcast, all_gather, gather, scatter, reduce_scatter, all_to_all, ...
    arguments: dict[str, Any]

    @cached_property
    def process_group(self) -> Any:
        return private_c10d.unboxed(self.arguments["process_group"])

    @cached_property
    def inputs(self) -> list[torch.Tensor]:
        """The tensors that this rank sends."""
        return trees.tensors_in(self.arguments.get(name) for name in private_c10d.INPUTS if self.operation != "barrier")

    @cached_property
    def outputs(self) -> list[torch.Tensor]:
        """The tensors that the call fills in. They hold the result only once the script has waited for it."""
        return trees.tensors_in(map(self.arguments.get, private_c10d.OUTPUTS))

    @property
    def root(self) -> int | None:
        """The source of a broadcast or scatter, or the destination of a reduce or gather, within the group."""
        return self.arguments.get("root_rank")

    @property
    def peer(self) -> int | None:
        """The other end of a send or a receive, as a rank in the group; None if it may be any."""
        return self.arguments.get("dst", self.arguments.get("src"))

    @property
    def timeout(self) -> float | None:
        """The call's own timeout in seconds, as ``monitored_barrier`` has one; None if the group's applies."""
        milliseconds = self.arguments.get("timeout") or 0
        return milliseconds / 1000 if milliseconds > 0 else None

    @cached_property
    def reduction(self) -> str:
        """The ReduceOp's name, such as ``SUM``; empty where there is none, or torch is too old to tell."""
        return private_c10d.reduction_name(self.arguments.get("reduce_op"))

    @property
    def function(self) -> str:
        """The function that the script called, such as ``all_gather_object``; usually just ``operation``."""
        return private_c10d.object_function() or self.operation

    @property
    def by_ddp(self) -> bool:
        """Whether DDP makes it, to average gradients or to copy rank 0's state."""
        return private_c10d.is_made_by_ddp()

    @property
    def is_functional(self) -> bool:
        """Whether it comes from the functional collectives, which return a new tensor."""
        return private_c10d.is_functional()


Listener = Callable[[CollectiveCall], object]
Replacement = Callable[[CollectiveCall, Callable[[], Any]], Any]  # also takes the operator's own call

_listeners: list[tuple[Listener, bool]] = []
_replacements: dict[str, Replacement] = {}  # by operator


def _about_to_call(operator: str, arguments: dict[str, Any], make: Callable[[], Any]) -> Any:
    call = CollectiveCall(private_c10d.OPERATIONS[operator], arguments)
    for listener, repetitions in list(_listeners):
        if repetitions or not taps.is_paused():
            listener(call)
    return _replacements[operator](call, make) if operator in _replacements else make()


_HANDLERS = {operator: partial(_about_to_call, operator) for operator in private_c10d.OPERATIONS}
_kernels = Shared(lambda: private_dispatcher.intercepted("c10d", _HANDLERS))


@contextmanager
def observing_collectives(listener: Listener, *, repetitions: bool = False) -> Iterator[None]:
    """Tell ``listener`` of each collective, in any thread, before it is made; if it raises, it is not made.

    Collectives that dpaudit causes by running a model again in a sandbox are reported only with ``repetitions``, and
    then to this listener first.
    """
    with _kernels if dist.is_available() else nullcontext():
        entry = listener, repetitions
        _listeners.insert(0 if repetitions else len(_listeners), entry)
        try:
            yield
        finally:
            _listeners.remove(entry)


@contextmanager
def replacing_collective(operator: str, replacement: Replacement) -> Iterator[None]:
    """Have ``replacement`` carry out a c10d operator, after the listeners have been told of it."""
    with _kernels:
        _replacements[operator] = replacement
        try:
            yield
        finally:
            del _replacements[operator]
