"""Everything that is observed on one rank, and the places in torch where it is observed."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer

from dpaudit.core import frames, guard
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import common
from dpaudit.core.torch_private import distributed as private
from dpaudit.distributed import gathers
from dpaudit.distributed.collective_log import CollectiveLogs, group_of
from dpaudit.distributed.ddp import MOST_NAMES, DdpObserver, Guard
from dpaudit.distributed.evidence import Model, Named, Rank, line
from dpaudit.distributed.loss_log import LossLog
from dpaudit.distributed.pass_log import PassLogs
from dpaudit.distributed.weight_log import WeightLog
from dpaudit.observe import creation
from dpaudit.observe.collectives import CollectiveCall, observing_collectives
from dpaudit.observe.loaders import LoaderListener, LoaderPass, observing_loaders
from dpaudit.observe.losses import LossCall, observing_batch_norm, observing_losses
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.report import wording
from dpaudit.report.records import NotChecked

MOST_MODELS = 16


class _Trainee:
    """What one optimizer trains."""

    def __init__(self, optimizer: Optimizer, observers: list[DdpObserver]) -> None:
        self.size = _size(optimizer), len(observers)
        named = {
            f"param_groups[{group}]['params'][{at}]": parameter
            for group, settings in enumerate(optimizer.param_groups)
            for at, parameter in enumerate(settings["params"])
        }
        trained = set(map(id, named.values()))
        modules = [(observer, module) for observer in observers if (module := observer.module()) is not None]
        owned = {observer: set(map(id, module.parameters())) for observer, module in modules}
        self.observers = [observer for observer, parameters in owned.items() if parameters & trained]
        self.sharded = any(map(private.is_sharded, named.values()))
        wrapped = set().union(*owned.values())
        self.loose = {name: value for name, value in named.items() if id(value) not in wrapped and value.requires_grad}
        self.name = f"the parameters outside DDP of the optimizer at {line(frames.here())}"


def _size(optimizer: Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


class _Reader(LoaderListener):
    def __init__(self, passes: PassLogs, guarded: Guard) -> None:
        self._began, self._drew, self._delivered = (
            guarded(passes.began),
            guarded(passes.drew),
            guarded(passes.delivered),
        )

    def began(self, loader_pass: LoaderPass) -> None:
        self._began(loader_pass)

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        self._drew(loader_pass, indices)
        return indices

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        self._delivered(loader_pass, batch := load())
        return batch


class Recorder:
    def __init__(
        self,
        wanted: Callable[[DistributedDataParallel], bool],
        called: Callable[[DistributedDataParallel], None],
        publish: Callable[[bool], None],
    ) -> None:
        """``called`` runs after each forward of a ``wanted`` model, and ``publish`` before an unusual collective."""
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.thread = threading.get_ident()
        self.events = 0  # grows while the rank makes progress
        self._wanted, self._called = wanted, called
        self._process = os.getpid()
        self._passes = PassLogs()
        self._logs = CollectiveLogs(self._passes.positions, publish)
        self._losses = LossLog(self._guarded)
        self._gathers = gathers.Gathers(self._guarded)
        self._observers: list[DdpObserver] = []
        self._by_wrapper: weakref.WeakKeyDictionary[Any, DdpObserver | None] = weakref.WeakKeyDictionary()
        self._current: DdpObserver | None = None  # the one that was called last
        self._trainees: weakref.WeakKeyDictionary[Optimizer, _Trainee] = weakref.WeakKeyDictionary()
        self._loose: dict[str, tuple[Model, WeightLog]] = {}
        self._skips: dict[NotChecked, None] = {}
        self._undo = ExitStack()
        for observing in (
            patched(self._patches(), self._failed),
            observing_loaders(_Reader(self._passes, self._guarded)),
            observing_losses(self._guarded(self._loss)),
            observing_batch_norm(self._guarded(self._batch_norm)),
            observing_optimizers(self._guarded(self._before_step), self._guarded(self._after_step)),
            observing_collectives(self._guarded(self._collective)),
        ):
            with guard.guarded(f"part of rank {self.rank}'s run", self._skips.setdefault):
                self._undo.enter_context(observing)

    def close(self, sound: bool) -> None:
        self._undo.close()
        self._gathers.release()
        for observer in self._observers:
            self._guarded(observer.check_reduction)(certain=sound)
            observer.close()

    def evidence(self) -> Rank:
        """May be called from any thread, and then raises RuntimeError now and then."""
        observers = list(self._observers)
        skips = list(self._skips)
        if self._passes.overflowed or self._logs.overflowed:
            skips.append(NotChecked("further loaders or process groups", "a rank records a bounded number"))
        return Rank(
            self.rank,
            self.world,
            last_group=self._logs.last_group,
            logs=self._logs.evidence(),
            passes=self._passes.evidence(),
            models=(
                *(observer.evidence() for observer in observers),
                *(replace(model, weights=log.evidence()) for model, log in list(self._loose.values())),
            ),
            losses=self._losses.evidence(),
            gathers=self._gathers.evidence(),
            calls=tuple(call for observer in observers for call in observer.calls.evidence()),
            not_checked=tuple(skips),
        )

    def observer_of(self, ddp: DistributedDataParallel) -> DdpObserver | None:
        if ddp not in self._by_wrapper and self._wanted(ddp):
            self._by_wrapper[ddp] = None
            if len(self._observers) >= MOST_MODELS:
                self._skip("further DDP models", f"a job's first {MOST_MODELS} are audited")
                return None
            for earlier in self._observers:
                if earlier.module() is ddp.module:  # wrapped anew
                    earlier.close()
                    earlier.module = lambda: None  # type: ignore[assignment]
            kind = type(ddp.module).__name__
            twins = sum(known.name.partition("#")[0] == kind for known in self._observers)
            observer = DdpObserver(
                ddp, f"{kind}#{twins + 1}" if twins else kind, self._logs, self._passes, self._guarded
            )
            self._by_wrapper[ddp] = observer
            self._observers.append(observer)
            weakref.finalize(ddp.module, observer.close)
            if observer.sharded:
                self._skip(
                    f"rank-drift in {observer.name}", "its layers are tensor-parallel, so ranks differ by design"
                )
        return self._by_wrapper.get(ddp)

    def _skip(self, what: str, reason: str) -> None:
        if len(self._skips) < 32:
            self._skips[NotChecked(what, reason)] = None

    def _failed(self, error: Exception) -> None:
        if len(self._skips) < 64:
            self._skips[guard.failure(f"part of rank {self.rank}'s run", error)] = None

    def _guarded(self, listener: Callable[..., Any]) -> Callable[..., None]:
        """A listener that cannot fail the job, is not compiled, and does nothing in a forked worker."""

        def guarded(*args: Any, **kwargs: Any) -> None:
            if os.getpid() == self._process:
                self.events += 1
                try:
                    listener(*args, **kwargs)
                except Exception as error:
                    self._failed(error)

        return private.never_compiled(guarded)

    def _around(self, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None) -> Any:
        """A replacement that passes a call's arguments to ``before``, and its result and arguments to ``after``."""
        first, last = before and self._guarded(before), after and self._guarded(after)

        def replacement(original: Any) -> Any:
            @wraps(original)
            def observed(*args: Any, **kwargs: Any) -> Any:
                if first:
                    first(*args, **kwargs)
                result = original(*args, **kwargs)
                if last:
                    last(result, *args, **kwargs)
                return result

            return observed

        return replacement

    def _patches(self) -> Iterator[Patch]:
        around, ddp = self._around, DistributedDataParallel
        yield Patch(ddp, "__init__", around(after=lambda _, wrapper, *args, **kwargs: self.observer_of(wrapper)))
        yield Patch(ddp, "no_sync", around(self._no_sync))
        yield Patch(*private.VERIFY_PARAMETERS, around(self._verifying))
        yield Patch(*private.BEFORE_FORWARD, around(self._before_forward))
        yield Patch(*private.AFTER_FORWARD, self._ending_forward)
        yield Patch(*private.BROADCAST_BUFFERS, around(self._broadcasting))
        yield Patch(*private.SHADOW_REDUCTION, around(self._shadowing))
        yield Patch(nn.Module, "load_state_dict", around(self._loading_state))

    def _ending_forward(self, original: Any) -> Any:
        note = self._guarded(self._after_forward)

        @wraps(original)
        @private.never_compiled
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
        shapes = [tuple(parameter.shape) for parameter in parameters]
        values = sum(parameter.numel() for parameter in parameters)
        text = f"the construction of DDP, with {wording.count(len(shapes), 'parameter')} of {values} values"
        group = group_of(process_group)
        self._logs.add(group, "upkeep", "construction", str(hash(tuple(shapes))), text, frames.sites(sys._getframe()))

    def _before_forward(self, ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        self.thread = threading.get_ident()
        if observer := self.observer_of(ddp):
            self._current = observer
            observer.before_forward(ddp, args, kwargs)

    def _after_forward(self, ddp: DistributedDataParallel, output: Any) -> None:
        if observer := self.observer_of(ddp):
            observer.after_forward(ddp, output)

    def _shadowing(self, ddp: DistributedDataParallel) -> None:
        if observer := self.observer_of(ddp):
            observer.shadowed()

    def _broadcasting(self, ddp: DistributedDataParallel, buffers: list[torch.Tensor], *_: Any, **__: Any) -> None:
        if observer := self.observer_of(ddp):
            values = sum(buffer.numel() for buffer in buffers)
            text = f"the forward of {observer.name}, which broadcasts its buffers ({wording.count(values, 'value')})"
            observer.note("step" if torch.is_grad_enabled() else "upkeep", "buffers", text, values)

    def _collective(self, call: CollectiveCall) -> None:
        if call.by_ddp:
            return
        if not common.in_backward():
            for observer in self._observers:
                observer.collective(call)
            if not (self._current and self._current.in_forward):
                self._passes.pooled(call)
        self._gathers.made(call, training=bool(self._current and self._current.awaits_backward))
        self._logs.add_call(call, frames.stack_of(self.thread if common.in_backward() else threading.get_ident()))

    def _loss(self, call: LossCall) -> None:
        if self._current and self._current.studied and call.result.requires_grad:
            self._losses.computed(self._current, call, any(log.short_batch for log in self._passes.feeding()))

    def _batch_norm(self, shape: torch.Size) -> None:
        if self._current and self._current.studied and self._current.in_forward:
            self._current.normalised(shape)

    def _loading_state(self, module: nn.Module, *_: Any, **__: Any) -> None:
        loaded = set(map(id, module.parameters()))
        for observer in self._observers:
            if any(id(parameter) in loaded for _, parameter in observer.trainable()):
                observer.facts = replace(observer.facts, loaded_at=frames.here())

    def _before_step(self, optimizer: Optimizer) -> None:
        self._gathers.release()
        self._passes.stepped()
        trainee = self._trainees.get(optimizer)
        if trainee is None or trainee.size != (_size(optimizer), len(self._observers)):
            trainee = self._trainees[optimizer] = _Trainee(optimizer, self._observers)
            if trainee.sharded:
                self._skip(
                    "an FSDP or tensor-parallel model", "its ranks hold different parts of the weights by design"
                )
            elif not self._observers:
                self._skip(
                    f"the model trained at {line(frames.here())}", "it is not wrapped in DistributedDataParallel"
                )
        for observer in trainee.observers:
            observer.before_step(optimizer)
        data_parallel = [observer for observer in self._observers if len(observer.group.ranks) == self.world]
        if trainee.loose and data_parallel and not trainee.sharded:
            self._sketch_loose(trainee, optimizer)

    def _after_step(self, optimizer: Optimizer) -> None:
        for observer in self._observers:
            observer.after_step(optimizer)

    def _sketch_loose(self, trainee: _Trainee, optimizer: Optimizer) -> None:
        if trainee.name not in self._loose and len(self._loose) < MOST_MODELS:
            named = [
                Named(name, creation.created_at(value)) for name, value in list(trainee.loose.items())[:MOST_NAMES]
            ]
            model = Model(
                trainee.name, tuple(range(self.world)), wrapped=False, stepped_at=frames.here(), unmanaged=tuple(named)
            )
            self._loose[trainee.name] = model, WeightLog()
        if trainee.name in self._loose:
            log = self._loose[trainee.name][1]
            if log.before_step(syncs := log.steps + 1) is not None:
                log.add(trainee.loose.items(), syncs, 0, optimizer)
