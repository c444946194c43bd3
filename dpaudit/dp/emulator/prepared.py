"""A model in a sandbox, made ready for emulated replicas: eager, initialised, and with stand-ins for its weights."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from dpaudit.core.batch import Batch
from dpaudit.core.patches import Shared
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.dp import wrappers
from dpaudit.dp.emulator import weights
from dpaudit.ops.checks.checker import OpChecks, any_open
from dpaudit.ops.evidence import Fault
from dpaudit.sandbox.collectives import collectives_refused
from dpaudit.sandbox.rng import unseeded_generators_fixed
from dpaudit.sandbox.sandbox import Sandbox, collector_paused
from dpaudit.sandbox.writes import WriteLog, address
from dpaudit.virtual.gpus import torch_patches
from dpaudit.virtual.machine import active, seen_by_this_thread
from dpaudit.virtual.tags import DeviceTag, clear_tag, set_tag, tag_carrier, tag_on


class FirstCallFailed(Exception):
    """The call that was to initialise lazy modules raised."""

    def __init__(self, error: Exception, faults: Sequence[Fault]) -> None:
        self.error, self.faults = error, faults


class PreparedModel(Sandbox):
    def __init__(self, target: wrappers.Target, batch: Batch, wake: bool) -> None:
        """``wake`` opens gates that are still at zero, so that what lies behind them shows."""
        super().__init__(private_dynamo.uncompiled(target.module), zip(Batch._fields, batch, strict=True))
        self.target = target
        self.compiled = self.module is not target.module
        self._batch, self._wake = batch, wake
        self.replicas_wait = False  # for each other, as those of a synchronised batch norm do
        self.differentiable_inputs = {path for path, tensor in batch.tensors().items() if tensor.requires_grad}
        # On a machine with no GPU, what scatter reaches is taken to be on the first one, as it is in most scripts.
        reached = batch.scattered()
        has_gpu = active() is not None or any(not tensor.is_cpu for tensor in self.module.parameters())
        self.host_inputs = {
            path
            for path, tensor in batch.tensors().items()
            if tensor.is_cpu and (has_gpu or path not in reached or path[-1] == "batch_sizes")
        }

    def open(self, stack: ExitStack) -> None:
        stack.enter_context(seen_by_this_thread(None))
        stack.enter_context(_quiet)
        tensors = chain(self.module.parameters(), self.module.buffers(), self._batch.tensors().values())
        self.backing = next((tensor.device for tensor in tensors), torch.device("cpu"))
        kind = self.backing.type
        self.grad = torch.is_grad_enabled()
        autocasts = [each for each in ("cuda", kind) if torch.is_autocast_enabled(each)]
        self.autocast = torch.get_autocast_dtype(autocasts[0]) if autocasts else None
        for manager in (torch.inference_mode(False), collectives_refused()):
            stack.enter_context(manager)
        stack.enter_context(torch.no_grad())
        stack.enter_context(_own_saved_tensors())
        super().open(stack)
        # On a GPU, a bad index must be stopped before its kernel starts, or CUDA is lost to the process.
        # Checks that the caller opened must not report what our probes do.
        if kind != "cpu" or any_open():
            stack.enter_context(OpChecks(fatal_only=True))
        for each in {kind, "cuda"}:
            stack.enter_context(torch.autocast(each, enabled=False, cache_enabled=False))
        stack.enter_context(torch_patches)  # once for all runs
        stack.enter_context(unseeded_generators_fixed(self.random))
        with collector_paused():
            self._prepare(stack)

    def _prepare(self, stack: ExitStack) -> None:
        for module in list(self.module.modules()):
            self.compiled |= private_dynamo.make_eager(module)
            if isinstance(module, nn.DataParallel):
                module.device_ids = []
        if self.lazy:
            self._initialise_lazy_modules()
        for name, tensor in self.snapshot.reach.tensors.items():
            if not nn.parameter.is_lazy(tensor) and tag_on(carrier := tag_carrier(tensor)) is None:
                stack.callback(clear_tag, carrier)
                set_tag(carrier, DeviceTag(None if tensor.is_cpu else 0, name))
        self.tensors = weights.install(self.module, self._wake)
        parameters = ((name, tensor) for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter))
        self.woke = self._wake and any(
            address(tensor) != address(self.users_tensors.get(name, tensor)) for name, tensor in parameters
        )
        self.addresses = {address(tensor) for tensor in self.tensors.values()} - {0}
        # The user's own weights come second, so that a write goes by its stand-in's name.
        originals = {
            f"the original {name}" if name in self.tensors else name: t for name, t in self.users_tensors.items()
        }
        self.writes = WriteLog(self.tensors | originals)
        self.snapshot.start_here()

    def _initialise_lazy_modules(self) -> None:
        batch = self._batch.with_tensors(lambda _, tensor: tensor.detach().to(self.backing, copy=True))
        self.writes = WriteLog(self.users_tensors)
        try:
            with (
                self.writes.watching(),
                torch.set_grad_enabled(self.grad),
                OpChecks(self.module, fatal_only=True) as guard,
            ):
                self.module(*batch.args, **batch.kwargs)
        except Exception as error:
            raise FirstCallFailed(error, guard.faults) from error
        self.writes.roll_back()
        self.random.restore()


@contextmanager
def _warnings_ignored() -> Iterator[None]:
    """The model's warnings belong to the user's own call, not to each repetition."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


_quiet = Shared(_warnings_ignored)


def _own_saved_tensors() -> AbstractContextManager[Any]:
    """Keep the audit's graphs from a caller's saved-tensor hooks, by which a checkpoint counts what it saves."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("refused while any are set"):
            return nullcontext()
    except RuntimeError:
        return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
