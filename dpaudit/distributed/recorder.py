"""Everything that is observed on one rank, and the places in torch where it is observed."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dpaudit.core import frames, guard
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import common
from dpaudit.core.torch_private import distributed as private
from dpaudit.distributed import gathers
from dpaudit.distributed.ddp import MOST_NAMES, DdpObserver
from dpaudit.distributed.evidence import Model, Named, Rank, line
from dpaudit.observe import collectives, creation, optimizers
from dpaudit.observe.loaders import Loaders
from dpaudit.observe.losses import Losses
from dpaudit.report import wording
from dpaudit.report.records import NotChecked

MOST_MODELS = 16

Observer = Callable[..., None]


class _Trainee:
    """What one optimizer trains."""

    def __init__(self, optimizer: Optimizer, replicas: list[DdpObserver]) -> None:
        self.size = _size(optimizer), len(replicas)
        named = {
            f"param_groups[{group}]['params'][{at}]": parameter
            for group, settings in enumerate(optimizer.param_groups)
            for at, parameter in enumerate(settings["params"])
        }
        trained = set(map(id, named.values()))
        modules = [(replica, module) for replica in replicas if (module := replica.module()) is not None]
        owned = {replica: set(map(id, module.parameters())) for replica, module in modules}
        self.replicas = [replica for replica, parameters in owned.items() if parameters & trained]
        self.sharded = any(map(private.is_sharded, named.values()))
        wrapped = set().union(*owned.values())
        self.loose = {name: value for name, value in named.items() if id(value) not in wrapped and value.requires_grad}
        self.name = f"the parameters outside DDP of the optimizer at {line(frames.here())}"


def _size(optimizer: Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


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
        self._loaders = Loaders()
        self._logs = collectives.CollectiveLogs(self._loaders.positions, publish)
        self._losses = Losses(self._shield)
        self._gathers = gathers.Gathers(self._shield)
        self._replicas: list[DdpObserver] = []
        self._by_wrapper: weakref.WeakKeyDictionary[Any, DdpObserver | None] = weakref.WeakKeyDictionary()
        self._current: DdpObserver | None = None  # the one that was called last
        self._trainees: weakref.WeakKeyDictionary[Optimizer, _Trainee] = weakref.WeakKeyDictionary()
        self._loose: dict[str, tuple[Model, optimizers.WeightLog]] = {}
        self._skips: dict[NotChecked, None] = {}
        self._undo = ExitStack()
        self._undo.enter_context(patched(self._patches(), self._failed))
        self._undo.enter_context(register_optimizer_step_pre_hook(self._shield(self._before_step)))
        self._undo.enter_context(register_optimizer_step_post_hook(self._shield(self._after_step)))

    def close(self, sound: bool) -> None:
        self._undo.close()
        gathers.release()
        for replica in self._replicas:
            self._shield(replica.check_reduction)(certain=sound)
            replica.close()

    def evidence(self) -> Rank:
        """May be called from any thread, and then raises RuntimeError now and then."""
        replicas = list(self._replicas)
        skips = list(self._skips)
        if self._loaders.overflowed or self._logs.overflowed:
            skips.append(NotChecked("further loops or process groups", "a rank records a bounded number"))
        return Rank(
            self.rank,
            self.world,
            last_group=self._logs.last_group,
            logs=self._logs.evidence(),
            passes=self._loaders.evidence(),
            models=(
                *(replica.evidence() for replica in replicas),
                *(replace(model, weights=log.evidence()) for model, log in list(self._loose.values())),
            ),
            losses=self._losses.evidence(),
            gathers=self._gathers.evidence(),
            calls=tuple(call for replica in replicas for call in replica.calls.evidence()),
            not_checked=tuple(skips),
        )

    def replica(self, ddp: DistributedDataParallel) -> DdpObserver | None:
        if ddp not in self._by_wrapper and self._wanted(ddp):
            self._by_wrapper[ddp] = None
            if len(self._replicas) >= MOST_MODELS:
                self._skip("further DDP models", f"a job's first {MOST_MODELS} are audited")
                return None
            for earlier in self._replicas:
                if earlier.module() is ddp.module:  # wrapped anew
                    earlier.close()
                    earlier.module = lambda: None  # type: ignore[assignment]
            kind = type(ddp.module).__name__
            twins = sum(known.name.partition("#")[0] == kind for known in self._replicas)
            replica = DdpObserver(
                ddp, f"{kind}#{twins + 1}" if twins else kind, self._logs, self._loaders, self._shield
            )
            self._by_wrapper[ddp] = replica
            self._replicas.append(replica)
            weakref.finalize(ddp.module, replica.close)
            if replica.sharded:
                self._skip(f"rank-drift in {replica.name}", "its layers are tensor-parallel, so ranks differ by design")
        return self._by_wrapper.get(ddp)

    def _skip(self, what: str, reason: str) -> None:
        if len(self._skips) < 32:
            self._skips[NotChecked(what, reason)] = None

    def _failed(self, error: Exception) -> None:
        if len(self._skips) < 64:
            self._skips[guard.failure(f"part of rank {self.rank}'s run", error)] = None

    def _shield(self, observer: Callable[..., Any]) -> Observer:
        """An observer that cannot fail the job, is not compiled, and does nothing in a forked worker."""

        def shielded(*args: Any, **kwargs: Any) -> None:
            if os.getpid() == self._process:
                self.events += 1
                try:
                    observer(*args, **kwargs)
                except Exception as error:
                    self._failed(error)

        return private.never_compiled(shielded)

    def _around(self, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None) -> Any:
        """A replacement that passes a call's arguments to ``before``, and its result and arguments to ``after``."""
        first, last = before and self._shield(before), after and self._shield(after)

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
        yield Patch(ddp, "__init__", around(after=lambda _, wrapper, *args, **kwargs: self.replica(wrapper)))
        yield Patch(ddp, "no_sync", around(self._no_sync))
        yield Patch(*private.VERIFY_PARAMETERS, around(self._verifying))
        yield Patch(*private.BEFORE_FORWARD, around(self._before_forward))
        yield Patch(*private.AFTER_FORWARD, self._ending_forward)
        yield Patch(*private.BROADCAST_BUFFERS, around(self._broadcasting))
        yield Patch(*private.SHADOW_REDUCTION, around(self._shadowing))
        yield Patch(*private.RESET_ITERATOR, around(self._loaders.restarted))
        yield Patch(*private.NEXT_INDEX, around(after=self._loaders.drew))
        yield Patch(private.LoaderIterator, "__next__", self._loading)
        yield Patch(nn.Module, "load_state_dict", around(self._loading_state))
        for method in private.COLLECTIVES:
            yield Patch(dist.ProcessGroup, method, around(partial(self._collective, method)), optional=True)
        for owner, name, function, reduction_at in private.LOSS_KERNELS:
            yield Patch(owner, name, partial(self._kernel, self._shield(partial(self._loss, function, reduction_at))))
        yield Patch(torch, "batch_norm", partial(self._kernel, self._shield(self._batch_norm)))

    def _kernel(self, observer: Observer, original: Any) -> Any:
        @wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling() and self._current and self._current.studied:
                observer(self._current, result, *args)
            return result

        return observed

    def _ending_forward(self, original: Any) -> Any:
        note = self._shield(self._after_forward)

        @wraps(original)
        @private.never_compiled
        def observed(ddp: DistributedDataParallel, output: Any) -> Any:
            result = original(ddp, output)
            note(ddp, result)
            if self._by_wrapper.get(ddp):
                self._called(ddp)  # may end the run
            return result

        return observed

    def _loading(self, original: Any) -> Any:
        begin, exhausted = self._shield(self._loaders.loader_pass), self._shield(self._loaders.exhausted)
        delivered = self._shield(self._loaders.delivered)

        @wraps(original)
        def observed(iterator: Any) -> Any:
            if iterator not in self._loaders:
                begin(iterator)
            try:
                batch = original(iterator)
            except StopIteration:
                exhausted(iterator)
                raise
            delivered(batch, iterator)
            return batch

        return observed

    def _no_sync(self, ddp: DistributedDataParallel) -> None:
        if replica := self.replica(ddp):
            replica.no_sync_at = frames.current_site()

    def _verifying(self, process_group: Any, parameters: list[torch.Tensor], *_: Any, **__: Any) -> None:
        shapes = [tuple(parameter.shape) for parameter in parameters]
        values = sum(parameter.numel() for parameter in parameters)
        text = f"the construction of DDP, with {wording.count(len(shapes), 'parameter')} of {values} values"
        group = collectives.group_of(process_group)
        self._logs.add(group, "upkeep", f"construction {hash(tuple(shapes))}", text, frames.sites(sys._getframe()))

    def _before_forward(self, ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        self.thread = threading.get_ident()
        if replica := self.replica(ddp):
            self._current = replica
            replica.before_forward(ddp, args, kwargs)

    def _after_forward(self, ddp: DistributedDataParallel, output: Any) -> None:
        if replica := self.replica(ddp):
            replica.after_forward(ddp, output)

    def _shadowing(self, ddp: DistributedDataParallel) -> None:
        if replica := self.replica(ddp):
            replica.shadowed()

    def _broadcasting(self, ddp: DistributedDataParallel, buffers: list[torch.Tensor], *_: Any, **__: Any) -> None:
        if replica := self.replica(ddp):
            values = sum(buffer.numel() for buffer in buffers)
            text = f"the forward of {replica.name}, which broadcasts its buffers ({wording.count(values, 'value')})"
            replica.note("step" if torch.is_grad_enabled() else "upkeep", f"buffers {values}", text)

    def _collective(self, method: str, process_group: Any, *args: Any, **kwargs: Any) -> None:
        with common.no_function_modes():
            if (request := collectives.request(method, process_group, args, kwargs)) is None:
                return
            if not common.in_backward():
                for replica in self._replicas:
                    replica.collective(request)
                if not (self._current and self._current.in_forward):
                    self._loaders.pooled(request)
            self._gathers.made(request, training=bool(self._current and self._current.awaits_backward))
        stack = frames.stack_of(self.thread if common.in_backward() else threading.get_ident())
        self._logs.add(request.group, "call", request.terms, request.text, stack)

    def _loss(self, function: str, reduction_at: int, replica: DdpObserver, result: Any, *args: Any) -> None:
        if private.is_plain(result) and result.requires_grad and len(args) > reduction_at and not common.in_backward():
            short = any(loader_pass.short_batch for loader_pass in self._loaders.feeding())
            self._losses.computed(replica, function, args[reduction_at], args, result, short)

    def _batch_norm(self, replica: DdpObserver, result: Any, *args: Any) -> None:
        if replica.in_forward and args[5:6] == (True,) and private.is_plain(result):
            replica.normalised(result.shape)

    def _loading_state(self, module: nn.Module, *_: Any, **__: Any) -> None:
        loaded = set(map(id, module.parameters()))
        for replica in self._replicas:
            if any(id(parameter) in loaded for _, parameter in replica.trainable()):
                replica.facts = replace(replica.facts, loaded_at=frames.here())

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        gathers.release()
        self._loaders.stepped()
        trainee = self._trainees.get(optimizer)
        if trainee is None or trainee.size != (_size(optimizer), len(self._replicas)):
            trainee = self._trainees[optimizer] = _Trainee(optimizer, self._replicas)
            if trainee.sharded:
                self._skip(
                    "an FSDP or tensor-parallel model", "its ranks hold different parts of the weights by design"
                )
            elif not self._replicas:
                self._skip(
                    f"the model trained at {line(frames.here())}", "it is not wrapped in DistributedDataParallel"
                )
        for replica in trainee.replicas:
            replica.before_step(optimizer)
        data_parallel = [replica for replica in self._replicas if len(replica.group[1]) == self.world]
        if trainee.loose and data_parallel and not trainee.sharded:
            self._sketch_loose(trainee, optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for replica in self._replicas:
            replica.after_step(optimizer)

    def _sketch_loose(self, trainee: _Trainee, optimizer: Optimizer) -> None:
        if trainee.name not in self._loose and len(self._loose) < MOST_MODELS:
            named = [
                Named(name, creation.created_at(value)) for name, value in list(trainee.loose.items())[:MOST_NAMES]
            ]
            model = Model(
                trainee.name, tuple(range(self.world)), wrapped=False, stepped_at=frames.here(), unmanaged=tuple(named)
            )
            self._loose[trainee.name] = model, optimizers.WeightLog()
        if trainee.name in self._loose:
            log = self._loose[trainee.name][1]
            if log.before_step(syncs := log.steps + 1) is not None:
                log.add(trainee.loose.items(), syncs, 0, optimizer)
