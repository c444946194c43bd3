"""Prepares a sandboxed model for emulated replicas: eager, initialised, and with stand-ins for its weights."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from dpaudit.core.batch import Batch
from dpaudit.core.patches import Shared
from dpaudit.core.storage_tags import tag_carrier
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
from dpaudit.virtual.tags import DeviceTag, clear_tag, set_tag, tag_on


class FirstCallFailed(Exception):
    """The call that was to initialise lazy modules raised."""

    def __init__(self, error: Exception, faults: Sequence[Fault]) -> None:
        self.error, self.faults = error, faults


class PreparedModel(Sandbox):
    """A model in a sandbox that undoes all that the audit does to it.

    Once it is open, ``tensors`` has the stand-ins for its parameters and buffers, and ``backing`` is the real device
    that computes.
    """

    def __init__(self, target: wrappers.Target, batch: Batch, randomize_zero_weights: bool) -> None:
        """``randomize_zero_weights`` is for weights that are still zero, which hide the layers behind them."""
        super().__init__(private_dynamo.uncompiled(target.module), zip(Batch._fields, batch, strict=True))
        self.target = target
        self.compiled = self.module is not target.module
        self._batch, self._randomize_zero_weights = batch, randomize_zero_weights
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
        """Note the caller's device, grad mode and autocast, and enter the contexts that last for the whole audit."""
        stack.enter_context(seen_by_this_thread(None))
        stack.enter_context(_quiet)
        tensors = chain(self.module.parameters(), self.module.buffers(), self._batch.tensors().values())
        self.backing = next((tensor.device for tensor in tensors), torch.device("cpu"))
        backing_type = self.backing.type
        self.grad = torch.is_grad_enabled()
        autocasts = [device_type for device_type in ("cuda", backing_type) if torch.is_autocast_enabled(device_type)]
        self.autocast = torch.get_autocast_dtype(autocasts[0]) if autocasts else None
        for manager in (torch.inference_mode(False), collectives_refused()):
            stack.enter_context(manager)
        stack.enter_context(torch.no_grad())
        stack.enter_context(_private_saved_tensor_hooks())
        super().open(stack)
        # On a GPU, a bad index must be stopped before its kernel starts, or CUDA is lost to the process.
        # Checks that the caller opened must not report what our probes do.
        if backing_type != "cpu" or any_open():
            stack.enter_context(OpChecks(fatal_only=True))
        for device_type in {backing_type, "cuda"}:
            stack.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
        stack.enter_context(torch_patches)  # once for all runs
        stack.enter_context(unseeded_generators_fixed(self.random))
        with collector_paused():
            self._prepare(stack)

    def _prepare(self, stack: ExitStack) -> None:
        """Make the model eager, initialise lazy modules, tag tensors with devices, and install the stand-ins."""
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
        self.tensors = weights.install(self.module, self._randomize_zero_weights)
        parameters = ((name, tensor) for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter))
        self.randomized_zero_weights = self._randomize_zero_weights and any(
            address(tensor) != address(self.users_tensors.get(name, tensor)) for name, tensor in parameters
        )
        self.addresses = {address(tensor) for tensor in self.tensors.values()} - {0}
        # The user's own weights come second, so that a write goes by its stand-in's name.
        originals = {
            f"the original {name}" if name in self.tensors else name: tensor
            for name, tensor in self.users_tensors.items()
        }
        self.writes = WriteLog(self.tensors | originals)
        self.snapshot.start_here(spare_iterators=self.target.is_live)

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
    """Ignore all warnings. The model's warnings belong to the user's own call, not to each repetition."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


_quiet = Shared(_warnings_ignored)


def _private_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """Keep the audit's graphs from a caller's saved-tensor hooks, by which a checkpoint counts what it saves."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("refused while any are set"):
            return nullcontext()
    except RuntimeError:
        return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
