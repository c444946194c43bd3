"""What is watched in a process of either run. The recorder and the reference each say what to do about it."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, get_worker_info

from dpaudit.compare import draws, entries, sinks, trace, weights
from dpaudit.compare.batches import Datasets
from dpaudit.compare.evidence import Origin
from dpaudit.compare.feed import here
from dpaudit.compare.imports import patched_on_import
from dpaudit.compare.steps import StepFacts
from dpaudit.core import taps, trees
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import common, ops
from dpaudit.observe.draws import observing_draws
from dpaudit.observe.loaders import LoaderListener, observing_loaders
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.report.records import Location
from dpaudit.virtual.tags import tag_carrier

__tracebackhide__ = True

MODEL = "a model"  # as the operation by which data enters
_QUESTIONS = frozenset(["__get__", "size", "dim", "numel", "stride", "__len__", "__hash__", "is_floating_point"])
_DIVISIONS = ("div", "div_", "__truediv__", "__idiv__", "__itruediv__")
_COLLECTIVES = ("all_reduce", "reduce", "broadcast")


def writes(operation: str) -> bool:
    """Whether it changes its first operand."""
    if operation.startswith("__"):
        return operation.startswith(("__i", "__set")) and operation not in ("__int__", "__iter__", "__index__")
    return operation.endswith("_") or operation in _COLLECTIVES


class _Thread(threading.local):
    is_busy = False  # with our own work, or loading a batch
    is_stepping = False


class Run(LoaderListener, ABC):
    def __init__(self) -> None:
        self.models, self.datasets = weights.Models(), Datasets()
        self.facts = StepFacts()
        self.started = False  # before the first model call, batch or optimizer, a process may be a mere launcher
        self.is_over = False
        self.in_model = False
        self.thread = _Thread()
        self._process: int | None = None
        self._scale = 1.0
        self._operations = 0
        self._gradients: dict[int, Any] = {}  # their storages, by id
        self._scheduled: tuple[int, Location | None] = 0, None
        self._optimizers: WeakKeyDictionary[Optimizer, Location | None] = WeakKeyDictionary()
        self._loaders: WeakKeyDictionary[Any, DataLoader[Any]] = WeakKeyDictionary()
        self._rounding = 0.0
        self._on_gpu = False  # a real one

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
    def meeting(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        """Outside the models, data meets a result that needs a gradient, or else a weight."""

    @abstractmethod
    def traced(self, operation: str, summary: trace.Summary, operands: list[Tensor], result: Tensor) -> None: ...

    @abstractmethod
    def went_backward(self) -> None: ...

    @abstractmethod
    def before_step(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def after_step(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def drawn(self, name: str, result: Tensor, state: Tensor, again: Callable[[], Tensor]) -> None:
        """``state`` is the generator's before the draw."""

    @abstractmethod
    def normalising(self, values: Tensor) -> list[Tensor | None]:
        """The chunks in which BatchNorm is to take these rows, if not all at once."""

    @abstractmethod
    def measured(self, loader: DataLoader[Any], length: int) -> int: ...

    @abstractmethod
    def loaded_state(self, keys: Any) -> None: ...

    @abstractmethod
    def unscaling(self, gradients: list[Tensor]) -> None: ...

    @abstractmethod
    def reported(self, values: list[Any]) -> None: ...

    def left(self, outputs: list[Tensor]) -> None:
        """A model has returned."""

    def divided(self, operation: str, result: Tensor, divisor: float) -> None:
        """By a Python number."""

    def unseen_draw(self) -> None:
        """A kernel has drawn numbers that cannot be passed on."""

    def computed(self, operation: str, operands: list[Tensor], result: Any) -> None:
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

    @property
    def is_traced(self) -> bool:
        return self.step <= trace.TRACED_STEPS and self._operations < trace.MOST_OPERATIONS

    def rounds_as(self, *dtypes: torch.dtype) -> None:
        self._rounding = max(
            self._rounding, 0.0, *(torch.finfo(one).eps / 2 for one in dtypes if one.is_floating_point)
        )

    @property
    def rounding(self) -> float:
        """Of the coarsest type that has been computed in. Scripts mix float32 into float64 unawares."""
        is_tf32 = self._on_gpu and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        return max(self._rounding, 2**-11 if is_tf32 else 2**-23)

    def discover(self) -> None:
        for name in self.models.discover():
            self.found_model(name)

    def _call(self, method: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.in_model or self.is_idle or common.in_backward() or not weights.has_state(module) or not self.start():
            return method(*args, **kwargs)
        with self.working():
            self.discover()
            kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
            self.rounds_as(*map(torch.get_autocast_dtype, kinds))
            self.entering(module, tensors_of((args, kwargs)))
        self.in_model = True
        try:
            output = method(*args, **kwargs)
        finally:
            self.in_model = False
        with self.working():
            self.left(tensors_of(output))
        return output

    def operate(self, func: Any, operation: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = trees.tensors_in((*args, *kwargs.values()))
        if operation == "backward" and operands and not common.in_backward():
            return self._backward(func, args, kwargs, operands[0])
        if len(operands) > 1 and not self.in_model and torch.is_grad_enabled():
            with self.working():
                self._meet(operation, operands)
        result = func(*args, **kwargs)
        with self.working():
            if operation in _DIVISIONS and len(args) == 2 and type(args[1]) in (int, float):
                self.divided(operation, result, args[1])
            if self.is_traced:
                self._summarise(operation, operands, result)
            self.computed(operation, operands, result)
        return result

    def _meet(self, operation: str, operands: list[Tensor]) -> None:
        with common.no_function_modes():
            learning = next((operand for operand in operands if operand.requires_grad), None)
            is_weight = learning is not None and learning.is_leaf
        if learning is not None and (data := entries.data_among(operands[writes(operation) :])):
            self.meeting(operation, data, None if is_weight else learning)

    def _summarise(self, operation: str, operands: list[Tensor], result: Any) -> None:
        if writes(operation) and any(id(tag_carrier(operand)) in self._gradients for operand in operands[:2]):
            self.facts.edits.append(Origin("edit", here(), operation))
        elif isinstance(result, Tensor) and torch.is_grad_enabled():
            self._operations += 1
            if found := trace.summary(result, operands):
                self.rounds_as(result.dtype)
                self.traced(operation, found, operands, result)

    def _backward(self, func: Any, args: Any, kwargs: Any, loss: Tensor) -> Any:
        with self.working(), ops.unobserved():
            self.facts.loss += float(loss.detach().real.sum()) / self._scale
            self.facts.backward_at, self._scale = here(), 1.0
        result = func(*args, **kwargs)
        with self.working():
            self.went_backward()
            if self.is_traced:
                gradients = list(weights.gradients(self.models.tensors()).values())
                self.facts.sketch, self.facts.edits = trace.sketch(gradients), []
                self._gradients = {id(storage): storage for storage in map(tag_carrier, gradients)}
        return result

    def _before_step(self, optimizer: Optimizer) -> None:
        if self.start():
            with self.working():
                self.discover()
                with common.no_function_modes():
                    self.rounds_as(*{one.dtype for group in optimizer.param_groups for one in group["params"]})
                    self._on_gpu |= any(one.is_cuda for one in optimizer.param_groups[0]["params"][:1])
                self.facts.rounding, self.facts.optimizer_at = self.rounding, self._optimizers.get(optimizer)
                self.facts.scheduler_steps, self.facts.scheduled_at = self._scheduled
                self.before_step(optimizer)
            self.thread.is_stepping = True

    def _after_step(self, optimizer: Optimizer) -> None:
        if self.thread.is_stepping and not self.is_idle:
            with self.working():
                self.after_step(optimizer)
            self.facts, self._operations, self._gradients = StepFacts(), 0, {}
        self.thread.is_stepping = False

    def _draw(self, name: str, draw: Callable[[], Tensor]) -> Tensor:
        if self.is_idle or not self.started:
            return draw()
        state = torch.default_generator.get_state()
        with self.unwatched():  # it may be made of other draws
            result = draw()
        if draws.is_for_the_step(name, result):
            with self.working():
                self.drawn(name, result, state, draw)
        return result

    def _batch_norm(self, original: Any) -> Any:
        def batch_norm(*args: Any, **kwargs: Any) -> Any:
            chunks: list[Tensor | None] = []
            if args[5:6] == (True,) and self.started and not self.is_idle:
                with self.working():
                    chunks = self.normalising(args[0])
            return draws.normalise_by_chunk(original, chunks, *args) if chunks else original(*args, **kwargs)

        return batch_norm

    def _length(self, method: Any, loader: DataLoader[Any], args: Any, kwargs: Any) -> int:
        length = method()
        if not self.is_idle and get_worker_info() is None:
            with self.working():
                return self.measured(loader, length)
        return length

    def _iterate(self, method: Any, loader: DataLoader[Any], args: Any, kwargs: Any) -> Any:
        iterator = method()
        if not loader.persistent_workers:  # or else the loader holds the iterator
            self._loaders[iterator] = loader  # `for batch in DataLoader(...)` would let go of it
        return iterator

    def after(self, action: Callable[..., object]) -> Callable[[Any], Any]:
        """A replacement that gives ``action`` the call's result and arguments."""

        def replace(original: Any) -> Any:
            def observed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not self.is_idle:
                    with self.working():
                        action(result, *args, **kwargs)
                return result

            return observed

        return replace

    def _unscale(self, method: Any, scaler: GradScaler, args: Any, kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs["optimizer"]
        if scaler.is_enabled() and not self.is_idle:
            with self.working():
                parameters = self.models.trained(optimizer, {})
                self.unscaling(list(weights.gradients(parameters).values()))
        return method(*args, **kwargs)

    def _scaled(self, result: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        self._scale = scaler.get_scale()

    def _schedule(self, result: Any, /, *args: Any, **kwargs: Any) -> None:
        self._scheduled = self._scheduled[0] + 1, here()

    def _patches(self) -> Iterator[Patch]:
        made = self.after(lambda _, module, /, *args, **kwargs: self.models.made(module))
        yield from (Patch(nn.Module, name, made) for name in ("__init__", "__setstate__"))
        yield Patch(nn.Module, "load_state_dict", self.after(lambda keys, /, *_, **__: self.loaded_state(keys)))
        yield Patch(DataLoader, "__init__", self.after(lambda _, loader, /, *args, **__: self.datasets.name(loader)))
        yield Patch(lr_scheduler.LRScheduler, "step", self.after(self._schedule))
        yield Patch(GradScaler, "scale", self.after(self._scaled))
        yield Patch(torch, "batch_norm", self._batch_norm)

    def _optimizer_made(self, method: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        method(*args, **kwargs)
        if self.start():
            self._optimizers[optimizer] = here()

    def _reporting(self, values: Callable[..., list[Any]]) -> Callable[[Any], Any]:
        def report(result: Any, /, *args: Any, **kwargs: Any) -> None:
            if self.started and threading.current_thread() is threading.main_thread():
                self.reported(values(*args, **kwargs))

        return self.after(report)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in (
                patched(self._patches()),
                patched_on_import((module, name, self._reporting(values)) for module, name, values in sinks.SINKS),
                taps.tap(nn.Module, "__call__", self._call),
                taps.tap(DataLoader, "__len__", self._length),
                taps.tap(DataLoader, "__iter__", self._iterate),
                taps.tap(Optimizer, "__init__", self._optimizer_made),
                taps.tap(GradScaler, "unscale_", self._unscale),
                observing_loaders(self),
                observing_optimizers(self._before_step, self._after_step, await_closure=True),
                observing_draws(self._draw, self.unseen_draw),
                _Mode(self),
            ):
                stack.enter_context(block)
            yield


class _Work:
    """Entered for every operation, which is too often for ``contextmanager``."""

    def __init__(self, run: Run, is_ours: bool) -> None:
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


class _Mode(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, operation = self._run, getattr(func, "__name__", "")
        if operation in _QUESTIONS or not run.started or run.thread.is_stepping or run.is_idle:
            return func(*args, **(kwargs or {}))
        return run.operate(func, operation, args, kwargs or {})


def tensors_of(value: Any) -> list[Tensor]:
    return list({id(node): node for _, node in trees.inside(value) if isinstance(node, Tensor)}.values())
