"""Hooks the script's models, optimizers, schedulers, loaders, draws and reports, and calls the ``Callbacks``."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, get_worker_info

from dpaudit.compare.events import clocks, draw_facts, metric_sinks, scalers, unfused_dropout, weights
from dpaudit.compare.events.batch_data import tensors_of
from dpaudit.compare.events.callbacks import Callbacks
from dpaudit.compare.events.lines import calling_owner, here
from dpaudit.compare.events.operations import Operations
from dpaudit.compare.events.reported_numbers import ReportedNumber
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.core import frames, taps, widening
from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private import deepspeed as private_deepspeed
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.observe.collectives import CollectiveCall, observing_collectives
from dpaudit.observe.draws import observing_draws
from dpaudit.observe.loaders import observing_lengths, observing_loaders
from dpaudit.observe.model_calls import observing_model_calls
from dpaudit.observe.optimizers import StepParts, observing_optimizers, skips_step
from dpaudit.observe.state_loads import StateLoad, observing_state_loads
from dpaudit.report.records import Location

__tracebackhide__ = True


class _Hooks:
    """The patches and observers of one process, and what they remember from step to step."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks, self._operations = callbacks, Operations(callbacks)
        # The number of scheduler steps, the line of the latest, and the line of that scheduler's first.
        self._scheduled: tuple[int, Location | None, Location | None] = 0, None, None
        self._schedulers: dict[int, Location | None] = {}  # by id, where each took its first step
        self._durations = clocks.Durations()
        self._parts, self._last_facts = StepParts(), StepFacts()
        self._seeded_at: dict[str, Location | None] = {}
        self._optimizers: WeakKeyDictionary[Optimizer, Location | None] = WeakKeyDictionary()

    def _enter_model(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Return whether this module counts as a model: it has parameters or buffers, and the script calls it."""
        callbacks = self._callbacks
        if callbacks.is_idle or not weights.has_state(module) or not callbacks.start():
            return False
        with callbacks.working():
            callbacks.discover()
            device_types = () if widening.is_on() else filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            callbacks.note_dtypes(*map(torch.get_autocast_dtype, device_types))
            callbacks.on_model_call(module, tensors_of((args, kwargs)))
        callbacks.in_model = True
        return True

    def _leave_model(self, module: nn.Module, output: Any, returned: bool) -> None:
        self._callbacks.in_model = False
        if returned:
            with self._callbacks.working():
                self._operations.model_returned(outputs := tensors_of(output))
                self._callbacks.on_model_return(outputs)

    def _state_loaded(self, load: StateLoad) -> None:
        if load.error is None:
            self._callbacks.on_state_loaded(load.keys)

    def _optimizer_made(self, method: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        method(*args, **kwargs)
        if self._callbacks.start():
            self._optimizers[optimizer] = here()
            self._callbacks.on_optimizer_made()

    def _before_step(self, optimizer: Optimizer) -> None:
        """Complete this step's facts, and call ``before_step``."""
        callbacks, facts = self._callbacks, self._callbacks.facts
        if not skips_step(optimizer) and callbacks.start():
            with callbacks.working():
                callbacks.discover()
                with private_modes.no_function_modes():
                    callbacks.note_dtypes(
                        *{parameter.dtype for group in optimizer.param_groups for parameter in group["params"]}
                    )
                    callbacks.on_gpu |= any(parameter.is_cuda for parameter in optimizer.param_groups[0]["params"][:1])
                if self._parts.continues(optimizer) and facts.backward_at is None:
                    facts = callbacks.facts = replace(self._last_facts, continues=True)
                facts.rounding, facts.optimizer_at = callbacks.rounding, self._optimizers.get(optimizer)
                facts.scheduler_steps, facts.scheduled_at, facts.scheduler_at = self._scheduled
                rate = getattr(optimizer, "defaults", {}).get("lr")
                facts.given_rate = rate if isinstance(rate, float) else 0.0
                facts.seeded_at = dict(self._seeded_at)
                callbacks.before_step(optimizer)
            callbacks.thread.is_stepping = True

    def _after_step(self, optimizer: Optimizer) -> None:
        callbacks = self._callbacks
        if callbacks.thread.is_stepping and not callbacks.is_idle:
            with callbacks.working():
                callbacks.after_step(optimizer)
            self._last_facts, callbacks.facts = callbacks.facts, StepFacts()
            self._operations.stepped()
        callbacks.thread.is_stepping = False

    def _collective(self, call: CollectiveCall) -> None:
        if self._callbacks.thread.is_stepping and "reduce" in call.operation:
            facts = self._callbacks.facts
            facts.reduction_in_step = facts.reduction_in_step or call.reduction or "SUM"

    def _schedule(self, result: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        self._scheduled = self._scheduled[0] + 1, here(), self._schedulers.setdefault(id(scheduler), here())

    def _scaled(self, result: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        self._operations.scale = scaler.get_scale()

    def _overflow_check(self, original: Any) -> Any:
        callbacks = self._callbacks

        def has_overflow(*args: Any, **kwargs: Any) -> bool:
            overflows = bool(original(*args, **kwargs))
            if not callbacks.is_idle:
                with callbacks.working():
                    return callbacks.on_overflow_check(overflows)
            return overflows

        return has_overflow

    def _draw(self, name: str, draw: Callable[[], Tensor]) -> Tensor:
        callbacks = self._callbacks
        if callbacks.is_idle or not callbacks.started:
            return draw()
        with callbacks.unwatched():  # it may be made of other draws
            result = draw()
        if draw_facts.is_replayed(name, result):
            with callbacks.working():
                callbacks.on_draw(name, result, draw)
        return result

    def _fused_draw(self, name: str, arguments: dict[str, Any]) -> Any:
        """Return a replacement for fused dropout's result, or None to let the kernel run."""
        if name == "native_dropout" and arguments["train"] is not False:
            return unfused_dropout.dropout(arguments["input"], arguments["p"])
        if name != "native_dropout" and not self._callbacks.is_idle:
            self._callbacks.on_unseen_draw()
        return None

    def _batch_norm(self, original: Any) -> Any:
        callbacks = self._callbacks

        def batch_norm(*args: Any, **kwargs: Any) -> Any:
            chunks: list[Tensor | None] = []
            if args[5:6] == (True,) and callbacks.started and not callbacks.is_idle:
                with callbacks.working():
                    chunks = callbacks.on_batch_norm(args[0])
            return draw_facts.normalise_by_chunk(original, chunks, *args) if chunks else original(*args, **kwargs)

        return batch_norm

    def _as_operation(self, collective: Any) -> Any:
        return lambda *args, **kwargs: self._operations.__torch_function__(collective, (), args, kwargs)

    def _length(self, loader: DataLoader[Any], length: int) -> int:
        callbacks = self._callbacks
        if not callbacks.is_idle and get_worker_info() is None:
            with callbacks.working():
                return callbacks.on_loader_length(loader, length)
        return length

    def _saved(self, *args: Any, **kwargs: Any) -> None:
        if calling_owner() != frames.TORCH:  # which calls `torch.save` for each tensor that is pickled
            self._callbacks.on_checkpoint_saved()

    def _report(self, numbers: Iterator[ReportedNumber], tensors: list[Tensor]) -> None:
        if self._callbacks.started:
            self._callbacks.on_report(here(), map(self._with_timing_marked, numbers), tensors)

    def _with_timing_marked(self, number: ReportedNumber) -> ReportedNumber:
        is_timing = not number.is_whole and self._durations.give(number.value, number.last_digit)
        return number._replace(is_timing=is_timing)

    def _patches(self) -> Iterator[Patch]:
        callbacks, after = self._callbacks, self._callbacks.after
        made = after(lambda _, module, /, *args, **kwargs: callbacks.models.made(module))
        yield from (Patch(nn.Module, name, made) for name in ("__init__", "__setstate__"))
        yield Patch(DataLoader, "__init__", after(lambda _, loader, /, *args, **__: callbacks.datasets.name(loader)))
        for scheduler_class in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            yield Patch(scheduler_class, "step", after(self._schedule))
        yield Patch(random, "seed", after(lambda *_, **__: self._seeded_at.update(random=here())))
        yield Patch(np.random, "seed", after(lambda *_, **__: self._seeded_at.update(numpy=here())))
        yield Patch(torch, "batch_norm", self._batch_norm)
        for name in private_c10d.collectives_that_bypass_function_modes():
            yield Patch(torch.distributed, name, self._as_operation)

    def blocks(self) -> Iterator[Any]:
        """Yield the context managers that install the hooks, in the order in which to enter them."""
        yield patched(self._patches())
        yield metric_sinks.listening(self._callbacks.guarded(self._report), self._callbacks.heard_files)
        yield clocks.reading(self._durations.on_reading)
        deferring = self._callbacks.after(
            lambda _, module, /, name, *args, **kwargs: self._callbacks.on_deferred_metric(name)
        )
        yield patched_on_import((module, name, deferring) for module, name in metric_sinks.DEFERRED)
        saving = self._callbacks.after(self._saved)
        yield patched_on_import((module, name, saving) for module, name in metric_sinks.CHECKPOINTS)
        yield observing_model_calls(self._enter_model, self._leave_model)
        yield observing_state_loads(self._callbacks.guarded(self._state_loaded))
        yield observing_lengths(self._length)
        yield taps.tap(Optimizer, "__init__", self._optimizer_made)
        yield patched_on_import(scalers.rows("scale", self._callbacks.after(self._scaled)))
        yield scalers.unscaling(self._callbacks)
        yield patched_on_import((*check, self._overflow_check) for check in private_deepspeed.OVERFLOW_CHECKS)
        yield observing_loaders(self._callbacks)
        yield observing_optimizers(self._before_step, self._after_step, await_closure=True)
        yield observing_collectives(self._callbacks.guarded(self._collective))
        yield observing_draws(self._draw, self._fused_draw)
        yield unfused_dropout.layers()
        yield self._operations


@contextmanager
def watching(callbacks: Callbacks) -> Iterator[None]:
    """Call these callbacks for all that the script does inside the block."""
    with ExitStack() as stack:
        for block in _Hooks(callbacks).blocks():
            stack.enter_context(block)
        yield
