"""Turns virtual GPUs on for the current thread: a function mode for tensors, and patches for everything else."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, Shared, patched, unpatched
from dpaudit.virtual import (
    backward,
    cuda_calls,
    cuda_classes,
    dtensor,
    kernels,
    legacy,
    outside_mode,
    saving,
    scatter_gather,
    tensor_calls,
    tracebacks,
)
from dpaudit.virtual.machine import REFUSAL, EmulatedCall, Machine, seen_by_this_thread, this_thread

__tracebackhide__ = True


class VirtualGpus(Machine):
    """A context manager in which this thread sees ``count`` CUDA devices. If nested, the innermost one answers."""

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one torch function as it would run on these GPUs, and return its result. Subclasses observe here."""
        try:
            return tensor_calls.HANDLERS.get(func, tensor_calls.run)(self, func, args, kwargs)
        except RuntimeError as error:
            is_cpu_kernel_error = self.on_cpu and not hasattr(error, REFUSAL)
            if is_cpu_kernel_error and (retry := kernels.retry_handler(self, func, args, kwargs, error)):
                return retry(self, func, args, kwargs)
            raise

    def mode(self, inner: bool = False) -> "_Mode":
        return _Mode(self, functools.partial(VirtualGpus.dispatch, self) if inner else self.dispatch)

    @contextmanager
    def serving_this_thread(self) -> Iterator[None]:
        """Show these GPUs to the calling thread. The process-wide patches must be open already."""
        with seen_by_this_thread(self), self.mode():
            yield

    def __enter__(self) -> "VirtualGpus":
        if not self.on_cpu:
            torch.cuda.init()  # it runs deferred calls for each GPU that it is told of
        with ExitStack() as stack:
            stack.enter_context(torch_patches)
            stack.enter_context(self.serving_this_thread())
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()


class _Mode(TorchFunctionMode):
    """The ``TorchFunctionMode`` that hands each torch function to the virtual GPUs."""

    def __init__(self, gpus: VirtualGpus, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        self.gpus, self.dispatch = gpus, dispatch

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        func = unpatched(func)  # an observer's patch has run already, and the tables know only torch's function
        if func in tensor_calls.DEVICE_INDEPENDENT or this_thread.machine is not self.gpus:
            return func(*args, **(kwargs or {}))
        try:
            return self.dispatch(func, args, kwargs or {})
        except Exception as error:
            if self.gpus.is_strict:
                tracebacks.hide_our_frames(error)
            raise


def _for_virtual_threads(emulate: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a patch's ``replace``: threads with virtual GPUs get ``emulate``, and others the original."""

    def replace(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            machine = this_thread.machine
            return original(*args, **kwargs) if machine is None else emulate(machine, original, *args, **kwargs)

        return call

    return replace


def patches_for(emulated_calls: Iterable[EmulatedCall]) -> list[Patch]:
    """Return a patch for each emulated call."""
    return [Patch(owner, name, _for_virtual_threads(emulate)) for owner, name, emulate in emulated_calls]


@functools.cache
def _all_patches() -> list[Patch]:
    emulated_calls = [
        entry
        for table in (cuda_calls, backward, scatter_gather, outside_mode, saving)
        for entry in table.emulated_calls()
    ]
    return [
        *patches_for(emulated_calls),
        *backward.class_patches(),
        *outside_mode.class_patches(),
        *cuda_classes.class_patches(),
        *legacy.class_patches(),
    ]


@contextmanager
def _patching() -> Iterator[None]:
    with patched(_all_patches()), patched_on_import(dtensor.rows()):
        yield


torch_patches = Shared(_patching)
