"""Follows a script through its forward passes, backward passes and optimizer steps, and names what its tensors are."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpaudit.core import frames, taps, trees
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.paths import OUTPUT
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.unwrapping import unwrap
from dpaudit.fit.evidence import Block, Bounded, Loop, Mark, Phase, Role
from dpaudit.fit.inside.containers import Containers
from dpaudit.fit.inside.ledger import entry_of
from dpaudit.fit.inside.process import Process
from dpaudit.fit.inside.shape_audit import list_shards
from dpaudit.isolation.inside import milestones
from dpaudit.observe.loaders import LoaderListener, LoaderPass, observing_loaders
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.processes import pacing
from dpaudit.report.records import Location, Shape

__tracebackhide__ = True


def _blocks(tensors: Iterable[Any]) -> Iterator[Block]:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and (entry := entry_of(tag_carrier(tensor))) is not None:
            yield entry.block


def _assign(tensors: Iterable[Any], role: Role) -> None:
    """Give a role to the blocks of these tensors."""
    for block in _blocks(tensors):
        block.role = role


def _trainable_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Return the number of elements of each tensor that needs a gradient or has been given one, by its id."""
    with no_function_modes():
        return {id(tensor): tensor.numel() for tensor in tensors if tensor.requires_grad or tensor.grad is not None}


def _local_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer of this rank's shard inside a ZeroRedundancyOptimizer, and any other as it is."""
    return local if isinstance(local := getattr(optimizer, "optim", None), Optimizer) else optimizer


def _full_name(name: str, model_name: str) -> str:
    """Return a layer's name in the report. That of a layer in a bare Sequential, a number, gets the model's."""
    return name if name and not name[0].isdigit() else f"{model_name}.{name}".removesuffix(".")


def _largest_shape(args: Any, kwargs: dict[str, Any]) -> Shape:
    return max((tuple(tensor.shape) for tensor in trees.call_tensors(args, kwargs).values()), key=math.prod, default=())


class Phases(LoaderListener):
    """The observer of one process's models, optimizers and DataLoaders."""

    def __init__(self, process: Process) -> None:
        self._process, self._ledger = process, process.ledger
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loops: weakref.WeakKeyDictionary[LoaderPass, Loop] = weakref.WeakKeyDictionary()
        self._new_batch_of: Loop | None = None  # until a model is called on it
        self._in_model = False
        self._containers = Containers()
        self._unused_graphs: dict[Location | None, None] = {}  # of calls in eval mode since the last backward
        self._trainable: dict[int, int] = {}  # the sizes of the models' parameters, by id
        self._stepped: dict[int, int] = {}  # the same for the tensors that this rank's optimizers update

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Observe the script inside the block."""
        with (
            taps.tap(nn.Module, "__call__", self._call_module),
            taps.tap(nn.Module, "state_dict", self._collect_state),
            patched([Patch(*private_autograd.RUN_BACKWARD, self._marking_backward)]),
            observing_optimizers(self._before_step, self._after_step, await_closure=True),
            observing_loaders(self),
            patched([Patch(Optimizer, "__init__", notifying(self._note_optimizer))]),
        ):
            try:
                yield
            finally:
                self._note_kept_graphs()
                self._ledger.trace.steps, self._ledger.trace.is_shortened = self._ledger.now.step, pacing.has_jumped

    def _enter(self, phase: Phase) -> None:
        if phase != self._ledger.now.phase:
            self._ledger.mark(Mark(phase, self._ledger.now.step))

    def _call_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        state = self._ledger.this_thread
        is_model = not self._in_model and not private_autograd.in_backward() and self._enter_model(module, args, kwargs)
        outer = state.module
        state.module = self._names.get(module) or self._name_of_replica(module, outer)
        try:
            output = call(*args, **kwargs)
        finally:
            state.module = outer
            self._in_model &= not is_model
        if is_model and not unwrap(module).training and torch.is_grad_enabled():
            with no_function_modes():
                if any(tensor.requires_grad for tensor in trees.tensors(output, OUTPUT).values()):
                    self._unused_graphs[frames.here()] = None
        return output

    def _name_of_replica(self, module: nn.Module, parent: str) -> str:
        """Name a module that no model has as its own, such as a DataParallel replica, and its children."""
        if not self._in_model:
            return parent
        for name, layer in module.named_modules():
            self._names.setdefault(layer, _full_name(name, parent or type(module).__name__))
        return self._names[module]

    def _enter_model(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        """Note an outermost call, and return whether it is a model's. A loss or a transform has no parameters."""
        if module not in self._models:
            if next(module.parameters(), None) is None:
                return False
            self._models.add(module)
            for name, layer in module.named_modules():
                name = f"{private_modules.unwrapped_name(name)}.".removeprefix("module.").removesuffix(".")
                self._names[layer] = _full_name(name, type(unwrap(module)).__name__)
            _assign((*module.parameters(), *module.buffers()), Role.WEIGHTS)
            self._ledger.trace.model_weights.update(_blocks(module.parameters()))
            self._trainable |= _trainable_sizes(module.parameters())
            if self._ledger.trace.world_size > 1:
                with self._process.session.guarded("the table of shards"):
                    list_shards(self._process, module, args, kwargs)
        if not self._ledger.trace.has_called_model:
            self._ledger.trace.has_called_model = True
            milestones.note_training_began()
        self._in_model = True
        self._ledger.settle()
        phase: Phase = "forward" if unwrap(module).training and torch.is_grad_enabled() else "evaluation"
        trace, step = self._ledger.trace, self._ledger.now.step
        if loop := self._new_batch_of:
            self._new_batch_of = None
            self._ledger.mark(Mark(phase, step, "batch", loop, self._bounded_lists(loop)))
            trace.input_shapes.setdefault(loop, []).append(_largest_shape(args, kwargs))
        elif phase == "forward" and not trace.batches:
            by_step = trace.step_shapes.setdefault(frames.here(), {})
            by_step[step] = max(_largest_shape(args, kwargs), by_step.get(step, ()), key=math.prod)
        self._enter(phase)
        return True

    def _collect_state(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._in_model and self._ledger.now.phase != "setup":
            self._enter("saving")
        return call(*args, **kwargs)

    def _marking_backward(self, original: Any) -> Any:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if private_autograd.in_backward():
                return original(*args, **kwargs)
            self._unused_graphs.clear()
            self._ledger.trace.has_run_backward = True
            self._enter("backward")
            result = original(*args, **kwargs)
            with no_function_modes():
                parameters = (parameter for model in list(self._models) for parameter in model.parameters())
                _assign((parameter.grad for parameter in parameters if parameter.is_leaf), Role.GRADIENTS)
            return result

        return run_backward

    def _before_step(self, optimizer: Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        with no_function_modes():
            _assign(parameters, Role.WEIGHTS)
            _assign((parameter.grad for parameter in parameters), Role.GRADIENTS)
        if isinstance(optimizer, torch.optim.LBFGS):
            self._process.cannot_forecast("LBFGS, whose history grows as the values decide")
        self._note_sharding(optimizer)
        self._enter("optimizer step")

    def _note_sharding(self, optimizer: Optimizer) -> None:
        """Note whether the optimizers step a shard: fewer elements than the models have, in a copy or by an owner."""
        local = _local_optimizer(optimizer)
        self._stepped |= _trainable_sizes(tensor for group in local.param_groups for tensor in group["params"])
        is_indirect = local is not optimizer or not self._stepped.keys() <= self._trainable.keys()
        self._ledger.trace.has_sharded_optimizer = (
            is_indirect
            and self._ledger.trace.world_size > 1
            and sum(self._stepped.values()) < sum(self._trainable.values())
        )

    def _after_step(self, optimizer: Optimizer) -> None:
        for holder in (optimizer, _local_optimizer(optimizer)):
            for state in getattr(holder, "state", {}).values():
                _assign(trees.tensors(state, OUTPUT).values(), Role.OPTIMIZER_STATE)
        self._ledger.mark(Mark("other", self._ledger.now.step + 1, "step end", bounded=self._bounded_lists(None)))

    def _bounded_lists(self, loop: Loop | None) -> Bounded | None:
        with self._process.session.guarded("the lists that collect tensors"):
            return self._containers.look(loop, self._ledger.now.step)
        return None

    def _note_kept_graphs(self) -> None:
        self._ledger.trace.kept_graphs += self._unused_graphs
        self._unused_graphs.clear()

    def began(self, loader_pass: LoaderPass) -> None:
        self._note_kept_graphs()
        self._loops[loader_pass] = Loop(frames.here(), loader_pass.length)

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        loop, trace = self._loops[loader_pass], self._ledger.trace
        try:
            batch = load()
        except StopIteration:
            if 0 < len(trace.input_shapes.get(loop, ())) < trace.batches[loop]:  # accelerate loads one batch ahead
                self._new_batch_of = loop
            raise
        self._new_batch_of = loop
        trace.batches[loop] += 1
        return batch

    def _note_optimizer(self, *args: Any, **kwargs: Any) -> None:
        self._ledger.trace.has_optimizer = True
