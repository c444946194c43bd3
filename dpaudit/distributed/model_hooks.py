"""Finds a rank's models, and tells each one's observer of its calls."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core import frames, naming
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import ddp as private_ddp
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.core.unwrapping import PARALLEL_WRAPPERS
from dpaudit.distributed import bypasses, sharded, unwrapped
from dpaudit.distributed.collective_log import CollectiveLogs
from dpaudit.distributed.ddp import DdpObserver
from dpaudit.distributed.loader_log import PassLogs
from dpaudit.distributed.models import ModelObserver
from dpaudit.observe.model_calls import observing_model_calls
from dpaudit.observe.state_loads import StateLoad, observing_state_loads
from dpaudit.observe.uses import Guard
from dpaudit.report import wording

__tracebackhide__ = True

MAX_MODELS = 16


class ModelHooks:
    """Keeps a ModelObserver for each model, and calls it around each forward.

    DDP has methods to patch. Without DDP, a model is the outermost module of a call, or FSDP's root around that.
    """

    def __init__(
        self,
        wanted: Callable[[Any], bool],
        called: Callable[[Any], None],
        logs: CollectiveLogs,
        passes: PassLogs,
        guarded: Guard,
    ) -> None:
        self.observers: list[ModelObserver] = []
        self.current: ModelObserver | None = None  # the one that was called last
        self.thread = threading.get_ident()
        self.overflowed = False
        self._wanted, self._called = wanted, called
        self._logs, self._passes, self._guarded = logs, passes, guarded
        self._by_wrapper: weakref.WeakKeyDictionary[Any, DdpObserver | None] = weakref.WeakKeyDictionary()
        self._by_module: Any = WeakIdKeyDictionary()
        self._module_calls = ExitStack()
        self._enter, self._leave = guarded(self._entering), guarded(lambda known, *call: known.after_forward(*call))

    @property
    def wants_all(self) -> bool:
        """Whether some session wants every model, and not only the ones it wrapped."""
        return self._wanted(self)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patch DDP and nn.Module while the block lasts."""
        loads = observing_state_loads(self._guarded(self._loaded_state))
        with patched(self._patches()), loads, self._module_calls:
            if self.wants_all:
                self._module_calls.enter_context(observing_model_calls(self._enter_module, self._leave_module))
            yield

    def observer_of(self, ddp: DistributedDataParallel, is_new: bool = False) -> DdpObserver | None:
        """Return a DDP wrapper's observer, made at first sight; None if the model is not to be audited."""
        if ddp not in self._by_wrapper and self._wanted(ddp):
            self._by_wrapper[ddp] = None
            self.observers[:] = [known for known in self.observers if known.is_model]
            if all(known.facts.kind in ("ddp", "plain") for known in self.observers):
                self._module_calls.close()
            for earlier in self.observers:
                if earlier.module() is ddp.module:  # wrapped anew
                    earlier.close()
                    earlier.module = lambda: None
            if name := self._name_for(ddp.module, is_new):
                observer = self._by_wrapper[ddp] = DdpObserver(ddp, name, self._logs, self._passes, self._guarded)
                self.observers.append(observer)
                weakref.finalize(ddp.module, self._guarded(self._freed), observer).atexit = False
        return self._by_wrapper.get(ddp)

    def _freed(self, observer: DdpObserver) -> None:
        """Let go of a model that is gone. Only the script's thread may wait for the GPU to sketch its last weights."""
        if threading.get_ident() == self.thread and sys.exc_info()[1] is None:
            observer.conclude()
        observer.close()

    def _name_for(self, module: nn.Module, is_being_wrapped: bool = False) -> str | None:
        """Return a name that no other model has, or None if there is no room for another model."""
        self.overflowed |= (is_full := len(self.observers) >= MAX_MODELS)
        taken = {known.name for known in self.observers}
        return None if is_full else naming.name_for(module, taken, is_being_wrapped=is_being_wrapped)

    def _enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Start a call outside any model, and return whether this module is one. DDP's own hooks report its calls."""
        self._enter(module, args, kwargs)
        return self._by_module.get(module) is not None or isinstance(module, PARALLEL_WRAPPERS)

    def _leave_module(self, module: nn.Module, output: Any, returned: bool) -> None:
        if observer := self._by_module.get(module):
            self._leave(observer, module, output)
            if returned and observer.is_model:
                self._called(module)  # may end the run

    def _entering(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Find or make the observer of a module outside DDP, and tell it that a forward begins."""
        known = self._by_module.get(module)
        is_untrained = known and not known.is_model and torch.is_grad_enabled()
        if is_untrained and any(map(private_dtensor.is_sharded, module.parameters())):
            self.observers.remove(self._by_module.pop(module))  # it was tried out before it was sharded
        if module not in self._by_module:
            self._by_module[module] = None  # also if the look at it fails
            model = bypasses.model_around(module)
            observer = self._by_module.get(model) or self._new_observer(model)
            self._by_module[module] = self._by_module[model] = observer
        if observer := self._by_module[module]:
            self.current, self.thread = observer, threading.get_ident()
            observer.before_forward(module, args, kwargs)

    def _new_observer(self, model: nn.Module) -> ModelObserver | None:
        """Return an observer for a sharded or unwrapped model, or None if the module is neither."""
        if any(isinstance(part, PARALLEL_WRAPPERS) for part in model.modules()):
            return None
        facts = sharded.facts_of(model) or unwrapped.facts_of(model)
        if facts is None or (name := self._name_for(model)) is None:
            return None
        observer_class = sharded.ShardedObserver if facts.kind == "sharded" else unwrapped.UnwrappedObserver
        self.observers.append(observer := observer_class(model, replace(facts, name=name), self._passes, self._guarded))
        return observer

    def _around(self, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None) -> Any:
        """Return ``notifying`` for listeners that must not fail the job."""
        return notifying(before and self._guarded(before), after and self._guarded(after))

    def _patches(self) -> Iterator[Patch]:
        around, ddp = self._around, DistributedDataParallel
        yield Patch(ddp, "__init__", around(after=lambda _, wrapper, *args, **kwargs: self.observer_of(wrapper, True)))
        yield Patch(ddp, "no_sync", around(self._no_sync))
        yield Patch(*private_ddp.VERIFY_PARAMETERS, around(self._verifying))
        yield Patch(*private_ddp.BEFORE_FORWARD, around(self._before_forward))
        yield Patch(*private_ddp.AFTER_FORWARD, self._ending_forward)
        yield Patch(*private_ddp.BROADCAST_BUFFERS, around(self._broadcasting))
        yield Patch(*private_ddp.SHADOW_REDUCTION, around(self._shadowing))

    def _ending_forward(self, original: Any) -> Any:
        """Wrap the end of DDP's forward. Unlike the other listeners, ``called`` may raise into the script."""
        note = self._guarded(self._after_forward)

        @wraps(original)
        @private_dynamo.never_compiled
        def observed(ddp: DistributedDataParallel, output: Any) -> Any:
            result = original(ddp, output)
            note(ddp, result)
            if self._by_wrapper.get(ddp):
                self._called(ddp)  # may end the run
            return result

        return observed

    def _no_sync(self, ddp: DistributedDataParallel) -> None:
        if observer := self.observer_of(ddp):
            observer.no_sync_at = frames.current_site()

    def _verifying(self, process_group: Any, parameters: list[torch.Tensor], *_: Any, **__: Any) -> None:
        """Log the collective by which DDP's constructor compares the ranks' parameter shapes."""
        shapes = [tuple(parameter.shape) for parameter in parameters]
        values = sum(parameter.numel() for parameter in parameters)
        text = f"the construction of DDP, with {wording.count(len(shapes), 'parameter')} of {values} values"
        group = self._logs.register(process_group)
        self._logs.add(group, "upkeep", "construction", str(hash(tuple(shapes))), text, frames.sites(sys._getframe()))

    def _before_forward(self, ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        self.thread = threading.get_ident()
        if observer := self.observer_of(ddp):
            self.current = observer
            observer.before_forward(ddp, args, kwargs)

    def _after_forward(self, ddp: DistributedDataParallel, output: Any) -> None:
        if observer := self.observer_of(ddp):
            observer.after_forward(ddp, output)

    def _shadowing(self, ddp: DistributedDataParallel) -> None:
        if observer := self.observer_of(ddp):
            observer.shadowed()

    def _broadcasting(self, ddp: DistributedDataParallel, buffers: list[torch.Tensor], *_: Any, **__: Any) -> None:
        """Log DDP's broadcast of rank 0's buffers."""
        if observer := self.observer_of(ddp):
            values = sum(buffer.numel() for buffer in buffers)
            text = f"the forward of {observer.name}, which broadcasts its buffers ({wording.count(values, 'value')})"
            observer.note("step" if torch.is_grad_enabled() else "upkeep", "buffers", text, values)

    def _loaded_state(self, load: StateLoad) -> None:
        """Note the line that loaded a state dict into a model's parameters, as a possible cause of drift."""
        loaded = set(map(id, load.module.parameters()))
        for observer in self.observers:
            if any(id(parameter.trained_as) in loaded for parameter in observer.trainable()):
                observer.facts = replace(observer.facts, loaded_at=frames.here())
