"""Private names of torch.distributed: process groups, stores, backends and the operators of collectives."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.torch_private.autograd import in_backward
from dpaudit.core.torch_private.lookup import Feature, find
from dpaudit.core.torch_private.operators import operator_names

# The c10d operators, each with the operation that it performs. Functional collectives are made of these.
KNOWN_OPERATIONS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "gather_": "gather",
    "gather_into_tensor_": "gather",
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


def collective_operators() -> dict[str, str]:
    """Return each of this torch's c10d operators that takes a process group, with the operation that it performs.

    One that a later release adds goes by its own name, so the ranks are still compared on where they call it.
    """
    operations = {}
    for qualified_name in operator_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace == "c10d":
            packet, _, overload = name.partition(".")
            schema = getattr(getattr(torch.ops.c10d, packet), overload or "default")._schema
            if any(argument.name == "process_group" for argument in schema.arguments):
                operations[name] = KNOWN_OPERATIONS.get(packet, packet.strip("_"))
    return operations


OPERATIONS = collective_operators()
# Their schemas' names for what is sent, and for what is filled in.
INPUTS = ("tensors", "input", "inputs", "input_tensor", "input_tensors", "input_list")
OUTPUTS = ("tensors", "output", "outputs", "output_tensor", "output_tensors", "output_lists")

_C10D = "torch.distributed.distributed_c10d"
_INIT_PROCESS_GROUP = ["torch.distributed.init_process_group"]

_JOB = Feature("the ranks of a distributed job", used_by=_INIT_PROCESS_GROUP)
RENDEZVOUS = _JOB.patch_point(f"{_C10D}.rendezvous")
SET_DEFAULT_GROUP = _JOB.patch_point(f"{_C10D}._update_default_pg")
_world = find(f"{_C10D}._world")
_default_store = find(f"{_C10D}._get_default_store") or (lambda: _world.pg_map[dist.group.WORLD][1])

# The classes whose `wait` is C++, so that a rank which is stuck in it shows no frame.
_WAITS = Feature("ranks that are stuck in wait()")
AWAITED = (find("torch.distributed.Work", _WAITS), find("torch._C.Future", _WAITS))

_NCCL = Feature("NCCL's rules on virtual GPUs", used_by=_INIT_PROCESS_GROUP)
MAKE_GROUP = _NCCL.patch_point(f"{_C10D}._new_process_group_helper")
DEFAULT_TIMEOUT = _NCCL.patch_point(f"{_C10D}._get_default_timeout")
_BackendConfig = find(f"{_C10D}.BackendConfig")
# Attributes of ProcessGroup.
DEVICE_TYPES, START_COALESCING, END_COALESCING = "_device_types", "_start_coalescing", "_end_coalescing"

# ProcessGroup's methods, each with the collective that it performs. No release of torch has them all.
METHODS = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), "all_reduce"),
    **dict.fromkeys(("all_gather_single", "_allgather_base"), "all_gather_single"),
    **dict.fromkeys(("reduce_scatter_single", "_reduce_scatter_base"), "reduce_scatter_single"),
    **dict.fromkeys(("all_to_all_single", "alltoall_base"), "all_to_all_single"),
    **dict.fromkeys(("gather_single", "gather_into_tensor"), "gather_single"),
    **dict.fromkeys(
        ("allgather_coalesced", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
        "all_gather_coalesced",
    ),
    **dict.fromkeys(("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"), "reduce_scatter_coalesced"),
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{name: name for name in ("reduce", "broadcast", "gather", "scatter", "reduce_scatter", "send", "recv")},
    "recv_anysource": "recv_anysource",
}

# The functional collectives that only move data, and their namespace in torch.ops.
FUNCTIONAL, FUNCTIONAL_MOVES = "_c10d_functional", ("all_gather_into_tensor", "all_to_all_single", "broadcast")
# The operator behind the functional all_gather, and so behind DTensor's.
COALESCED_ALL_GATHER = "allgather_into_tensor_coalesced_"

# The modules in which DDP's own collectives start.
_DDP_CALLERS = ("torch.autograd.graph", "torch.nn.parallel.distributed", "torch.distributed.utils")
# The modules that only pass a collective on from its real caller.
_PASSING_ON = ("dpaudit.", "torch.overrides.", "torch.distributed.c10d_logger.", "torch.distributed.distributed_c10d.")


def unboxed(process_group: Any) -> Any:
    """Return the ProcessGroup inside the ScriptObject that a c10d operator is given."""
    return dist.ProcessGroup.unbox(process_group)


def reduction_name(reduce_op: Any) -> str:
    """Return the name of a c10d operator's reduction, such as ``SUM``, or "" if it has none."""
    if reduce_op is None or hasattr(reduce_op, "op"):
        return "" if reduce_op is None else _reduction_named(reduce_op.op())
    # In old releases the operator's argument is opaque, but that of the Python function which called it is not.
    callers = (frame for frame in frames.outwards() if frame.f_globals is vars(dist.distributed_c10d))
    return next((getattr(frame.f_locals.get("op"), "name", "") for frame in callers), "")


@cache
def _reduction_named(number: int) -> str:
    return dist.ReduceOp.RedOpType(number).name


def _callers() -> Iterator[tuple[str, str]]:
    """Yield the module and the function of each frame that led to the running collective, innermost first."""
    return ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames.outwards())


def _distributed_callers() -> list[tuple[str, str]]:
    """Return the innermost run of torch.distributed's own frames."""
    callers = []
    for frame in frames.outwards():
        if (module := frame.f_globals.get("__name__", "")) in _DDP_CALLERS:
            break
        if module.startswith("torch.distributed"):
            callers.append((module, frame.f_code.co_name))
        elif callers:
            break
    return callers


def is_made_by_ddp() -> bool:
    """Return whether the running collective comes from DDP's C++ reducer, or from one of torch's hooks for it."""
    for module, function in _callers():
        if module in _DDP_CALLERS:
            return function not in ("forward", "_run_ddp_forward")
        if module.startswith("torch.distributed"):
            return any("ddp_comm_hooks" in module for module, _ in _distributed_callers())
    return in_backward()  # in a thread of autograd's


def is_functional() -> bool:
    """Return whether the running collective is a functional one, as those of DTensor are."""
    return any(module == "torch.distributed._functional_collectives" for module, _ in _callers())


def object_function() -> str | None:
    """Return the function, such as ``all_gather_object``, whose pickle the running collective sends, or None."""
    return next((name for _, name in _distributed_callers() if name.endswith(("_object", "_object_list"))), None)


def base_store() -> Any:
    """Return the rendezvous store under the default group's prefixes."""
    store = _default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def gloo_method(form: str) -> Any:
    """Return the unpatched method of ProcessGroup that performs a collective of ``METHODS``."""
    name = next(name for name, its_form in METHODS.items() if its_form == form and hasattr(dist.ProcessGroup, name))
    return inspect.unwrap(getattr(dist.ProcessGroup, name))


def backend_for(group: Any, device: torch.device) -> Any:
    """Return a group's backend for a device. Its methods do not go through the dispatcher."""
    return group._get_backend(device)


def backends_by_device(backend: Any) -> dict[str, str]:
    """Return the backend for each device type, for the ``backend`` argument of ``init_process_group``."""
    return dict(_BackendConfig(backend).get_device_backend_map())


def rename_backend(group: Any, backend: Any) -> None:
    """Make ``get_backend`` and ``get_backend_config`` answer as if the group had been made with this backend."""
    _world.pg_map[group] = backend, _world.pg_map[group][1]
    _world.pg_backend_config[group] = str(_BackendConfig(backend))


def premul_factor(op: Any) -> Any:
    """Return the factor of a ``PREMUL_SUM`` reduction."""
    return op.__getstate__()[1]


def is_torchs_own_call(stack: Iterable[FrameType]) -> bool:
    """Return whether DDP, FSDP or the like makes the collective.

    Their tensors may come from C++, with no virtual device.
    """
    modules = (f"{frame.f_globals.get('__name__')}." for frame in stack)
    return next((module for module in modules if not module.startswith(_PASSING_ON)), "").startswith("torch.")


def timeout_of(process_group: Any) -> float | None:
    """Return the seconds after which the group's collectives give up, or None if its backends do not tell."""
    timeouts = []
    for device in {torch.device("cpu"), *process_group._device_types}:  # virtual GPUs hide the CPU's backend
        with suppress(RuntimeError, AttributeError):  # no backend for the device, or one without options
            timeouts.append(backend_for(process_group, device).options._timeout.total_seconds())
    return min(timeouts, default=None)


def collectives_that_bypass_function_modes() -> tuple[str, ...]:
    """Return the names of the collectives of ``torch.distributed`` that only later releases show to a function mode."""
    if not dist.is_available() or "has_torch_function" in vars(dist.distributed_c10d):
        return ()
    return "all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather"
