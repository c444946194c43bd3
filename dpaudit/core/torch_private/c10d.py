"""Private names of torch.distributed: process groups, stores, backends and the operators of collectives."""

import importlib
import inspect
from collections.abc import Iterable, Iterator
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.torch_private.autograd import in_backward

# The c10d operators, each with the operation that it performs. Functional collectives are made of these.
OPERATIONS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "gather_": "gather",
    "scatter_": "scatter",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "monitored_barrier_": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
# Their schemas' names for what is sent, and for what is filled in.
INPUTS = ("tensors", "input", "inputs", "input_tensor", "input_tensors", "input_list")
OUTPUTS = ("tensors", "output", "outputs", "output_tensor", "output_tensors", "output_lists")

_DDP_CALLERS = ("torch.autograd.graph", "torch.nn.parallel.distributed", "torch.distributed.utils")

_c10d: Any = importlib.import_module("torch.distributed.distributed_c10d") if dist.is_available() else None

RENDEZVOUS = (_c10d, "rendezvous")
SET_DEFAULT_GROUP = (_c10d, "_update_default_pg")
AWAITED = (getattr(dist, "Work", None), torch._C.Future)  # their `wait` is compiled

MAKE_GROUP = (_c10d, "_new_process_group_helper")
DEFAULT_TIMEOUT = (_c10d, "_get_default_timeout")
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


def unboxed(process_group: Any) -> Any:
    return dist.ProcessGroup.unbox(process_group)


def reduction_name(reduce_op: Any) -> str:
    return dist.ReduceOp.RedOpType(reduce_op.op()).name if hasattr(reduce_op, "op") else ""


def _callers() -> Iterator[tuple[str, str]]:
    """The module and the function of each frame that led to the running collective, innermost first."""
    return ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames.outwards())


def _distributed_callers() -> list[tuple[str, str]]:
    """The innermost run of torch.distributed's own frames."""

    def is_distributed(caller: tuple[str, str]) -> bool:
        return caller[0].startswith("torch.distributed")

    inner = takewhile(lambda caller: caller[0] not in _DDP_CALLERS, _callers())
    return list(takewhile(is_distributed, dropwhile(lambda caller: not is_distributed(caller), inner)))


def is_made_by_ddp() -> bool:
    """Whether the running collective is one of DDP's reducer, which is C++, or of one of torch's hooks for it."""
    for module, function in _callers():
        if module in _DDP_CALLERS:
            return function not in ("forward", "_run_ddp_forward")
        if module.startswith("torch.distributed"):
            return any("ddp_comm_hooks" in module for module, _ in _distributed_callers())
    return in_backward()  # in a thread of autograd's


def is_functional() -> bool:
    return any(module == "torch.distributed._functional_collectives" for module, _ in _callers())


def object_function() -> str | None:
    """The name of the function, such as all_gather_object, that is sending a pickle with the running collective."""
    return next((name for _, name in _distributed_callers() if name.endswith(("_object", "_object_list"))), None)


def base_store() -> Any:
    """The rendezvous store under the default group's prefixes."""
    store = _c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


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
