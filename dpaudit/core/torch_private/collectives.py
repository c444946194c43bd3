"""Private torch names for seeing collectives at the dispatcher."""

from collections.abc import Iterator
from itertools import dropwhile, takewhile
from typing import Any

import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.torch_private import common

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
    return common.in_backward()  # in a thread of autograd's


def is_functional() -> bool:
    return any(module == "torch.distributed._functional_collectives" for module, _ in _callers())


def object_function() -> str | None:
    """The name of the function, such as all_gather_object, that is sending a pickle with the running collective."""
    return next((name for _, name in _distributed_callers() if name.endswith(("_object", "_object_list"))), None)
