"""Private torch names that the emulation of NCCL uses."""

import importlib
import inspect
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = importlib.import_module("torch.distributed.distributed_c10d") if dist.is_available() else None
_ddp: Any = importlib.import_module("torch.nn.parallel.distributed")

# Places that are patched, as (owner, attribute name).
MAKE_GROUP = (_c10d, "_new_process_group_helper")
DEFAULT_TIMEOUT = (_c10d, "_get_default_timeout")
VERIFY_PARAMETERS = (_ddp, "_verify_param_shape_across_processes")
SYNC_BATCH_NORM = (torch.nn.modules.batchnorm, "sync_batch_norm")
ACCELERATOR = (torch._C, "_get_accelerator")  # where FSDP's default mesh and device come from
# Attributes of ProcessGroup.
DEVICE_TYPES, START_COALESCING, END_COALESCING = "_device_types", "_start_coalescing", "_end_coalescing"

# ProcessGroup's methods, each with its form. No torch version has them all.
METHODS = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), "all_reduce"),
    **dict.fromkeys(("all_gather_single", "_allgather_base"), "all_gather_single"),
    **dict.fromkeys(("reduce_scatter_single", "_reduce_scatter_base"), "reduce_scatter_single"),
    **dict.fromkeys(("all_to_all_single", "alltoall_base"), "all_to_all_single"),
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{name: name for name in ("reduce", "broadcast", "gather", "scatter", "reduce_scatter", "send", "recv")},
    "recv_anysource": "recv_anysource",
}

_PASSING_ON = ("dpaudit.", "torch.overrides.", "torch.distributed.c10d_logger.", "torch.distributed.distributed_c10d.")


def gloo_method(form: str) -> Any:
    """A method of ProcessGroup, as it is without patches."""
    name = next(name for name, its_form in METHODS.items() if its_form == form and hasattr(dist.ProcessGroup, name))
    return inspect.unwrap(getattr(dist.ProcessGroup, name))


def backends_by_device(backend: Any) -> dict[str, str]:
    return dict(_c10d.BackendConfig(backend).get_device_backend_map())


def rename_backend(group: Any, backend: Any) -> None:
    """Make ``get_backend`` and ``get_backend_config`` answer as if the group had been made with this backend."""
    _c10d._world.pg_map[group] = backend, _c10d._world.pg_map[group][1]
    _c10d._world.pg_backend_config[group] = str(_c10d.BackendConfig(backend))


def premul_factor(op: Any) -> Any:
    return op.__getstate__()[1]


def is_torchs_own_call(stack: Iterable[FrameType]) -> bool:
    """Whether DDP, FSDP or the like makes the collective. Their tensors may come from C++, with no virtual device."""
    modules = (f"{frame.f_globals.get('__name__')}." for frame in stack)
    return next((module for module in modules if not module.startswith(_PASSING_ON)), "").startswith("torch.")
