"""Tells a run of the script's models, optimizers, loaders, draws and reports."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, get_worker_info

from dpaudit.compare.events import draw_facts, metric_sinks, unfused_dropout, weights
from dpaudit.compare.events.batch_data import tensors_of
from dpaudit.compare.events.callbacks import Callbacks
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.operations import Operations
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.core import taps
from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.observe.draws import observing_draws
from dpaudit.observe.loaders import observing_loaders
from dpaudit.observe.model_calls import observing_model_calls
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.observe.state_loads import StateLoad, observing_state_loads
from dpaudit.report.records import Location

__tracebackhide__ = True


class _Watcher:
    def __init__(self, run: Callbacks) -> None:
        self._run, self._operations = run, Operations(run)
        self._scheduled: tuple[int, Location | None, Location | None] = 0, None, None
        self._schedulers: dict[int, Location | None] = {}  # by id, where each took its first step
        self._seeded_at: dict[str, Location | None] = {}
        self._optimizers: WeakKeyDictionary[Optimizer, Location | None] = WeakKeyDictionary()

    def _enter_model(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Return whether this module counts as a model: it has parameters or buffers, and the script calls it."""
        run = self._run
        if run.is_idle or not weights.has_state(module) or not run.start():
            return False
        with run.working():
            run.discover()
            device_types = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            run.rounds_as(*map(torch.get_autocast_dtype, device_types))
            run.entering(module, tensors_of((args, kwargs)))
        run.in_model = True
        return True

    def _leave_model(self, module: nn.Module, output: Any, returned: bool) -> None:
        self._run.in_model = False
        if returned:
            with self._run.working():
                self._run.left(tensors_of(output))

    def _state_loaded(self, load: StateLoad) -> None:
        if load.error is None:
            self._run.loaded_state(load.keys)

    def _optimizer_made(self, method: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        method(*args, **kwargs)
        if self._run.start():
            self._optimizers[optimizer] = here()

    def _before_step(self, optimizer: Optimizer) -> None:
        run, facts = self._run, self._run.facts
        if run.start():
            with run.working():
                run.discover()
                with private_modes.no_function_modes():
                    run.rounds_as(*{one.dtype for group in optimizer.param_groups for one in group["params"]})
                    run.on_gpu |= any(one.is_cuda for one in optimizer.param_groups[0]["params"][:1])
                facts.rounding, facts.optimizer_at = run.rounding, self._optimizers.get(optimizer)
                facts.scheduler_steps, facts.scheduled_at, facts.scheduler_at = self._scheduled
                facts.seeded_at = dict(self._seeded_at)
                run.before_step(optimizer)
            run.thread.is_stepping = True

    def _after_step(self, optimizer: Optimizer) -> None:
        run = self._run
        if run.thread.is_stepping and not run.is_idle:
            with run.working():
                run.after_step(optimizer)
            run.facts = StepFacts()
            self._operations.stepped()
        run.thread.is_stepping = False

    def _schedule(self, result: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        self._scheduled = self._scheduled[0] + 1, here(), self._schedulers.setdefault(id(scheduler), here())

    def _scaled(self, result: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        self._operations.scale = scaler.get_scale()

    def _unscale(self, method: Any, scaler: GradScaler, args: Any, kwargs: Any) -> Any:
        run, optimizer = self._run, args[0] if args else kwargs["optimizer"]
        if scaler.is_enabled() and not run.is_idle:
            with run.working():
                run.unscaling(weights.gradients(run.models.trained(optimizer, {})))
        return method(*args, **kwargs)

    def _draw(self, name: str, draw: Callable[[], Tensor]) -> Tensor:
        run = self._run
        if run.is_idle or not run.started:
            return draw()
        with run.unwatched():  # it may be made of other draws
            result = draw()
        if draw_facts.is_for_the_step(name, result):
            with run.working():
                run.drawn(name, result, draw)
        return result

    def _fused_draw(self, name: str, arguments: dict[str, Any]) -> Any:
        if name == "native_dropout" and arguments["train"] is not False:
            return unfused_dropout.dropout(arguments["input"], arguments["p"])
        if name != "native_dropout" and not self._run.is_idle:
            self._run.unseen_draw()
        return None

    def _batch_norm(self, original: Any) -> Any:
        run = self._run

        def batch_norm(*args: Any, **kwargs: Any) -> Any:
            chunks: list[Tensor | None] = []
            if args[5:6] == (True,) and run.started and not run.is_idle:
                with run.working():
                    chunks = run.normalising(args[0])
            return draw_facts.normalise_by_chunk(original, chunks, *args) if chunks else original(*args, **kwargs)

        return batch_norm

    def _length(self, method: Any, loader: DataLoader[Any], args: Any, kwargs: Any) -> int:
        run, length = self._run, method()
        if not run.is_idle and get_worker_info() is None:
            with run.working():
                return run.measured(loader, length)
        return length

    def _reporting(self, values: Callable[..., list[Any]]) -> Callable[[Any], Any]:
        def report(result: Any, /, *args: Any, **kwargs: Any) -> None:
            if self._run.started and threading.current_thread() is threading.main_thread():
                self._run.reported(values(*args, **kwargs))

        return self._run.after(report)

    def _patches(self) -> Iterator[Patch]:
        run, after = self._run, self._run.after
        made = after(lambda _, module, /, *args, **kwargs: run.models.made(module))
        yield from (Patch(nn.Module, name, made) for name in ("__init__", "__setstate__"))
        yield Patch(DataLoader, "__init__", after(lambda _, loader, /, *args, **__: run.datasets.name(loader)))
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            yield Patch(kind, "step", after(self._schedule))
        yield Patch(random, "seed", after(lambda *_, **__: self._seeded_at.update(random=here())))
        yield Patch(np.random, "seed", after(lambda *_, **__: self._seeded_at.update(numpy=here())))
        yield Patch(GradScaler, "scale", after(self._scaled))
        yield Patch(torch, "batch_norm", self._batch_norm)

    def blocks(self) -> Iterator[Any]:
        yield patched(self._patches())
        yield patched_on_import((module, name, self._reporting(values)) for module, name, values in metric_sinks.SINKS)
        deferring = self._run.after(lambda _, module, /, name, *args, **kwargs: self._run.deferred(name))
        yield patched_on_import((module, name, deferring) for module, name in metric_sinks.DEFERRED)
        yield observing_model_calls(self._enter_model, self._leave_model)
        yield observing_state_loads(self._run.guarded(self._state_loaded))
        yield taps.tap(DataLoader, "__len__", self._length)
        yield taps.tap(Optimizer, "__init__", self._optimizer_made)
        yield taps.tap(GradScaler, "unscale_", self._unscale)
        yield observing_loaders(self._run)
        yield observing_optimizers(self._before_step, self._after_step, await_closure=True)
        yield observing_draws(self._draw, self._fused_draw)
        yield unfused_dropout.layers()
        yield self._operations


@contextmanager
def watching(run: Callbacks) -> Iterator[None]:
    with ExitStack() as stack:
        for block in _Watcher(run).blocks():
            stack.enter_context(block)
        yield
