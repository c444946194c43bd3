"""Observes one DistributedDataParallel model on one rank: what its reducer does with each backward."""

import threading
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from dpaudit.core import frames
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import ddp as private_ddp
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed import source, weight_log
from dpaudit.distributed.collective_log import CollectiveLogs
from dpaudit.distributed.evidence import Initiator, Model, NamedPart, UnsyncedStep, UnusedParameters
from dpaudit.distributed.loader_log import PassLogs
from dpaudit.distributed.models import MAX_NAMES, ModelObserver
from dpaudit.distributed.shards import Parameter
from dpaudit.observe import creation
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.uses import Guard


class DdpObserver(ModelObserver):
    """Counts gradient reductions, and notices unused parameters and optimizer steps on unaveraged gradients."""

    def __init__(
        self, ddp: DistributedDataParallel, name: str, logs: CollectiveLogs, passes: PassLogs, guarded: Guard
    ) -> None:
        self.group = logs.register(ddp.process_group)
        super().__init__(ddp.module, Model(name, self.group.ranks), passes, ddp.dim)
        self._logs, self._guarded = logs, guarded
        self._ignored = set(ddp.parameters_to_ignore)
        self._wrapper = weakref.ref(ddp)
        self._uses_all = not ddp.find_unused_parameters
        self._rebuilds = ddp.static_graph or not ddp.find_unused_parameters
        managed = self.trainable()
        self._names = [parameter.name for parameter in managed]
        self._managed = {id(parameter.value) for parameter in managed}
        self._parameters = managed
        self._frozen = [
            Parameter(name, value, None)
            for name, value in ddp.module.named_parameters()
            if not value.requires_grad and name not in self._ignored
        ]
        self._writes_at_probe = 0
        self._reached: set[int] = set()  # the parameters that the latest backward has come to
        self._will_reduce = False  # the reducer will average the next backward
        self._skipping = False  # the latest forward was under no_sync
        self._unsynced: UnsyncedStep | None = None
        self._tracer: Any = None
        self._unsynced_optimizer: int | None = None  # the id of the one that is taking the first such step
        self.no_sync_at: frames.Site | None = None
        # These are the nodes that the reducer listens to. Hooks there leave no mark on the parameters.
        with torch.inference_mode(False), torch.enable_grad(), private_modes.no_function_modes():
            self._nodes = [get_gradient_edge(parameter.value).node for parameter in managed]
        self._first_gradient = guarded(self._reached_first)
        self._hooks = [node.register_prehook(partial(self._gradient, index)) for index, node in enumerate(self._nodes)]

    def close(self) -> None:
        for hook in filter(None, [*self._hooks, self._tracer]):
            hook.remove()
        self._hooks, self._nodes, self._parameters, self._frozen = [], [], [], []
        self.weights.release()

    def conclude(self) -> None:
        """Record all final weights too, with those that were unfrozen since the model was wrapped."""
        unfrozen = [parameter for parameter in self._frozen if parameter.value.requires_grad]
        self.facts = replace(self.facts, unmanaged=self.facts.unmanaged or tuple(self.unmanaged(unfrozen)))
        final, late = ([("", each.name, each.value) for each in some] for some in (self._parameters, unfrozen))
        self.weights.conclude(final, self._writes() - self._writes_at_probe, late)

    def _writes(self) -> int:
        """Return the number of in-place writes to the parameters so far. Those through ``.data`` are not counted."""
        with private_modes.no_function_modes():
            return sum(private_tensors.version(parameter.value) for parameter in self._parameters)

    @property
    def awaits_backward(self) -> bool:
        return self.is_inspected and (self._will_reduce or self.in_forward)

    def trainable(self) -> list[Parameter]:
        module = self.module()
        named = module.named_parameters() if module is not None else ()
        return [
            Parameter(name, value, None) for name, value in named if value.requires_grad and name not in self._ignored
        ]

    def unmanaged(self, copied: list[Parameter]) -> list[NamedPart]:
        late = [parameter for parameter in copied if id(parameter.value) not in self._managed]
        return [NamedPart(parameter.name, creation.created_at(parameter.value)) for parameter in late[:MAX_NAMES]]

    def before_forward(self, wrapper: DistributedDataParallel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().before_forward(wrapper, args, kwargs)
        if not torch.is_grad_enabled():
            return
        self.check_reduction(certain=True)
        self._skipping = not wrapper.require_backward_grad_sync
        if self.syncs and self._rebuilds:
            self._rebuilds = False
            if not private_ddp.is_joining(wrapper):
                self.note("step", "buckets", f"the forward of {self.name}, which shares the order of its gradients")
        if self.is_inspected and not self._skipping and self.syncs > 1 and not self.weights.steps:
            self.sketch(self.syncs + 1, 0)  # the script updates the weights by hand

    def after_forward(self, wrapper: DistributedDataParallel, output: Any) -> None:
        super().after_forward(wrapper, output)
        if torch.is_grad_enabled():
            self._will_reduce |= wrapper.require_backward_grad_sync
            self._reached = set()
        if self.is_inspected and private_ddp.averages_weights(wrapper):
            self.facts = replace(self.facts, averaged=True)

    def note(self, initiator: Initiator, name: str, text: str, values: int = 0) -> None:
        """Log one of DDP's own collectives: one for each purpose, whatever the number of buckets."""
        self._logs.add(self.group, initiator, name, f"{self.name} {values}", text, frames.stack_of(self._thread))

    def _gradient(self, index: int, gradients: Any) -> None:
        """Note that backward has come to a parameter. Coming to one again means that a new backward has begun."""
        if not self._reached or index in self._reached:
            self._reached = set()
            self._first_gradient(index)
        self._reached.add(index)

    def _reached_first(self, index: int) -> None:
        """Note the start of a backward, and whether the reducer will average it."""
        if self._will_reduce and self._uses_all and self.syncs == weight_log.FIRST_STEPS:
            # Every step reaches every parameter, so from here on one hook does for all.
            for hook in self._hooks[:index] + self._hooks[index + 1 :]:
                hook.remove()
            self._hooks = self._hooks[index : index + 1]
        self.backward_began()
        if self._will_reduce:
            self._will_reduce, self._unsynced = False, None
            self.reduced()
            self.weights.probe(self.syncs)
            self._writes_at_probe = self._writes()
        elif self.facts.unsynced is None:
            if self._skipping:
                self._unsynced = UnsyncedStep(
                    "no_sync", source.line_setting_condition(frames.location(self.no_sync_at))
                )
            else:
                stack = frames.locations(frames.stack_of(self._thread))
                self._unsynced = UnsyncedStep("second backward" if self.forwards else "bypass", next(iter(stack), None))

    def reduced(self) -> None:
        """Count and log one reduction of the gradients."""
        self.syncs += 1
        self.note("step", "gradients", f"the averaging of {self.name}'s gradients")

    def shadowed(self) -> None:
        """Count a reduction in which this rank takes part under ``join()``, having run out of data."""
        self.facts = replace(self.facts, joined=True)
        self._rebuilds = False
        self.reduced()

    def check_reduction(self, certain: bool) -> None:
        ddp, known = self._wrapper(), self.facts.unused
        if ddp is None or (known and known.certain):
            return
        awaited, more = private_ddp.awaited_gradients(ddp)
        if more and len(self._hooks) == len(self._names):
            awaited += [index for index in range(awaited[-1] + 1, len(self._names)) if index not in self._reached]
        if names := [self._names[index] for index in awaited]:
            step = self.syncs + 1 if self._will_reduce else self.syncs
            unused = UnusedParameters(
                tuple(names[:MAX_NAMES]), len(names), self._owner(names), step, certain, ddp.static_graph
            )
            self.facts = replace(self.facts, unused=unused)
        elif known:
            self.facts = replace(self.facts, unused=None)

    def _owner(self, unused: list[str]) -> NamedPart:
        """Return the largest wholly unused module around the first unused parameter, or else the parameter's own."""
        module, used = self.module(), set(self._names) - set(unused)
        parameter = dict(module.named_parameters()).get(unused[0]) if module is not None else None
        if module is None or parameter is None:
            return NamedPart("")
        detail = ""
        if id(parameter) not in self._managed:
            detail = f"{unused[0]} was replaced after the model was wrapped"
        elif not parameter.requires_grad:
            detail = f"{unused[0]} was frozen after the model was wrapped"
        parts = unused[0].split(".")
        for name in (".".join(parts[:depth]) for depth in range(1, len(parts))):
            if not any(used_name.startswith(name + ".") for used_name in used):
                return NamedPart(name, creation.created_at(module.get_submodule(name)) or self.facts.forward_at, detail)
        return NamedPart(".".join(parts[:-1]), creation.created_at(parameter) or self.facts.forward_at, detail)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not private_autograd.in_backward():  # optimizers may be run from gradient hooks
            self.check_reduction(certain=True)
        if self._unsynced and self.facts.unsynced is None:
            self.facts, self._unsynced_optimizer = replace(self.facts, unsynced=self._unsynced), id(optimizer)
            if self._unsynced.how == "bypass":
                self._tracer = nn.modules.module.register_module_forward_pre_hook(self._guarded(self._trace_bypass))
        elif self._tracer:
            self._tracer.remove()
        self._skipping = False
        super().before_step(optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Sketch the weights after the first step on unaveraged gradients, which may be the job's last."""
        if self._unsynced_optimizer == id(optimizer):
            self._unsynced_optimizer = None
            self.sketch(self.syncs, self.weights.steps_since_sync + 1)

    def _trace_bypass(self, called: nn.Module, args: Any) -> None:
        """Find the line that runs the model behind the wrapper's back: the innermost one outside any module."""
        if self.in_forward or not torch.is_grad_enabled() or not (layers := list(self._running_layers())):
            return
        self._tracer.remove()
        caller = layers[-1][1]
        location = next(iter(frames.locations(frames.sites(caller))), None)
        self.facts = replace(self.facts, unsynced=UnsyncedStep("bypass", location))

    def collective(self, call: CollectiveCall) -> None:
        """Check the reducer before a collective that may hang, and notice weights that are averaged by hand."""
        if private_autograd.in_backward():
            return
        # A communication hook makes its collectives while the reducer's lock is held, which the check would wait for.
        if threading.get_ident() == self._thread and (ddp := self._wrapper()) and not private_ddp.has_comm_hook(ddp):
            self.check_reduction(certain=False)
        if self.facts.unsynced and not self.facts.averaged and call.operation == "all_reduce":
            # Weights that are being averaged: a parameter itself, or a copy of the first one, alone or flattened.
            first = next((parameter.value for parameter in self.trainable()), None)
            with private_dispatcher.unobserved():
                sent = call.inputs[0].flatten()
                if first is not None and len(sent) >= first.numel() > 1 and sent.dtype == first.dtype:
                    weights, copy = first.flatten()[:64], sent[: min(64, first.numel())].to(first.device)
                    averaged = any(torch.allclose(copy * factor, weights) for factor in (1, call.process_group.size()))
                    self.facts = replace(self.facts, averaged=averaged and bool(weights.any()))
