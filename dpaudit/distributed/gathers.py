"""Follows the result of a gather, which has no graph, to see whether a loss is built on it.

The tensors are the user's own. For part of a step their class is swapped for one that reports what is done with them.
"""

import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from dpaudit.core import frames, numerics
from dpaudit.core.torch_private import common, ops
from dpaudit.core.torch_private import distributed as private
from dpaudit.distributed.ddp import Shield
from dpaudit.distributed.evidence import Gather
from dpaudit.observe.collectives import Request

FOLLOWED_CALLS = 2  # from each line
MOST_LINES = 16
MOST_TENSORS = 4096

_JOINS = ("cat", "concat", "concatenate", "stack", "vstack", "__setitem__")
_STOPS = ("detach", "detach_", "empty_like", "zeros_like", "ones_like", "new_zeros", "new_ones")
_EXPORTS = ("__reduce_ex__", "__deepcopy__", "__repr__", "__format__")

_followed: dict[int, tuple[weakref.ref[torch.Tensor], "_Trace"]] = {}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in common.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _follow(tensor: torch.Tensor, trace: "_Trace") -> None:
    if type(tensor) is torch.Tensor and tensor.is_floating_point() and len(_followed) < MOST_TENSORS:
        _followed[id(tensor)] = weakref.ref(tensor), trace
        tensor.__class__ = _Gathered


def _restore(tensor: torch.Tensor) -> None:
    tensor.__class__ = torch.Tensor


def release() -> None:
    """Give every followed tensor its own class back."""
    while _followed:
        if (tensor := _followed.popitem()[1][0]()) is not None:
            _restore(tensor)


class _Gathered(torch.Tensor):
    @classmethod
    @private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operands = _tensors((args, kwargs))
        sources = [tensor for tensor in operands if type(tensor) is cls]
        entry = _followed.get(id(sources[0])) if sources else None
        if name in _EXPORTS or any(kind is not cls for kind in types):
            for tensor in sources:
                _restore(tensor)
            return func(*args, **(kwargs or {}))
        with private.no_subclass_functions():
            result = func(*args, **(kwargs or {}))
            if entry:
                entry[1].used(name, operands, args[0] if name == "__setitem__" else result)
        return result


class _Trace:
    def __init__(self, gather: Gather, found: dict[Any, Gather], shield: Shield, detached: int | None) -> None:
        """A tensor that was sent detached, from that address, was meant to have no gradient unless it is put back."""
        self._gather, self._found, self._shield, self._detached = gather, found, shield, detached
        self.used = shield(self._used)

    def _used(self, name: str, operands: list[torch.Tensor], result: Any) -> None:
        # What is done under no_grad or after detach() is meant to have no gradient, but for putting the parts together.
        if name in _STOPS or not (torch.is_grad_enabled() or name in _JOINS):
            return
        if self._detached is not None and not (
            name in _JOINS and any(tensor.requires_grad and tensor.data_ptr() == self._detached for tensor in operands)
        ):
            return
        for tensor in _tensors(result):
            if tensor.grad_fn is None:
                _follow(tensor, self)
                continue
            if type(tensor) is _Gathered:
                _restore(tensor)
            gather = replace(self._gather, used_at=frames.here(), reinserted=name in _JOINS)
            tensor.grad_fn.register_prehook(
                self._shield(lambda gradients, gather=gather: self._reached(gather, gradients))
            )

    def _reached(self, gather: Gather, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if gather.location not in self._found:
            with ops.unobserved():
                norm = numerics.norm([gradient for gradient in gradients if private.is_plain(gradient)])  # type: ignore[misc]
            if norm > 0:
                self._found[gather.location] = replace(gather, gradient=norm)


class Gathers:
    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._calls: Counter[frames.Site] = Counter()
        self._found: dict[Any, Gather] = {}

    def made(self, request: Request, training: bool) -> None:
        if request.operation != "all_gather" or len(request.group[1]) < 2:
            return
        sent = request.inputs[0]
        if not (sent.requires_grad or (training and torch.is_grad_enabled() and private.is_plain(sent))):
            return
        site = frames.current_site()
        if self._calls[site] >= FOLLOWED_CALLS or len(self._calls) >= MOST_LINES or private.in_autograd_function():
            return
        self._calls[site] += 1
        deliberate = not torch.is_grad_enabled()
        gather = Gather(request.text, frames.location(site), None, request.group[1], deliberate, False, 0.0)
        trace = _Trace(gather, self._found, self._shield, None if sent.requires_grad else sent.data_ptr())
        for tensor in request.outputs:
            _follow(tensor, trace)

    def evidence(self) -> tuple[Gather, ...]:
        return tuple(self._found.values())
