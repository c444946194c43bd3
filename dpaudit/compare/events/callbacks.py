"""A process of either run: what it is told of the script. The recorder and the reference each say what to do."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from dpaudit.compare.events import weights
from dpaudit.compare.events.loader_facts import Datasets
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.summaries import Summary
from dpaudit.core import taps, tolerances
from dpaudit.core.listeners import notifying
from dpaudit.observe.loaders import LoaderListener

__tracebackhide__ = True

MODEL = "a model"  # as the operation by which data enters


class _Thread(threading.local):
    is_busy = False  # with our own work, or loading a batch
    is_stepping = False


class Callbacks(LoaderListener, ABC):
    watches_setup = False  # `computed` is called before it has started, too

    def __init__(self) -> None:
        self.models, self.datasets = weights.Models(), Datasets()
        self.facts = StepFacts()
        self.started = False  # before the first model call, batch or optimizer, a process may be a mere launcher
        self.is_over = False
        self.in_model = False
        self.thread = _Thread()
        self._process: int | None = None
        self._rounding = 0.0
        self.on_gpu = False  # a real one

    # What differs between the runs. These are called inside `working`.

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of the step that is being worked towards, from 1."""

    @abstractmethod
    def failed(self, error: Exception) -> None: ...

    @abstractmethod
    def found_model(self, name: str) -> None: ...

    @abstractmethod
    def entering(self, model: nn.Module, inputs: list[Tensor]) -> None: ...

    @abstractmethod
    def on_data_used(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        """Outside the models, data meets a result that needs a gradient, or else a weight."""

    @abstractmethod
    def traced(self, operation: str, summary: Summary, operands: list[Tensor], result: Tensor) -> None: ...

    @abstractmethod
    def went_backward(self) -> None: ...

    @abstractmethod
    def before_step(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def after_step(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def drawn(self, name: str, result: Tensor, again: Callable[[], Tensor]) -> None: ...

    @abstractmethod
    def normalising(self, values: Tensor) -> list[Tensor | None]:
        """The chunks in which BatchNorm is to take these rows, if not all at once."""

    @abstractmethod
    def measured(self, loader: DataLoader[Any], length: int) -> int: ...

    @abstractmethod
    def loaded_state(self, keys: Any) -> None: ...

    @abstractmethod
    def unscaling(self, gradients: weights.Tensors) -> None: ...

    @abstractmethod
    def reported(self, values: list[Any]) -> None: ...

    def left(self, outputs: list[Tensor]) -> None:
        """A model has returned."""

    def divided(self, operation: str, result: Tensor, divisor: float) -> None:
        """By a Python number."""

    def deferred(self, label: str) -> None:
        """A framework has been given a figure to report later."""

    def unseen_draw(self) -> None:
        """A kernel has drawn numbers that cannot be passed on."""

    def computed(self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any) -> None:
        """Any operation outside an optimizer's step."""

    @property
    def is_idle(self) -> bool:
        is_elsewhere = self._process is not None and self._process != os.getpid()
        return self.thread.is_busy or self.is_over or is_elsewhere or taps.is_paused()

    def unwatched(self) -> "_Work":
        return _Work(self, is_ours=False)

    def working(self) -> "_Work":
        """An error in this block is ours: it ends the comparison, and not the script."""
        return _Work(self, is_ours=True)

    def start(self) -> bool:
        """False where this is not the script's own doing."""
        if self.is_idle or get_worker_info() is not None:
            return False
        self.started, self._process = True, os.getpid()
        return True

    def rounds_as(self, *dtypes: torch.dtype) -> None:
        self._rounding = max(
            self._rounding, 0.0, *(torch.finfo(one).eps / 2 for one in dtypes if one.is_floating_point)
        )

    @property
    def rounding(self) -> float:
        """Of the coarsest type that has been computed in. Scripts mix float32 into float64 unawares."""
        is_tf32 = self.on_gpu and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        return max(self._rounding, (tolerances.TEN_BITS if is_tf32 else tolerances.FLOAT32).rounding)

    def discover(self) -> None:
        for name in self.models.discover():
            self.found_model(name)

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


class _Work:
    """Entered for every operation, which is too often for ``contextmanager``."""

    def __init__(self, run: Callbacks, is_ours: bool) -> None:
        self._run, self._is_ours = run, is_ours

    def __enter__(self) -> None:
        self._before, self._run.thread.is_busy = self._run.thread.is_busy, True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._run.thread.is_busy = self._before
        if not (self._is_ours and isinstance(error, Exception)):
            return False
        self._run.is_over = True
        self._run.failed(error)
        return True
