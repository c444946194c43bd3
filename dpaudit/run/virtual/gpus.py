"""Turns virtual GPUs on for the current thread: a function mode for tensors, and swaps for everything else."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dpaudit.run.patching import SharedSwaps, Swap
from dpaudit.run.torch_private import virtual as private
from dpaudit.run.torch_private.common import no_function_modes
from dpaudit.run.virtual import copies, cuda_calls, tensor_calls
from dpaudit.run.virtual.machine import Machine, this_thread


class VirtualGpus(Machine):
    """A context manager. Where several are nested, the innermost answers."""

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one torch function as it would run on these GPUs."""
        return tensor_calls.HANDLERS.get(func, tensor_calls.run)(self, func, args, kwargs)

    def __enter__(self) -> "VirtualGpus":
        with ExitStack() as stack:
            stack.enter_context(_swaps)
            stack.callback(setattr, this_thread, "machine", this_thread.machine)
            this_thread.machine = self
            stack.enter_context(_Mode(self))
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()


class _Mode(TorchFunctionMode):
    def __init__(self, gpus: VirtualGpus) -> None:
        super().__init__()
        self.gpus = gpus

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in tensor_calls.PLAIN or this_thread.machine is not self.gpus:
            return func(*args, **(kwargs or {}))
        return self.gpus.dispatch(func, args, kwargs or {})


def _run_backward(gpus: VirtualGpus, original: Any, *args: Any, **kwargs: Any) -> Any:
    """torch takes the mode off while it handles ``backward``, but hooks and checkpoints run user code in there."""
    before, gpus.in_backward = gpus.in_backward, True
    try:
        with _Mode(gpus), torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)
    finally:
        gpus.in_backward = before


def _unobserved(gpus: VirtualGpus, original: Any, *args: Any, **kwargs: Any) -> Any:
    with no_function_modes():
        return original(*args, **kwargs)


def _for_virtual_threads(emulate: Callable[..., Any], original: Any) -> Any:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        machine = this_thread.machine
        return original(*args, **kwargs) if machine is None else emulate(machine, original, *args, **kwargs)

    return call


def _all_swaps() -> Iterator[Swap]:
    # Checkpointing notes its tensors' devices inside an operation, so it must read them back the same way.
    autograd = [(*private.RUN_BACKWARD, _run_backward), (*private.CHECK_RECOMPUTED, _unobserved)]
    for owner, name, emulate in (*cuda_calls.entries(), *copies.entries(), *autograd):
        yield owner, name, functools.partial(_for_virtual_threads, emulate)


_swaps = SharedSwaps(_all_swaps)
