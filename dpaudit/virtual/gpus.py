"""Turns virtual GPUs on for the current thread: a function mode for tensors, and patches for everything else."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.core.torch_private import virtual as private
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import autocast, cuda_calls, legacy, saving, scatter_gather, tensor_calls, unseen_calls
from dpaudit.virtual.machine import Entry, Machine, seen_by_this_thread, this_thread
from dpaudit.virtual.tags import HOST, DeviceTag


class VirtualGpus(Machine):
    """A context manager. Where several are nested, the innermost answers."""

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one torch function as it would run on these GPUs."""
        try:
            return tensor_calls.HANDLERS.get(func, tensor_calls.run)(self, func, args, kwargs)
        except RuntimeError as error:
            if self.on_cpu and (retry := autocast.other_way(func, kwargs, error)):
                return retry(self, func, args, kwargs)
            raise

    @contextmanager
    def serving_this_thread(self) -> Iterator[None]:
        with seen_by_this_thread(self), _Mode(self):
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
    def __init__(self, gpus: VirtualGpus) -> None:
        super().__init__()
        self.gpus = gpus

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in tensor_calls.PLAIN or this_thread.machine is not self.gpus:
            return func(*args, **(kwargs or {}))
        return self.gpus.dispatch(func, args, kwargs or {})


def _run_backward(gpus: VirtualGpus, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
    """torch takes the mode off while it handles ``backward``, but hooks and checkpoints run user code in there."""
    index = next((gpus.tag_of(root).index for root in tensors_in(roots)), None)
    before = gpus.in_backward, gpus.gradient_tag
    gpus.in_backward, gpus.gradient_tag = True, HOST if index is None else DeviceTag(index, certain=False)
    try:
        with _Mode(gpus), torch.autograd.set_multithreading_enabled(False):
            return original(roots, *args, **kwargs)
    finally:
        gpus.in_backward, gpus.gradient_tag = before


def _for_virtual_threads(emulate: Callable[..., Any]) -> Callable[[Any], Any]:
    """How to replace a function by one that is emulated in threads with virtual GPUs, and itself in the others."""

    def replace(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            machine = this_thread.machine
            return original(*args, **kwargs) if machine is None else emulate(machine, original, *args, **kwargs)

        return call

    return replace


def patches_for(entries: Iterable[Entry]) -> list[Patch]:
    return [Patch(owner, name, _for_virtual_threads(emulate)) for owner, name, emulate in entries]


@functools.cache
def _all_patches() -> list[Patch]:
    tables = (cuda_calls, autocast, scatter_gather, unseen_calls, saving)
    entries = [*(entry for table in tables for entry in table.entries()), (*private.RUN_BACKWARD, _run_backward)]
    return [*patches_for(entries), *cuda_calls.class_patches(), *legacy.class_patches()]


torch_patches = Shared(lambda: patched(_all_patches()))
