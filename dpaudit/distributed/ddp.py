"""One DistributedDataParallel model on one rank: what its reducer does with each backward."""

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
from dpaudit.distributed import pass_log, source, weight_log
from dpaudit.distributed.collective_log import CollectiveLogs, group_of
from dpaudit.distributed.evidence import Maker, Model, Named, Unsynced, Unused
from dpaudit.distributed.models import MOST_NAMES, ModelObserver
from dpaudit.distributed.shards import Parameter
from dpaudit.observe import creation
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.uses import Guard


class DdpObserver(ModelObserver):
    def __init__(
        self, ddp: DistributedDataParallel, name: str, logs: CollectiveLogs, passes: pass_log.PassLogs, guarded: Guard
    ) -> None:
        self.group = group_of(ddp.process_group)
        super().__init__(ddp.module, Model(name, self.group.ranks), passes, ddp.dim)
        self._logs, self._guarded = logs, guarded
        self._ignored = set(ddp.parameters_to_ignore)
        self._wrapper = weakref.ref(ddp)
        self._uses_all = not ddp.find_unused_parameters
        self._rebuilds = ddp.static_graph or not ddp.find_unused_parameters
        managed = self.trainable()
        self._names = [one.name for one in managed]
        self._managed = {id(one.value) for one in managed}
        self._reached: set[int] = set()  # the parameters that the latest backward has come to
        self._armed = False  # the reducer will average the next backward
        self._skipping = False  # the latest forward was under no_sync
        self._unsynced: Unsynced | None = None
        self._tracer: Any = None
        self._suspect: int | None = None  # the id of the optimizer that is taking the first unsynchronised step
        self.no_sync_at: frames.Site | None = None
        # These are the nodes that the reducer listens to. Hooks there leave no mark on the parameters.
        with torch.inference_mode(False), torch.enable_grad(), private_modes.no_function_modes():
            self._nodes = [get_gradient_edge(one.value).node for one in managed]
        self._first_gradient = guarded(self._reached_first)
        self._hooks = [node.register_prehook(partial(self._gradient, at)) for at, node in enumerate(self._nodes)]

    def close(self) -> None:
        for hook in filter(None, [*self._hooks, self._tracer]):
            hook.remove()
        self._hooks, self._nodes = [], []

    @property
    def awaits_backward(self) -> bool:
        return self.studied and (self._armed or self.in_forward)

    def trainable(self) -> list[Parameter]:
        module = self.module()
        named = module.named_parameters() if module is not None else ()
        return [Parameter(name, one, None) for name, one in named if one.requires_grad and name not in self._ignored]

    def unmanaged(self, copied: list[Parameter]) -> list[Named]:
        late = [one for one in copied if id(one.value) not in self._managed]
        return [Named(one.name, creation.created_at(one.value)) for one in late[:MOST_NAMES]]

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
        if self.studied and not self._skipping and self.syncs > 1 and not self.weights.steps:
            self.sketch(self.syncs + 1, 0)  # the script updates the weights by hand

    def after_forward(self, wrapper: DistributedDataParallel, output: Any) -> None:
        super().after_forward(wrapper, output)
        if torch.is_grad_enabled():
            self._armed |= wrapper.require_backward_grad_sync
            self._reached = set()
        if self.studied and private_ddp.averages_weights(wrapper):
            self.facts = replace(self.facts, averaged=True)

    def note(self, kind: Maker, name: str, text: str, values: int = 0) -> None:
        """DDP's own collectives are noted as one for each purpose, whatever the number of buckets."""
        self._logs.add(self.group, kind, name, f"{self.name} {values}", text, frames.stack_of(self._thread))

    def _gradient(self, at: int, gradients: Any) -> None:
        if not self._reached or at in self._reached:
            self._reached = set()
            self._first_gradient(at)
        self._reached.add(at)

    def _reached_first(self, at: int) -> None:
        if self._armed and self._uses_all and self.syncs == weight_log.DENSE:
            # Every step reaches every parameter, so from here on one hook does for all.
            for hook in self._hooks[:at] + self._hooks[at + 1 :]:
                hook.remove()
            self._hooks = self._hooks[at : at + 1]
        self.backward_began()
        if self._armed:
            self._armed, self._unsynced = False, None
            self.reduced()
        elif self.facts.unsynced is None:
            if self._skipping:
                self._unsynced = Unsynced("no_sync", source.condition_of(frames.location(self.no_sync_at)))
            else:
                stack = frames.locations(frames.stack_of(self._thread))
                self._unsynced = Unsynced("second backward" if self.forwards else "bypass", next(iter(stack), None))

    def reduced(self) -> None:
        self.syncs += 1
        self.note("step", "gradients", f"the averaging of {self.name}'s gradients")

    def shadowed(self) -> None:
        """Under join(), a rank that has run out of data takes part in the others' reduction."""
        self.facts = replace(self.facts, joined=True)
        self._rebuilds = False
        self.reduced()

    def check_reduction(self, certain: bool) -> None:
        ddp, known = self._wrapper(), self.facts.unused
        if ddp is None or (known and known.certain):
            return
        awaited, more = private_ddp.awaited_gradients(ddp)
        if more and len(self._hooks) == len(self._names):
            awaited += [at for at in range(awaited[-1] + 1, len(self._names)) if at not in self._reached]
        if names := [self._names[at] for at in awaited]:
            step = self.syncs + self._armed
            unused = Unused(tuple(names[:MOST_NAMES]), len(names), self._owner(names), step, certain, ddp.static_graph)
            self.facts = replace(self.facts, unused=unused)
        elif known:
            self.facts = replace(self.facts, unused=None)

    def _owner(self, unused: list[str]) -> Named:
        """The largest module around the first unused parameter of which nothing is used, or else that parameter."""
        module, used = self.module(), set(self._names) - set(unused)
        parameter = dict(module.named_parameters()).get(unused[0]) if module is not None else None
        if module is None or parameter is None:
            return Named("")
        change = "replaced" if id(parameter) not in self._managed else "" if parameter.requires_grad else "frozen"
        detail = change and f"{unused[0]} was {change} after the model was wrapped"
        parts = unused[0].split(".")
        for name in (".".join(parts[:depth]) for depth in range(1, len(parts))):
            if not any(other.startswith(name + ".") for other in used):
                return Named(name, creation.created_at(module.get_submodule(name)) or self.facts.forward_at, detail)
        return Named(".".join(parts[:-1]), creation.created_at(parameter) or self.facts.forward_at, detail)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not private_autograd.in_backward():  # optimizers may be run from gradient hooks
            self.check_reduction(certain=True)
        if self._unsynced and self.facts.unsynced is None:
            self.facts, self._suspect = replace(self.facts, unsynced=self._unsynced), id(optimizer)
            if self._unsynced.how == "bypass":
                self._tracer = nn.modules.module.register_module_forward_pre_hook(self._guarded(self._trace_bypass))
        elif self._tracer:
            self._tracer.remove()
        self._skipping = False
        super().before_step(optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The first step on unaveraged gradients may be the job's last, so see at once what it did."""
        if self._suspect == id(optimizer):
            self._suspect = None
            self.sketch(self.syncs, self.weights.since + 1)

    def _trace_bypass(self, called: nn.Module, args: Any) -> None:
        """Find the line that runs the model behind the wrapper's back: the innermost one outside any module."""
        if self.in_forward or not torch.is_grad_enabled() or not (layers := list(self._running_layers())):
            return
        self._tracer.remove()
        caller = layers[-1][1]
        location = next(iter(frames.locations(frames.sites(caller))), None)
        self.facts = replace(self.facts, unsynced=Unsynced("bypass", location))

    def collective(self, call: CollectiveCall) -> None:
        if private_autograd.in_backward():
            return
        # A communication hook makes its collectives while the reducer's lock is held, which the check would wait for.
        if threading.get_ident() == self._thread and (ddp := self._wrapper()) and not private_ddp.has_comm_hook(ddp):
            self.check_reduction(certain=False)
        if self.facts.unsynced and not self.facts.averaged and call.operation == "all_reduce":
            # Weights that are being averaged: a parameter itself, or a copy of the first one, alone or flattened.
            first = next((one.value for one in self.trainable()), None)
            with private_dispatcher.unobserved():
                sent = call.inputs[0].flatten()
                if first is not None and len(sent) >= first.numel() > 1 and sent.dtype == first.dtype:
                    own, copy = first.flatten()[:64], sent[: min(64, first.numel())].to(first.device)
                    averaged = any(torch.allclose(copy * factor, own) for factor in (1, call.process_group.size()))
                    self.facts = replace(self.facts, averaged=averaged and bool(own.any()))
