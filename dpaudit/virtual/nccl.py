"""Lets a script written for NCCL run on gloo while its GPUs are virtual, and refuses what NCCL refuses.

NCCL refuses two ranks on one GPU, so gloo stands in even where a real GPU backs the virtual ones.
``nccl_groups.py`` makes the process groups. A *form* is a kind of collective, whichever ProcessGroup method makes it:
see ``private_c10d.METHODS``.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private import cuda as private_cuda
from dpaudit.core.torch_private import ddp as private_ddp
from dpaudit.core.torch_private import lookup
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.trees import tensors_in
from dpaudit.observe.collectives import observing_collectives
from dpaudit.virtual import nccl_adapters, nccl_work
from dpaudit.virtual import nccl_checks as checks
from dpaudit.virtual.machine import Machine, active
from dpaudit.virtual.nccl_groups import background_group, group_patches, group_states
from dpaudit.virtual.rank_gpus import watching_rank_gpus
from dpaudit.virtual.sync_batch_norm import SyncBatchNorm

__tracebackhide__ = True

NCCL_VERSION = (2, 21, 5)  # what a torch that is built without NCCL answers

_OBJECT_FORMS = ("all_gather", "gather", "scatter", "broadcast")  # which carry pickles


@contextmanager
def nccl_on_gloo(machine: Machine) -> Iterator[None]:
    """Run the process groups that ask for NCCL on gloo in the block, with NCCL's checks."""
    with ExitStack() as stack:
        stack.enter_context(_emulation)
        stack.enter_context(watching_rank_gpus(machine))
        if machine.on_cpu:
            stack.enter_context(
                patched([Patch(*private_modules.SYNC_BATCH_NORM, lambda _: SyncBatchNorm, is_class=True)])
            )
        yield


def _collective(form: str, method: Any) -> Any:
    """Return a replacement for a ProcessGroup method, which applies NCCL's checks and adapts the call to gloo."""
    operation = form.removesuffix("_anysource")

    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := group_states.get(group)) is None or not args:
            return method(group, *args, **kwargs)
        with private_modes.no_function_modes():
            trusts_host = not private_autograd.in_backward() and not private_c10d.is_torchs_own_call(frames.outwards())
            tensors = tensors_in(args[:2])
            if form == "gather_single" and not tensors[0].numel():  # torch's untagged placeholder, except on the root
                del tensors[0]
            if not checks.check_devices(operation, group, tensors, trusts_host=trusts_host):
                if threading.current_thread() is threading.main_thread() or form not in _OBJECT_FORMS:
                    return method(group, *args, **kwargs)
                return getattr(background_group(group), method.__name__)(*args, **kwargs)
            checks.check_operands(form, operation, args)
            if getattr(args[-1], "config", None) is not None:  # it only tunes NCCL, and gloo refuses it
                args[-1].config = None
            work = nccl_adapters.on_gloo(form, method, group, *args, **kwargs)
        if state.coalesced is not None:
            state.coalesced.append(work)
        return work

    return call


def _verify_ddp_parameters(verify: Any) -> Any:
    """Return a replacement for DDP's check of parameter shapes, its first collective, which also checks devices."""

    def check(group: Any, parameters: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        if group in group_states:
            checks.check_devices("DistributedDataParallel", group, parameters[:1], trusts_host=True)
        return verify(group, parameters, *args, **kwargs)

    return check


def _refuse_window(new_window: Any) -> Any:
    """Return a ``ProcessGroup.new_window`` that says that it cannot be emulated: gloo has no one-sided operations."""

    def refuse(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group in group_states and (machine := active()):
            raise machine.refuse("NCCL's windows for one-sided communication")
        return new_window(group, *args, **kwargs)

    return refuse


def _accelerator(original: Any) -> Any:
    """Return a replacement that names CUDA as the accelerator, from which FSDP takes its default mesh and device."""
    return lambda *args: torch.device("cuda") if active() else original(*args)


def _barrier_on_host(barrier: Any) -> Any:
    """Return a ``barrier`` that claims the GPU in ``device_ids``, and then waits on the host."""

    def wait(group: Any, opts: Any = None, **kwargs: Any) -> Any:
        if not isinstance(opts, dist.BarrierOptions):
            return barrier(group, *filter(None, [opts]), **kwargs)
        for index in opts.device_ids[:1] if group in group_states else ():
            checks.claim_gpu("barrier", group, index)
        opts.device, opts.device_ids = torch.device("cpu"), []
        return barrier(group, opts)

    return wait


def _start_coalescing(start: Any) -> Any:
    """Return a replacement for the start of coalescing. gloo cannot coalesce, so the calls are made one by one."""

    def begin(group: Any, device: Any) -> None:
        if group not in group_states:
            return start(group, device)
        group_states[group].coalesced = []

    return begin


def _end_coalescing(end: Any) -> Any:
    """Return a replacement for the end of coalescing, whose result waits for all the calls since the start."""

    def finish(group: Any, device: Any) -> Any:
        if group not in group_states:
            return end(group, device)
        works, group_states[group].coalesced = group_states[group].coalesced or [], None
        return nccl_work.Messages(works, [])

    return finish


class ProcessGroupNCCL:
    """A stand-in for scripts that set NCCL's options, where torch is built without NCCL."""

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()


def _patches() -> Iterator[Patch]:
    group = dist.ProcessGroup
    yield from group_patches()
    yield Patch(*private_ddp.VERIFY_PARAMETERS, _verify_ddp_parameters)
    yield Patch(*private_cuda.ACCELERATOR, _accelerator, optional=True)
    yield Patch(group, "barrier", _barrier_on_host)
    yield Patch(group, "new_window", _refuse_window, optional=True)
    yield Patch(group, private_c10d.START_COALESCING, _start_coalescing)
    yield Patch(group, private_c10d.END_COALESCING, _end_coalescing)
    for name, form in private_c10d.METHODS.items():
        yield Patch(group, name, functools.partial(_collective, form), optional=True)
    if (is_nccl_available := lookup.find("torch.distributed.is_nccl_available")) and not is_nccl_available():
        yield Patch(dist, "is_nccl_available", lambda _: lambda: True)
        yield Patch(lookup.find("torch.cuda.nccl"), "version", lambda _: lambda: NCCL_VERSION)


@contextmanager
def _emulating() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patched(_patches()))
        stack.enter_context(observing_collectives(checks.check_compiled_call))
        stack.enter_context(nccl_adapters.functional_collectives())
        if not hasattr(dist, "ProcessGroupNCCL"):
            vars(dist)["ProcessGroupNCCL"] = ProcessGroupNCCL
            stack.callback(delattr, dist, "ProcessGroupNCCL")
        yield


_emulation = Shared(_emulating)
