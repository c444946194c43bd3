"""Prepares a model for repeated runs, and afterwards puts everything back."""

import copy
import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from dpaudit.core import taps
from dpaudit.core.batch import Batch
from dpaudit.core.patches import Shared
from dpaudit.core.torch_private import modules as private
from dpaudit.dp import wrappers
from dpaudit.dp.emulator.fixed_draws import RandomState
from dpaudit.ops.checks.checker import OpChecks, any_open
from dpaudit.ops.evidence import Fault
from dpaudit.sandbox import weights
from dpaudit.sandbox.collectives import collectives_refused
from dpaudit.sandbox.journal import Journal, address
from dpaudit.sandbox.objects import Snapshot, is_lazy, is_scripted
from dpaudit.virtual.gpus import torch_patches
from dpaudit.virtual.machine import seen_by_this_thread
from dpaudit.virtual.tags import DeviceTag, clear_tag, set_tag, tag_carrier, tag_on

_Self = TypeVar("_Self", bound="Sandbox")


class FirstCallFailed(Exception):
    """The call that was to initialise lazy modules raised."""

    def __init__(self, error: Exception, faults: Sequence[Fault]) -> None:
        self.error, self.faults = error, faults


class Sandbox:
    """A context manager. Every run starts from the same state, and leaving restores the user's."""

    def __init__(self, target: wrappers.Target, batch: Batch, wake: bool) -> None:
        self.target = target
        self.module = private.uncompiled(target.module)
        self.compiled = self.module is not target.module
        self._batch, self._wake = batch, wake
        self.differentiable_inputs = {path for path, tensor in batch.tensors().items() if tensor.requires_grad}

    def __enter__(self: _Self) -> _Self:
        with ExitStack() as stack:
            stack.enter_context(seen_by_this_thread(None))
            stack.enter_context(taps.paused())
            stack.enter_context(_quiet_and_eager)
            tensors = chain(self.module.parameters(), self.module.buffers(), self._batch.tensors().values())
            self.backing = next((tensor.device for tensor in tensors), torch.device("cpu"))
            kind = self.backing.type
            if kind == "meta":
                raise ValueError("the model is on the meta device, so it has no values to compare")
            self.grad = torch.is_grad_enabled()
            self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for manager in (torch.inference_mode(False), collectives_refused()):
                stack.enter_context(manager)
            stack.enter_context(torch.no_grad())
            stack.enter_context(_own_saved_tensors())
            # On a GPU, a bad index must be stopped before its kernel starts, or CUDA is lost to the process.
            # Checks that the caller opened must not report what our probes do.
            if kind != "cpu" or any_open():
                stack.enter_context(OpChecks(fatal_only=True))
            for each in {kind, "cuda"}:
                stack.enter_context(torch.autocast(each, enabled=False, cache_enabled=False))
            stack.enter_context(torch_patches)  # once for all runs
            with collector_paused():
                self._prepare(stack)
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _prepare(self, stack: ExitStack) -> None:
        self.scripted, self.lazy = is_scripted(self.module), is_lazy(self.module)
        if self.scripted or self.lazy:
            self.module = copy.deepcopy(self.module)
        self.snapshot = Snapshot(self.module, zip(Batch._fields, self._batch, strict=True))
        self.random = RandomState(self.backing, self.snapshot.generators)
        stack.callback(self.random.restore)
        stack.callback(self.snapshot.reset_to, self.snapshot.saved)
        for module in list(self.module.modules()):
            self.compiled |= private.make_eager(module)
            if isinstance(module, nn.DataParallel):
                module.device_ids = []
        if self.lazy:
            self._initialise_lazy_modules()
        for name, tensor in self.snapshot.tensors.items():
            if tag_on(carrier := tag_carrier(tensor)) is None:
                set_tag(carrier, DeviceTag(None if tensor.is_cpu else 0, name))
                stack.callback(clear_tag, carrier)
        self.tensors = weights.install(self.module, self._wake)
        self.addresses = {address(tensor) for tensor in self.tensors.values()} - {0}
        loose = {name: t for name, t in self.snapshot.tensors.items() if address(t) not in self.addresses}
        self.journal = Journal(self.tensors | loose)
        self.snapshot.saved = self.snapshot.read()

    def _initialise_lazy_modules(self) -> None:
        batch = self._batch.with_tensors(lambda _, tensor: tensor.detach().to(self.backing, copy=True))
        try:
            with torch.set_grad_enabled(self.grad), OpChecks(self.module, fatal_only=True) as guard:
                self.module(*batch.args, **batch.kwargs)
        except Exception as error:
            raise FirstCallFailed(error, guard.faults) from error
        self.random.restore()


@contextmanager
def _process_settings() -> Iterator[None]:
    """The model's warnings belong to the user's own call, not to each repetition."""
    with warnings.catch_warnings(), private.eager_functions():
        warnings.simplefilter("ignore")
        yield


_quiet_and_eager = Shared(_process_settings)


def _own_saved_tensors() -> AbstractContextManager[Any]:
    """Keep the audit's graphs from a caller's saved-tensor hooks, by which a checkpoint counts what it saves."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("refused while any are set"):
            return nullcontext()
    except RuntimeError:
        return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Replicas and snapshots are thousands of short-lived objects, which set off collections of the whole heap."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
