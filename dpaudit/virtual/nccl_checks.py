"""Checks a collective's devices, layouts and dtypes against what NCCL takes. ``nccl_rules.py`` words the refusals."""

from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core.trees import tensors_in
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.virtual import nccl_rules as rules
from dpaudit.virtual.machine import active
from dpaudit.virtual.nccl_adapters import REDUCTIONS, is_float8
from dpaudit.virtual.nccl_groups import group_states
from dpaudit.virtual.operators import dtype_name
from dpaudit.virtual.rank_gpus import gpu_name

__tracebackhide__ = True

# For each form, the positions of the arguments that NCCL needs contiguous, and of those whose axes may be in any order.
_CONTIGUOUS = {
    **dict.fromkeys(("all_reduce", "reduce", "broadcast", "reduce_scatter"), (0,)),
    **dict.fromkeys(("all_gather_single", "gather_single", "all_to_all_single", "all_to_all"), (0, 1)),
    **dict.fromkeys(("all_gather", "gather"), (1,)),
}
_ONE_BLOCK = {
    **dict.fromkeys(("send", "recv", "gather"), (0,)),
    **dict.fromkeys(("scatter", "reduce_scatter_single"), (0, 1)),
}
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_REDUCED_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2) if torch.__version__ >= "2.8" else ()


def _refuse(refusal: rules.Refusal) -> None:
    if machine := active():
        machine.reject(*refusal)


def check_devices(operation: str, group: Any, tensors: list[torch.Tensor], *, trusts_host: bool = False) -> bool:
    """Check the devices of a collective's tensors. Return False if the call is gloo's, in a group with both backends.

    ``trusts_host`` says that a tensor without a GPU tag really is on the host, and was not just made in C++.
    """
    if (machine := active()) is None:  # one of gloo's own threads, in a hook's callback
        return True
    tags = [machine.tag_of(tensor) for tensor in tensors]
    if any(tag.index is None for tag in tags):
        if group_states[group].takes_host_tensors:
            return False
        if trusts_host:
            _refuse(rules.host_tensor(operation))
    for tag in tags:
        if tag.index is not None and tag.certain:
            claim_gpu(operation, group, tag.index)
    return True


def claim_gpu(operation: str, group: Any, index: int) -> None:
    """Record that this rank uses a GPU in a group, and refuse it if another rank on the node does.

    The second rank to use a GPU finds the first one's name in the store, and only that rank raises.
    """
    if index not in (state := group_states[group]).gpus:
        rank = dist.get_rank()
        first = int(state.store.compare_set(f"dpaudit/{gpu_name(index)}", "", str(rank)))
        if first != rank:
            machine = active()
            _refuse(rules.shared_gpu(operation, [first, rank], index, bool(machine and machine.has_set_device)))
        state.gpus.add(index)


def _is_one_block(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is contiguous for some order of its axes."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def check_operands(form: str, operation: str, args: tuple[Any, ...]) -> None:
    """Refuse the layouts, dtypes and reductions that gloo takes and NCCL does not."""

    def tensors_at(positions: tuple[int, ...]) -> list[torch.Tensor]:
        return tensors_in([args[position] for position in positions if position < len(args)])

    if form == "recv_anysource":
        _refuse(rules.any_source())
    for tensor in tensors_at((0, 1)):
        if tensor.layout is not torch.strided:
            return _refuse(rules.sparse(operation, by_ddp=False))
        if tensor.dtype == torch.int16:
            _refuse(rules.short_integers(operation))
        if form in REDUCTIONS and is_float8(tensor) and tensor.dtype not in _REDUCED_FLOAT8:
            _refuse(rules.float8_reduction(operation, dtype_name(tensor.dtype)))
    for tensor in tensors_at(_CONTIGUOUS.get(form, ())):
        if not any(tensor.is_contiguous(memory_format=layout) for layout in _LAYOUTS):
            _refuse(rules.not_contiguous(operation, tuple(tensor.shape), tensor.stride()))
    for tensor in tensors_at(_ONE_BLOCK.get(form, ())):
        if not _is_one_block(tensor):
            _refuse(rules.has_gaps(operation, tuple(tensor.shape), tensor.stride()))
    if hasattr(args[-1], "reduceOp") and (op := args[-1].reduceOp.op.name) in ("BAND", "BOR", "BXOR"):
        _refuse(rules.bitwise(operation, op))


def check_compiled_call(call: CollectiveCall) -> None:
    """Refuse a sparse tensor in a collective that may have begun in C++, as DDP's do, and passed no Python method."""
    sparse = [tensor for tensor in call.inputs if tensor.is_sparse]
    if not sparse or (machine := active()) is None or (state := group_states.get(call.process_group)) is None:
        return
    if not state.takes_host_tensors or machine.tag_of(sparse[0]).index is not None:
        _refuse(rules.sparse(call.operation, call.by_ddp and call.operation == "all_reduce"))
