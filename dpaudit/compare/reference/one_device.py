"""Patches torch and the launchers so that the reference runs on one device.

Most private functions here take the original callable, and return its replacement.
"""

import inspect
import math
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from dpaudit.core.imports import Row, patched_on_import
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import deepspeed as private_deepspeed
from dpaudit.core.torch_private.data_parallel import data_parallel_module
from dpaudit.processes import stores
from dpaudit.processes.in_process import auditing
from dpaudit.processes.plan import Plan
from dpaudit.virtual.machine import Machine, active

__tracebackhide__ = True

OnGroup = Callable[[int, int], None]  # gets the rank and the world size that the script asks for
OnDevices = Callable[[int], None]  # gets the number of GPUs or ranks that a call needs


def _first_gpu(original: Any) -> Any:
    """Map every GPU index to GPU 0."""
    return lambda machine, device: None if original(machine, device) is None else 0


def _data_parallel(on_devices: OnDevices, original: Any) -> Any:
    """Build each DataParallel on GPU 0 alone."""

    def initialise(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        on_devices(len(device_ids or ()))
        original(self, module, device_ids and [0], None, *args, **kwargs)

    return initialise


def _data_parallel_call(original: Any) -> Any:
    def call(
        module: Any, inputs: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return original(module, inputs, [0], None, *args, **kwargs)

    return call


def _group_of_one(on_group: OnGroup, original: Any) -> Any:
    """Make a process group of world size 1. A store of its own also keeps it out of the ranks' rendezvous.

    A process that joins as a later rank, as one that ``multiprocessing.Process`` has started, ends here.
    """
    signature = inspect.signature(original)

    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        rank = given.get("rank", -1) if given.get("rank", -1) >= 0 else int(os.environ.get("RANK", "0"))
        on_group(rank, max(given.get("world_size", -1), int(os.environ.get("WORLD_SIZE", "1"))))
        if rank:
            raise SystemExit
        return original(**given | {"init_method": None, "store": stores.for_one_rank(), "rank": 0, "world_size": 1})

    return init_process_group


def _new_group(on_devices: OnDevices, original: Any) -> Any:
    def new_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        on_devices(0 if ranks is None else int(max(ranks, default=-1)) + 1)
        return original(None if ranks is None else [0], *args, **kwargs)

    return new_group


def _mesh_of_ones(on_devices: OnDevices, original: Any) -> Any:
    def init_device_mesh(device_type: str, mesh_shape: Any, **kwargs: Any) -> Any:
        on_devices(math.prod(mesh_shape))
        return original(device_type, (1,) * len(mesh_shape), **kwargs)

    return init_device_mesh


def _mesh_of_one_rank(original: Any) -> Any:
    def initialise(self: Any, device_type: str, mesh: Any = None, *args: Any, **kwargs: Any) -> None:
        if mesh is not None:
            mesh = torch.zeros((1,) * torch.as_tensor(mesh, device="cpu").ndim, dtype=torch.int, device="cpu")
        original(self, device_type, mesh, *args, **kwargs)

    return initialise


class _EndedProcesses:
    """Stands in for the ProcessContext that ``spawn(join=False)`` returns."""

    def join(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


def _one_process(on_group: OnGroup, original: Any) -> Any:
    """Call the first worker in this process. Its arguments stay as they are, also one that counts the processes."""

    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *rest: Any, **options: Any) -> Any:
        if getattr(fn, "__module__", "").startswith(("lightning", "pytorch_lightning", "torch.")):
            return original(fn, args, 1, join, *rest, **options)
        if "WORLD_SIZE" in os.environ:
            on_group(0, nprocs)  # its arguments may still say so, where its process group will not
            os.environ["WORLD_SIZE"] = "1"
        fn(0, *args)
        return None if join else _EndedProcesses()

    return start_processes


def _one_worker(original: Any) -> Any:
    """Make torchrun start one worker, on a free port. accelerate's launcher uses torchrun too."""

    def initialise(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        config.rdzv_endpoint, config.nproc_per_node = f"127.0.0.1:{_free_port()}", 1
        original(self, config, *args, **kwargs)

    return initialise


def _one_slot(original: Any) -> Any:
    """Make DeepSpeed's launcher start one process, on a free port, whichever GPUs its options name."""

    def parse_args(*args: Any, **kwargs: Any) -> Any:
        options = original(*args, **kwargs)
        vars(options).update(include="", exclude="", num_gpus=1, master_port=_free_port())
        return options

    return parse_args


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _one_of_devices(on_devices: OnDevices, original: Any) -> Any:
    """Pass ``devices=1`` to Lightning's Trainer or Fabric."""

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        if "LT_DEVICES" in os.environ:  # set by `fabric run`, and must agree
            os.environ["LT_DEVICES"] = "1"
        on_devices(_devices_needed(kwargs.get("devices")))
        original(self, *args, **kwargs | {"devices": 1})

    return initialise


def _devices_needed(devices: object) -> int:
    """Return how many devices Lightning's argument needs: ``4``, ``"4"``, ``[2, 3]`` and ``"2,3"`` all need four."""
    numbers = [int(number) for number in re.findall(r"-?\d+", str(devices))]
    is_list = "," in str(devices) or (isinstance(devices, Sequence) and not isinstance(devices, str))
    return max(numbers, default=0) + (1 if is_list else 0)


def _without_remainder(original: Any) -> Any:
    """Keep accelerate from trimming the last batch by its own batch size: the reference's has no padding."""

    def begin(loader: Any) -> None:
        original(loader)
        loader.remainder = -1

    return begin


def _patches_on_import(on_group: OnGroup, on_devices: OnDevices) -> Iterator[Row]:
    """Yield (module, attribute, replacement) for the modules that are patched once they are imported."""
    yield "torch.distributed.device_mesh", "init_process_group", partial(_group_of_one, on_group)
    yield "torch.distributed.device_mesh", "DeviceMesh.__init__", _mesh_of_one_rank
    for module in ("torch.distributed", "torch.distributed.distributed_c10d"):
        yield module, "init_process_group", partial(_group_of_one, on_group)
        yield module, "new_group", partial(_new_group, on_devices)
    for package in ("torch.distributed", "torch.distributed.tensor", "torch.distributed._tensor"):
        yield package, "init_device_mesh", partial(_mesh_of_ones, on_devices)
        yield f"{package}.device_mesh", "init_device_mesh", partial(_mesh_of_ones, on_devices)
    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        yield module, "start_processes", partial(_one_process, on_group)
    yield "torch.distributed.launcher.api", "elastic_launch.__init__", _one_worker
    yield "deepspeed.launcher.runner", "parse_args", _one_slot
    for package in ("lightning.pytorch", "pytorch_lightning"):
        yield f"{package}.trainer.trainer", "Trainer.__init__", partial(_one_of_devices, on_devices)
    for package in ("lightning.fabric", "lightning_fabric"):
        yield f"{package}.fabric", "Fabric.__init__", partial(_one_of_devices, on_devices)
    yield "accelerate.data_loader", "DataLoaderStateMixin.begin", _without_remainder
    # The reference is given the global batch, whatever its micro-batch size says.
    yield *private_deepspeed.BATCH_ASSERTION, lambda original: lambda config: None


@contextmanager
def collapsed(
    session: Session, on_group: OnGroup = lambda rank, world_size: None, on_devices: OnDevices = lambda count: None
) -> Iterator[None]:
    """Run the block on one device, whatever it asks for. No option, variable or result of the script is changed."""
    patches = [
        Patch(Machine, "index_of", _first_gpu),
        Patch(nn.DataParallel, "__init__", partial(_data_parallel, on_devices)),
    ]
    patches += [Patch(owner, "data_parallel", _data_parallel_call) for owner in (nn.parallel, data_parallel_module)]
    with ExitStack() as stack:
        if active() is None and torch.cuda.device_count() > 1:
            stack.enter_context(auditing(session, Plan(gpus=1, audits=False)))
        stack.enter_context(patched(patches))
        stack.enter_context(patched_on_import(_patches_on_import(on_group, on_devices)))
        yield
