"""Follows the result of an all_gather, which has no ``grad_fn``, to see whether a loss is built on it."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dpaudit.core import frames, numerics
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed.collective_log import describe, group_of
from dpaudit.distributed.evidence import Gather
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.uses import Guard, TensorUse, UseTracker

FOLLOWED_CALLS = 2  # from each line
MAX_LINES = 16

_JOINS = ("cat", "concat", "concatenate", "stack", "vstack", "__setitem__")
_STOPS = ("detach", "detach_")


class _GatherTrace:
    """Follows one call's result until it joins the autograd graph."""

    def __init__(self, gather: Gather, records: dict[Any, Gather], guarded: Guard, detached: int | None) -> None:
        """Start a trace that adds to ``records``.

        ``detached`` is the address of the tensor sent, if that was detached. It was then meant to have no gradient,
        unless the original is put back among the gathered ones.
        """
        self._gather, self._records, self._guarded, self._detached = gather, records, guarded, detached

    def used(self, use: TensorUse) -> list[torch.Tensor]:
        """Hook the results that have joined the graph, and return those that have not."""
        name = use.name
        # What is done under no_grad or after detach() is meant to have no gradient, but for putting the parts together.
        if name in _STOPS or use.takes_only_shape or not (torch.is_grad_enabled() or name in _JOINS):
            return []
        if self._detached is not None and not (
            name in _JOINS
            and any(tensor.requires_grad and tensor.data_ptr() == self._detached for tensor in use.others)
        ):
            return []
        for node in filter(None, (tensor.grad_fn for tensor in use.results)):
            gather = replace(self._gather, used_at=frames.here(), reinserted=name in _JOINS)
            node.register_prehook(self._guarded(partial(self._reached, gather)))
        return [tensor for tensor in use.results if tensor.grad_fn is None and tensor.is_floating_point()]

    def _reached(self, gather: Gather, gradients: tuple[torch.Tensor | None, ...]) -> None:
        """Record the gather, if backward brings a gradient to where its result joined the graph."""
        if gather.location not in self._records:
            with private_dispatcher.unobserved():
                given = (gradient for gradient in gradients if gradient is not None)
                norm = numerics.norm(list(filter(private_tensors.has_readable_values, given)))
            if norm > 0:
                self._records[gather.location] = replace(gather, gradient=norm)


class GatherLog:
    """The all_gather calls whose results were trained on."""

    def __init__(self, guarded: Guard) -> None:
        self._guarded = guarded
        self._calls: Counter[frames.Site] = Counter()
        self._records: dict[Any, Gather] = {}
        self._tracker = UseTracker(guarded)
        self.release = self._tracker.release

    def made(self, call: CollectiveCall, training: bool) -> None:
        """Start to follow the result, for the first calls from each line that gather activations."""
        if call.operation != "all_gather" or call.process_group.size() < 2 or call.is_functional:
            return
        sent = call.inputs[0]
        if not (
            sent.requires_grad or (training and torch.is_grad_enabled() and private_tensors.has_readable_values(sent))
        ):
            return
        if not sent.is_floating_point():
            return
        site = frames.current_site()
        if (
            self._calls[site] >= FOLLOWED_CALLS
            or len(self._calls) >= MAX_LINES
            or private_autograd.in_autograd_function()
        ):
            return
        self._calls[site] += 1
        deliberate = not torch.is_grad_enabled()
        gather = Gather(
            describe(call), frames.location(site), None, group_of(call.process_group).ranks, deliberate, False, 0.0
        )
        trace = _GatherTrace(gather, self._records, self._guarded, None if sent.requires_grad else sent.data_ptr())
        self._tracker.follow(call.outputs, trace.used)

    def evidence(self) -> tuple[Gather, ...]:
        return tuple(self._records.values())
