"""A model that is not under DDP: a sharded one, a pipeline's stage, or one that the script keeps in step by hand."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dpaudit.core import frames, trees
from dpaudit.core.patches import Patch, patched
from dpaudit.core.paths import OUTPUT
from dpaudit.core.torch_private import common, fsdp, ops, sharding
from dpaudit.core.torch_private import distributed as private
from dpaudit.distributed import shards
from dpaudit.distributed.evidence import Model, Replicated
from dpaudit.distributed.models import ModelObserver
from dpaudit.distributed.pass_log import PassLogs
from dpaudit.observe import digests
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.uses import Guard

CHECKED_STEPS, CHECKED_TENSORS = 3, 4  # the first ones, of those that tensor parallelism takes to be replicated
HOOKED_OUTPUTS = 8


def facts_of(module: nn.Module) -> Model | None:
    """None for a module that is no parallel model. The name is left empty."""
    with ops.unobserved():
        parameters: list[Any] = list(module.parameters())
        meshes = {value.device_mesh for value in parameters if sharding.is_dtensor(value)}
        ranks, own = fsdp.data_parallel_ranks(module), (dist.get_rank(),)
        if holders := tuple(sorted(set(ranks).union(*map(sharding.mesh_ranks, meshes)))):
            named = ((sharding.own_name(name), value) for name, value in module.named_parameters())
            return Model("", ranks or own, "sharded", holders, parameters=shards.parameter_records(named))
    if sharding.in_pipeline():
        return Model("", own, "stage")
    if dist.get_world_size() > 1 and any(value.requires_grad for value in parameters):
        return Model("", tuple(range(dist.get_world_size())), "plain")
    return None


class UnwrappedObserver(ModelObserver):
    """No reducer tells of a backward here, so hooks on the outputs do."""

    def __init__(self, module: nn.Module, facts: Model, passes: PassLogs, guarded: Guard) -> None:
        super().__init__(module, facts, passes)
        self._guarded = guarded
        self._backward = guarded(self._output_reached)
        self._largest = max((value.numel() for _, value in self.trainable() if private.is_plain(value)), default=0)
        dtensor = next(filter(sharding.is_dtensor, module.parameters()), None)
        self._from_local = None if dtensor is None else Patch(*sharding.from_local(dtensor), self._declaring)
        self._forward_patches = ExitStack()
        self._calls = self._turn = 0

    def close(self) -> None:
        self._forward_patches.close()

    def before_forward(self, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().before_forward(wrapper, args, kwargs)
        self._calls, self._turn = self._calls + torch.is_grad_enabled(), 0
        if self._from_local and self._calls <= CHECKED_STEPS and torch.is_grad_enabled():
            self._forward_patches.enter_context(patched([self._from_local]))

    def after_forward(self, wrapper: Any, output: Any) -> None:
        self.close()
        super().after_forward(wrapper, output)
        with common.no_function_modes():
            nodes = list(filter(None, (tensor.grad_fn for tensor in trees.tensors(output, OUTPUT).values())))
        hook = partial(self._backward, [True])
        for node in nodes[:HOOKED_OUTPUTS]:
            node.register_prehook(hook)

    def _output_reached(self, is_first: list[bool], gradients: Any) -> None:
        if is_first and is_first.pop():
            self.backward_began()
            self.syncs += 1

    def collective(self, call: CollectiveCall) -> None:
        if self.facts.kind == "plain" and not self.facts.averaged:
            inside = self.in_forward or common.in_backward() or call.operation in ("send", "recv")
            if inside or any(tensor.numel() >= self._largest for tensor in call.inputs):
                self.facts = replace(self.facts, averaged=True)

    def _declaring(self, original: Any) -> Callable[..., Any]:
        note = self._guarded(self._declared)

        def forward(ctx: Any, tensor: Any, mesh: Any, placements: Any, run_check: bool, *rest: Any) -> Any:
            if not (run_check or torch.compiler.is_compiling()):  # the check broadcasts the first rank's tensor
                note(tensor, mesh, placements)
            return original(ctx, tensor, mesh, placements, run_check, *rest)

        return forward

    def _declared(self, tensor: torch.Tensor, mesh: Any, placements: Any) -> None:
        """torch takes the script's word that a tensor is the same along an axis of the mesh."""
        axes = [at for at, placement in enumerate(placements) if placement.is_replicate() and mesh.size(at) > 1]
        self._turn += bool(axes)
        if not axes or self._turn > CHECKED_TENSORS or not private.is_plain(tensor):
            return
        with ops.unobserved():
            (sketch,) = digests.sketches([tensor])
        ranks = tuple(dist.get_process_group_ranks(mesh.get_group(axes[-1])))
        layer = next((name for name, _ in self._running_layers()), "")
        loader = next((log.facts.origin for log in self._passes.feeding()), None)
        seen = Replicated(
            self._calls,
            self._turn,
            ranks,
            sharding.own_name(layer),
            frames.here(),
            sketch,
            digests.digest(self._inputs),
            loader,
        )
        self.facts = replace(self.facts, replicated=(*self.facts.replicated, seen))
