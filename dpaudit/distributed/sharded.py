"""Observes a model under FSDP or tensor parallelism: which of its tensors must be equal on which ranks."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from dpaudit.core import frames
from dpaudit.core.imports import patched_on_import
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed import bypasses, shards, weight_log
from dpaudit.distributed.evidence import Buffer, Model, NamedPart, ReplicatedInput, UnsyncedStep
from dpaudit.distributed.loader_log import PassLogs
from dpaudit.distributed.unwrapped import UnwrappedObserver
from dpaudit.observe import creation, digests
from dpaudit.observe.uses import Guard
from dpaudit.report.records import Location

CHECKED_STEPS, CHECKED_TENSORS = 3, 4  # the first ones, of those that tensor parallelism takes to be replicated
SINGLE_BUFFERS = 32  # further ones share a record with those whose names differ only in the layer's number

_switched_off_at: WeakKeyDictionary[nn.Module, frames.Site | None] = WeakKeyDictionary()


def noting_sync_switches() -> AbstractContextManager[None]:
    """Return a block that records the lines which switch FSDP's gradient reduction off.

    It lasts for the whole job, since a script may do so before it first calls its model.
    """

    def switching(unit: nn.Module, *args: Any, **kwargs: Any) -> None:
        is_on = any(args) or any(value for name, value in kwargs.items() if name != "recurse")
        _switched_off_at[unit] = None if is_on else frames.current_site()

    return patched_on_import((*switch, notifying(switching)) for switch in private_fsdp.SYNC_SWITCHES)


def facts_of(module: nn.Module) -> Model | None:
    """Return the first record of a sharded model, with an empty name, or None if the module is not sharded."""
    with private_dispatcher.unobserved():
        parameters, ranks = shards.parameters_of(module), private_fsdp.data_parallel_ranks(module)
        if (mesh := shards.mesh_of(parameters, ranks)) is None:
            return None
        meshes = {
            parameter.value.device_mesh for parameter in parameters if private_dtensor.is_dtensor(parameter.value)
        }
        return Model(
            "",
            ranks or (dist.get_rank(),),
            "sharded",
            tuple(sorted(set(ranks).union(*map(private_dtensor.mesh_ranks, meshes)))),
            mesh,
            shards.parameter_records(parameters),
            tuple(_buffers(module)) if len(ranks) > 1 else (),
            seeded_at=next(filter(None, map(creation.seeded_before, module.modules())), None),
        )


def _buffers(model: nn.Module) -> Iterator[Buffer]:
    """Yield records that cover all buffers. DDP would copy rank 0's to the others, and FSDP does not."""
    kinds: dict[Hashable, list[tuple[list[str], nn.Module, torch.Tensor]]] = {}
    for prefix, layer in model.named_modules():
        for name, value in layer.named_buffers(prefix, recurse=False):
            if private_tensors.has_readable_values(value) and not private_tensors.is_freed(value):
                parts = private_modules.unwrapped_name(name).split(".")
                kind = name if len(kinds) < SINGLE_BUFFERS else (shards.without_numbers(parts), value.dtype)
                kinds.setdefault(kind, []).append((parts, layer, value))
    for buffers in kinds.values():
        names, layers, values = zip(*buffers, strict=True)
        name, made_at = shards.spanned(list(names)), creation.created_at(layers[0])
        if (values[0].is_floating_point() or values[0].is_complex()) and values[0].element_size() > 1:
            yield Buffer(name, name, made_at, 0, weight_log.joined(digests.sketches(values)))
        else:
            yield Buffer(name, name, made_at, 0, (0.0, 0.0), *digests.exact_digests(values))


class ShardedObserver(UnwrappedObserver):
    """Sketches the shards that have replicas, and notices unreduced gradients and inputs that are not replicated."""

    def __init__(self, module: nn.Module, facts: Model, passes: PassLogs, guarded: Guard) -> None:
        super().__init__(module, facts, passes, guarded)
        self._declarations: list[Patch] = []
        if (
            dtensor := next(
                filter(private_dtensor.is_dtensor, (parameter.value for parameter in self.parameters())), None
            )
        ) is not None:
            self._declarations = [
                Patch(*private_dtensor.from_local(dtensor), self._noting(self._declared)),
                Patch(*private_dtensor.to_local(dtensor), self._noting(self._taken_out)),
            ]
        self._first_forwards = ExitStack()
        is_wrapper = private_fsdp.is_unit(module) and private_modules.unwrapped(module) is not module
        self._wrapped_at = creation.created_at(module) if is_wrapper else None  # FSDP1 is told what to leave out
        self._calls = self._turn = 0
        self._local_at: dict[int, Location | None] = {}  # by the parameter's id
        self._stepping: torch.optim.Optimizer | None = None

    def close(self) -> None:
        self._first_forwards.close()

    def parameters(self) -> list[shards.Parameter]:
        module = self.module()
        with private_dispatcher.unobserved():
            return [] if module is None else shards.parameters_of(module)

    def copies(self) -> list[tuple[str, shards.Parameter]]:
        candidates = ((shards.copy_of(parameter, len(self.facts.holders)), parameter) for parameter in self.trainable())
        return [(copy, parameter) for copy, parameter in candidates if copy is not None]

    def unmanaged(self, copied: list[shards.Parameter]) -> list[NamedPart]:
        """Return all replicated parameters, each with a detail that says how it is replicated.

        "declared": by its placements. "implied": along an axis that its mesh leaves out. "whole": it is not sharded.
        """
        return [self._named(parameter) for parameter in copied[: weight_log.MAX_NAMES]]

    def _named(self, parameter: shards.Parameter) -> NamedPart:
        place = self._local_at.get(id(parameter.value)) or creation.created_at(parameter.value)
        if not private_dtensor.is_sharded(parameter.value):
            return NamedPart(parameter.name, self._wrapped_at or place, "whole")
        is_implied = private_dtensor.is_dtensor(parameter.value) and parameter.value.device_mesh.size() < len(
            self.facts.holders
        )
        return NamedPart(parameter.name, place, "implied" if is_implied else "declared")

    def before_forward(self, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().before_forward(wrapper, args, kwargs)
        self._turn = 0
        if torch.is_grad_enabled():
            self._calls += 1
        if self._calls <= CHECKED_STEPS and torch.is_grad_enabled():
            self._first_forwards.enter_context(patched(self._declarations))
            model = self.module()
            if model not in (None, wrapper) and not self.facts.unsynced and bypasses.skips_unit(wrapper, model):
                self.facts = replace(self.facts, unsynced=UnsyncedStep("bypass", bypasses.entry_into(model)))

    def after_forward(self, wrapper: Any, output: Any) -> None:
        self._first_forwards.close()
        super().after_forward(wrapper, output)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        super().before_step(optimizer)
        if weight_log.is_due(self.weights.steps) and not private_autograd.in_backward():
            self._stepping = optimizer

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Check the reduction after the step, as a step may be given a closure that makes the last backward."""
        self.check_reduction(certain=True)

    def check_reduction(self, certain: bool) -> None:
        optimizer, self._stepping = self._stepping, None
        if optimizer is None or self.facts.unreduced:
            return
        trained = {id(value) for group in optimizer.param_groups for value in group["params"]}
        for parameter in self.parameters():
            if parameter.held and parameter.held.is_unreduced and id(parameter.trained_as) in trained:
                units = parameter.held.unit, self.module()
                sites = (_switched_off_at.get(unit) for unit in units if unit is not None)
                switched_at = frames.location(next(filter(None, sites), None))
                cause = UnsyncedStep("no_sync", switched_at) if switched_at else self.facts.unsynced
                self.facts = replace(self.facts, unreduced=parameter.name, unsynced=cause)
                return

    def _noting(self, listener: Callable[..., None]) -> Callable[[Any], Any]:
        """Return a replacement for an autograd function's forward that tells ``listener`` the arguments after ctx."""
        note = self._guarded(listener)

        def before(*args: Any, **kwargs: Any) -> None:
            if not torch.compiler.is_compiling():
                note(*args[1:], **kwargs)

        return notifying(before)

    def _taken_out(self, dtensor: Any, gradient_placements: Any, *rest: Any) -> None:
        """Note a parameter's ``to_local()`` without ``grad_placements``. torch assumes a replicated gradient."""
        if gradient_placements is None and isinstance(dtensor, nn.Parameter):
            self._local_at.setdefault(id(dtensor), frames.here())

    def _declared(self, tensor: torch.Tensor, mesh: Any, placements: Any, is_checked: bool, *rest: Any) -> None:
        """Sketch a tensor that ``from_local`` declares to be replicated, unless torch checks that itself."""
        axes = [axis for axis, placement in enumerate(placements) if placement.is_replicate() and mesh.size(axis) > 1]
        self._turn += bool(axes)
        if is_checked or not axes or self._turn > CHECKED_TENSORS:
            return
        with private_dispatcher.unobserved():
            if not private_tensors.has_readable_values(local := private_dtensor.local_part(tensor)):
                return
            sketch = weight_log.joined(digests.sketches([local]))
        seen = ReplicatedInput(
            self._calls,
            self._turn,
            tuple(dist.get_process_group_ranks(mesh.get_group(axes[-1]))),
            private_modules.unwrapped_name(next((name for name, _ in self._running_layers()), "")),
            frames.here(),
            sketch,
            digests.digest(self._inputs),
            next((log.facts.made_at for log in self._passes.feeding()), None),
        )
        self.facts = replace(self.facts, replicated=(*self.facts.replicated, seen))
