"""Connects the observers of ``observe/`` to the logs of one rank."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer

from dpaudit.core import frames, guard
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.distributed.buffers import BufferLog
from dpaudit.distributed.clip_log import ClipLog
from dpaudit.distributed.collective_log import CollectiveLogs
from dpaudit.distributed.draw_log import DrawLog
from dpaudit.distributed.evidence import Rank
from dpaudit.distributed.file_log import FileLog
from dpaudit.distributed.gathers import GatherLog
from dpaudit.distributed.loader_log import PassListener, PassLogs
from dpaudit.distributed.loss_log import LossLog
from dpaudit.distributed.model_hooks import ModelHooks
from dpaudit.distributed.optimizer_params import OptimizerLog
from dpaudit.distributed.phrases import line
from dpaudit.distributed.sharded import noting_sync_switches
from dpaudit.observe.collectives import CollectiveCall, observing_collectives
from dpaudit.observe.draws import observing_draws, observing_seeds
from dpaudit.observe.files import observing_files, observing_locked_removals
from dpaudit.observe.loaders import observing_loaders
from dpaudit.observe.losses import LossCall, observing_batch_norm, observing_losses
from dpaudit.observe.optimizers import observing_clipping, observing_optimizers
from dpaudit.report.records import NotChecked


class Recorder:
    """Observes one rank from its creation until ``close``, and gives what it saw as a ``Rank`` record."""

    def __init__(
        self, wanted: Callable[[Any], bool], called: Callable[[Any], None], publish: Callable[[bool], None]
    ) -> None:
        """Install the observers.

        ``called`` runs after each forward of a ``wanted`` model, and ``publish`` before an unusual collective.
        """
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.events = 0  # grows while the rank makes progress
        self._process = os.getpid()
        self._skips: dict[NotChecked, None] = {}
        guarded = self._guarded
        self._passes = PassLogs(guarded)
        self._logs = CollectiveLogs(self._passes.positions, publish)
        self._models = ModelHooks(wanted, called, self._logs, self._passes, guarded)
        self._optimizers = OptimizerLog(self._models.observers, self.world_size)
        self._losses, self._gathers, self._buffers = LossLog(guarded), GatherLog(guarded), BufferLog(guarded)
        self._pass_listener, self._draws, self._files = PassListener(self._passes, guarded), DrawLog(), FileLog()
        self._clips = ClipLog()
        self._note_draw, self._note_file = guarded(self._draws.drew), guarded(self._files.wrote)
        self.observer_of = self._models.observer_of
        self._undo, self._first_steps = ExitStack(), ExitStack()
        for stack, observing in (
            (self._undo, self._models.installed()),
            (self._undo, observing_loaders(self._pass_listener)),
            (self._undo, self._passes.workers.observing()),
            (self._undo, observing_losses(guarded(self._loss))),
            (self._undo, observing_batch_norm(guarded(self._batch_norm))),
            (self._undo, observing_optimizers(guarded(self._before_step), guarded(self._after_step))),
            (self._undo, observing_clipping(guarded(self._clipping))),
            (self._undo, observing_collectives(guarded(self._collective))),
            (self._undo, observing_files(self._file)),
            (self._undo, observing_locked_removals(guarded(self._files.removed_under_lock))),
            (self._undo, noting_sync_switches()),
            (self._first_steps, observing_draws(self._draw)),
            (self._first_steps, observing_seeds(guarded(self._draws.seeded))),
        ):
            with guard.guarded(f"part of rank {self.rank}'s run", self._skips.setdefault):
                stack.enter_context(observing)

    @property
    def thread(self) -> int:
        """The id of the thread that trains."""
        return self._models.thread

    def close(self, error: BaseException | None) -> None:
        """Remove the observers. ``error`` is the exception that has ended the script, if one has."""
        self._undo.close()
        self._first_steps.close()
        if error is None or (isinstance(error, SystemExit) and not error.code):  # or else the GPU may never answer
            self._guarded(self._optimizers.conclude)()
        for log in (self._gathers, self._buffers, self._passes):
            log.release()
        for observer in self._models.observers:
            self._guarded(observer.check_reduction)(certain=error is None)
            observer.close()

    def evidence(self) -> Rank:
        """Return all that was recorded. From another thread this raises RuntimeError now and then; try again."""
        observers = [observer for observer in list(self._models.observers) if observer.is_model]
        skips = list(self._skips)
        if self._passes.overflowed or self._logs.overflowed or self._models.overflowed:
            skips.append(NotChecked("further models, loaders or process groups", "a rank records a bounded number"))
        return Rank(
            self.rank,
            self.world_size,
            last_group=self._logs.last_group,
            past_timeout=self._logs.is_past_timeout,
            logs=self._logs.evidence(),
            passes=self._passes.evidence(),
            models=(*(observer.evidence() for observer in observers), *self._optimizers.evidence()),
            losses=self._losses.evidence(),
            gathers=self._gathers.evidence(),
            draws=self._draws.evidence(),
            buffers=self._buffers.evidence(),
            clips=self._clips.evidence(),
            files=self._files.evidence(),
            calls=tuple(call for observer in observers for call in observer.calls.evidence()),
            not_checked=tuple(skips),
        )

    def _failed(self, error: Exception) -> None:
        if len(self._skips) < 64:
            self._skips[guard.failure(f"part of rank {self.rank}'s run", error)] = None

    def _guarded(self, listener: Callable[..., Any]) -> Callable[..., None]:
        """Wrap a listener so that it cannot fail the job, is not compiled, and does nothing in a forked worker."""

        def guarded(*args: Any, **kwargs: Any) -> None:
            if os.getpid() == self._process:
                self.events += 1
                try:
                    listener(*args, **kwargs)
                except Exception as error:
                    self._failed(error)

        return private_dynamo.never_compiled(guarded)

    def _collective(self, call: CollectiveCall) -> None:
        if call.by_ddp:
            return
        current = self._models.current
        for observer in self._models.observers:
            observer.collective(call)
        if not (private_autograd.in_backward() or (current and current.in_forward)):
            self._passes.aggregated(call)
        self._buffers.exchanged(call.outputs)
        self._gathers.made(call, training=bool(current and current.awaits_backward))
        self._logs.add_call(
            call, frames.stack_of(self.thread if private_autograd.in_backward() else threading.get_ident())
        )

    def _loss(self, call: LossCall) -> None:
        if (current := self._models.current) and current.is_inspected and call.result.requires_grad:
            self._losses.computed(current, call, any(log.short_batch for log in self._passes.feeding()))

    def _batch_norm(self, shape: torch.Size) -> None:
        if (current := self._models.current) and current.is_inspected and current.in_forward:
            current.normalised(shape)

    def _draw(self, name: str, draw: Callable[[], torch.Tensor]) -> torch.Tensor:
        drawn, current = draw(), self._models.current
        if self._models.observers and not self._pass_listener.is_loading and threading.get_ident() == self.thread:
            self._note_draw(name, drawn, bool(current and current.in_forward))
        return drawn

    def _file(self, path: str, saved: object) -> None:
        if threading.get_ident() == self.thread:
            self._note_file(path, self._models.current is not None, saved)

    def _clipping(self, parameters: list[torch.Tensor], limit: float, norm: Any) -> None:
        """Record a clipping norm, if this rank holds only a shard or a stage of the model."""
        current = self._models.current
        if current and current.facts.is_stage:
            if private_dtensor.is_dtensor(norm) and norm.device_mesh.size() < self.world_size:
                norm = private_dtensor.local_part(norm)  # its mesh leaves the other stages out
            self._clips.clipped(current.name, limit, norm)
        elif current and any(map(private_dtensor.is_sharded, parameters[:1] + parameters[-1:])):
            self._clips.clipped(current.name, limit, norm)

    def _before_step(self, optimizer: Optimizer) -> None:
        self._gathers.release()
        self._passes.stepped()
        params = self._optimizers.before_step(optimizer)
        # A distributed checkpoint takes one step before any call, to make the optimizer's state.
        if params.steps == 2 and params.sharded and not params.observers and self._models.wants_all:
            reason = "no call of it was seen; call the model itself, outside torch.compile, in a job without DDP"
            skip = NotChecked(f"the sharded model trained at {line(frames.here())}", reason, "inconclusive")
            self._skips[skip] = None

    def _after_step(self, optimizer: Optimizer) -> None:
        self._optimizers.after_step(optimizer)
        self._buffers.stepped(observer.module() for observer in self._models.observers)
        if (current := self._models.current) and not self._draws.is_done:
            self._draws.stepped(current, self._passes.feeding())
            if self._draws.is_done:
                self._first_steps.close()
