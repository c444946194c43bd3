"""Base class of ``Recorder`` and ``Reference``, with one callback for each training event.

In one window of a usual script, the callbacks come in this order:

    on_loader_length, on_state_loaded       whenever the script asks or loads, also before it has started
    next_batch                              the script takes a batch from a DataLoader
    on_model_found                          once for each model, just before the next model call or optimizer step
    on_model_call                           an outermost forward begins; it calls on_data_used for the inputs
        on_draw, on_unseen_draw, on_batch_norm, and the callbacks for each operation
    on_model_return
        the callbacks for each operation of the loss
    before_traced_backward                  in the first steps only
    after_backward                          with gradient accumulation, all from next_batch on is repeated
    before_unscale                          only with a GradScaler
    on_overflow_check                       only with DeepSpeed
    before_step                             after the closure, if the optimizer has one
    after_step                              the window closes

For each operation: on_data_used and on_pairing (outside models only), the operation itself, on_division,
on_traced_result (in the first steps only), on_operation. None comes inside an optimizer's step. An evaluation and its
on_report and on_deferred_metric belong to the window of the step that follows, or to a last window without a step.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from dpaudit.compare.events import weights, written_files
from dpaudit.compare.events.loader_facts import Datasets
from dpaudit.compare.events.reported_numbers import ReportedNumber
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.summaries import MOST_TRACED_STEPS, TRACED_STEPS, Summary
from dpaudit.core import taps, tolerances, widening
from dpaudit.core.listeners import notifying
from dpaudit.observe.loaders import LoaderListener
from dpaudit.report.records import Location

__tracebackhide__ = True

MODEL = "a model"  # stands for the operation's name where data is used as a model's input


class _ThreadFlags(threading.local):
    is_busy = False  # with our own work, or loading a batch
    is_stepping = False


class Callbacks(LoaderListener, ABC):
    """What a process of either run does at each event of the script. ``hooks.py`` makes the calls."""

    watches_setup = False  # whether `on_operation` is also called before the script has started training

    def __init__(self) -> None:
        self.models, self.datasets = weights.Models(), Datasets()
        self.facts = StepFacts()
        self.started = False  # before the first model call, batch or optimizer, a process may be a mere launcher
        self.is_over = False
        self.in_model = False
        self.has_overflowed = False  # since the last backward, so the script skips a step
        self.held_back: WeakSet[Optimizer] = WeakSet()  # a GradScaler has skipped all of their steps so far
        self.heard_files: set[str] = set()  # those whose text has come to `on_report` as it was written
        self.thread = _ThreadFlags()
        self._process: int | None = None
        self._rounding = 0.0
        self.on_gpu = False  # a real GPU, where TF32 may be in use

    # What differs between the runs. These are called inside `working`.

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of the coming optimizer step, from 1."""

    @abstractmethod
    def on_error(self, error: Exception) -> None:
        """Handle an error of dpaudit's own in a callback. No further callback follows."""

    @abstractmethod
    def on_model_found(self, name: str) -> None:
        """Handle a new model, which ``self.models`` has under this name."""

    @abstractmethod
    def on_model_call(self, model: nn.Module, inputs: list[Tensor]) -> None:
        """Handle the start of an outermost forward."""

    @abstractmethod
    def on_data_used(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        """Handle an operation outside the models that is about to combine data with a tensor that needs a gradient.

        ``beside`` is that tensor, or None if it is a weight.
        """

    @abstractmethod
    def on_traced_result(self, operation: str, summary: Summary, operands: list[Tensor], result: Tensor) -> None:
        """Handle the summary of an operation's result, in one of the first steps."""

    @abstractmethod
    def after_backward(self) -> None:
        """Handle the end of a backward pass."""

    @abstractmethod
    def before_step(self, optimizer: Optimizer) -> None:
        """Handle an optimizer that is about to step. The gradients and ``self.facts`` are complete."""

    @abstractmethod
    def after_step(self, optimizer: Optimizer) -> None:
        """Handle the end of an optimizer step, which closes the window."""

    @abstractmethod
    def on_draw(self, name: str, result: Tensor, again: Callable[[], Tensor]) -> None:
        """Handle a random tensor, which may be overwritten before the script sees it. ``again`` draws anew."""

    @abstractmethod
    def on_batch_norm(self, values: Tensor) -> list[Tensor | None]:
        """Return the chunks of rows that a training BatchNorm is to normalise apart, or [] for all at once."""

    @abstractmethod
    def on_loader_length(self, loader: DataLoader[Any], length: int) -> int:
        """Return what ``len(loader)`` is to give the script, in place of ``length``."""

    @abstractmethod
    def on_state_loaded(self, keys: Any) -> None:
        """Handle the missing and unexpected keys that ``load_state_dict`` has returned."""

    @abstractmethod
    def before_unscale(self, gradients: weights.Tensors) -> None:
        """Handle the gradients that a GradScaler is about to unscale and test for overflow."""

    @abstractmethod
    def on_report(self, place: Location | None, numbers: Iterator[ReportedNumber], tensors: list[Tensor]) -> None:
        """Handle the numbers that the script has printed, logged or saved. Some may have been these tensors."""

    def on_pairing(self, operation: str, values: Tensor) -> list[Tensor | None]:
        """Return the chunks of rows that a ``flip`` or ``roll`` is to keep apart, or [] for none."""
        return []

    def on_optimizer_made(self) -> None:
        """Handle a new optimizer, which shows that the script means to train."""

    def on_overflow_check(self, overflows: bool) -> bool:
        """Return whether DeepSpeed is to skip this step, given whether this process's gradients overflow."""
        return overflows

    def on_checkpoint_saved(self) -> None:
        """Handle a checkpoint that has been written."""

    def before_traced_backward(self, loss: Tensor) -> None:
        """Handle a loss whose backward is about to start, in one of the first steps."""

    def on_model_return(self, outputs: list[Tensor]) -> None:
        """Handle the outputs of an outermost forward."""

    def on_division(self, operation: str, result: Tensor, divisor: float) -> None:
        """Handle the result of a division by a Python number."""

    def on_deferred_metric(self, label: str) -> None:
        """Handle a metric that a framework has been given to report later."""

    def on_unseen_draw(self) -> None:
        """Handle a kernel that has drawn random numbers which cannot be passed to the other run."""

    def on_operation(self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any) -> None:
        """Handle any finished operation. ``written`` has the operand that it changed in place, if any."""

    # What the runs have in common.

    @property
    def is_idle(self) -> bool:
        """Whether events are to be ignored now: in our own work, after the end, in a forked child, or while
        ``torch.jit.trace`` would record what we do.
        """
        is_elsewhere = self._process is not None and self._process != os.getpid()
        return self.thread.is_busy or self.is_over or is_elsewhere or taps.is_paused() or torch.jit.is_tracing()

    @property
    def is_traced(self) -> bool:
        """Whether this step's operations are traced: in the first steps, and until each optimizer has taken one."""
        return self.step <= (MOST_TRACED_STEPS if self.held_back else TRACED_STEPS)

    def unwatched(self) -> "_BusyBlock":
        """Return a block whose events are ignored, and whose errors reach the script."""
        return _BusyBlock(self, is_ours=False)

    def working(self) -> "_BusyBlock":
        """Return a block for our own work. An error in it ends the comparison, and goes to ``on_error``."""
        return _BusyBlock(self, is_ours=True)

    def start(self) -> bool:
        """Note that this process trains. Return False if the event is our own, or a DataLoader worker's."""
        if self.is_idle or get_worker_info() is not None:
            return False
        self.started, self._process = True, os.getpid()
        return True

    def note_dtypes(self, *dtypes: torch.dtype) -> None:
        """Note that the script computes in these dtypes, which may coarsen ``rounding``."""
        self._rounding = max(
            self._rounding, 0.0, *(torch.finfo(dtype).eps / 2 for dtype in dtypes if dtype.is_floating_point)
        )

    @property
    def rounding(self) -> float:
        """The rounding error of the coarsest dtype so far.

        It is at least float32's, which scripts mix into float64 unawares.
        """
        is_tf32 = self.on_gpu and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        is_tf32 = is_tf32 and not widening.is_on()  # then the driver has switched it off
        return max(self._rounding, (tolerances.TEN_BITS if is_tf32 else tolerances.FLOAT32).rounding)

    def read_written_files(self) -> None:
        """Call ``on_report`` for each other text file that the run has written. Do so once, at its end."""
        for file, numbers in written_files.unheard(self.heard_files):
            self.on_report(file, numbers, [])

    def discover(self) -> None:
        """Call ``on_model_found`` for each model that has been built since the last call."""
        for name in self.models.discover():
            self.on_model_found(name)

    def guarded(self, action: Callable[..., object]) -> Callable[..., None]:
        """Return a listener that calls ``action`` inside ``working``, unless this process is idle."""

        def listener(*args: Any, **kwargs: Any) -> None:
            if not self.is_idle:
                with self.working():
                    action(*args, **kwargs)

        return listener

    def after(self, action: Callable[..., object]) -> Callable[[Any], Any]:
        """Return a ``Patch.replace`` that gives ``action`` each call's result and arguments."""
        return notifying(after=self.guarded(action))


class _BusyBlock:
    """A block in which this thread's events are ignored.

    It is entered for every operation, which is too often for ``contextmanager``.
    """

    def __init__(self, callbacks: Callbacks, is_ours: bool) -> None:
        self._callbacks, self._is_ours = callbacks, is_ours

    def __enter__(self) -> None:
        self._before, self._callbacks.thread.is_busy = self._callbacks.thread.is_busy, True

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        self._callbacks.thread.is_busy = self._before
        if not (self._is_ours and isinstance(error, Exception)):
            return False
        self._callbacks.is_over = True
        self._callbacks.on_error(error)
        return True
