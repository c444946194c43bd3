"""Observes a model that is not under DDP: a sharded one, a pipeline's stage, or one that the script synchronises by
hand.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from dpaudit.core import trees
from dpaudit.core.paths import OUTPUT
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed import shards
from dpaudit.distributed.evidence import Model
from dpaudit.distributed.loader_log import PassLogs
from dpaudit.distributed.models import ModelObserver
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.uses import Guard

HOOKED_OUTPUTS = 8


def facts_of(module: nn.Module) -> Model | None:
    """Return the first record of a stage or a plain model, with an empty name, or None if the module is neither."""
    if private_dtensor.in_pipeline() and next(module.parameters(), None) is not None:  # a schedule calls the loss too
        return Model("", (dist.get_rank(),), "stage")
    if dist.get_world_size() > 1 and any(value.requires_grad for value in module.parameters()):
        return Model("", tuple(range(dist.get_world_size())), "plain")
    return None


class UnwrappedObserver(ModelObserver):
    """Counts backward passes by hooks on the outputs, since no reducer tells of them here."""

    def __init__(self, module: nn.Module, facts: Model, passes: PassLogs, guarded: Guard) -> None:
        super().__init__(module, facts, passes)
        self._guarded = guarded
        self._copies: dict[int, int] = {}  # the sizes of an optimizer's copies of the weights, by id
        self._backward = guarded(self._output_reached)
        self._largest = max(
            (
                parameter.value.numel()
                for parameter in self.trainable()
                if private_tensors.has_readable_values(parameter.value)
            ),
            default=0,
        )

    def after_forward(self, wrapper: Any, output: Any) -> None:
        super().after_forward(wrapper, output)
        with private_modes.no_function_modes():
            nodes = list(filter(None, (tensor.grad_fn for tensor in trees.tensors(output, OUTPUT).values())))
        hook = partial(self._backward, [True])
        for node in nodes[:HOOKED_OUTPUTS]:
            node.register_prehook(hook)

    def _output_reached(self, is_first: list[bool], gradients: Any) -> None:
        """Count a backward at the first output that it reaches. ``is_first`` is shared by one call's outputs."""
        if is_first and is_first.pop():
            self.backward_began()
            self.syncs += 1

    def is_copied_in(self, optimizer: Optimizer) -> bool:
        return self.syncs > 0 and any(
            shards.begins_in(copy, self.trainable()) for group in optimizer.param_groups for copy in group["params"][:1]
        )

    def note_copies(self, optimizer: Optimizer) -> None:
        if self.facts.kind == "plain":
            with private_modes.no_function_modes():
                copies = [copy for group in optimizer.param_groups for copy in group["params"]]
                self._copies |= {id(copy): copy.numel() for copy in copies}
                records = shards.flat_copy_records(self.trainable(), sum(self._copies.values()), copies[0])
            self.facts = replace(self.facts, parameters=records)

    def collective(self, call: CollectiveCall) -> None:
        """Note a collective by which the script may be synchronising a plain model by hand."""
        if self.facts.kind == "plain" and not self.facts.averaged:
            inside = self.in_forward or private_autograd.in_backward() or call.operation in ("send", "recv")
            if inside or any(tensor.numel() >= self._largest for tensor in call.inputs):
                self.facts = replace(self.facts, averaged=True)
