"""Private torch names that the audit of distributed jobs uses."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from dpaudit.core import frames
from dpaudit.core.torch_private import common

__all__ = ["BatchNorm", "LoaderIterator"]

_c10d: Any = importlib.import_module("torch.distributed.distributed_c10d") if dist.is_available() else None
_ddp: Any = importlib.import_module("torch.nn.parallel.distributed")

# Places that are patched, as (owner, attribute name).
RENDEZVOUS = (_c10d, "rendezvous")
SET_DEFAULT_GROUP = (_c10d, "_update_default_pg")
VERIFY_PARAMETERS = (_ddp, "_verify_param_shape_across_processes")
BEFORE_FORWARD = (DistributedDataParallel, "_pre_forward")
AFTER_FORWARD = (DistributedDataParallel, "_post_forward")
BROADCAST_BUFFERS = (DistributedDataParallel, "_distributed_broadcast_coalesced")
SHADOW_REDUCTION = (DistributedDataParallel, "_match_all_reduce_for_bwd_pass")
CLIP_GRADIENTS = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")  # from torch 2.6 on
START_PASS = (_SingleProcessDataLoaderIter, "__init__")
RESTART_PASS = (LoaderIterator, "_reset")  # with workers, every pass starts here
NEXT_BATCH = (LoaderIterator, "__next__")
NEXT_INDEX = (LoaderIterator, "_next_index")
AWAITED = (getattr(dist, "Work", None), torch._C.Future)  # their `wait` is compiled

# What torch.nn.functional's losses call, with the name users know and the position of the reduction.
LOSS_KERNELS = [
    (torch._C._nn, "cross_entropy_loss", "cross_entropy", 3),
    (torch._C._nn, "nll_loss_nd", "nll_loss", 3),
    (torch._C._nn, "mse_loss", "mse_loss", 2),
    (torch._C._nn, "l1_loss", "l1_loss", 2),
    (torch._C._nn, "smooth_l1_loss", "smooth_l1_loss", 2),
    (torch._C._nn, "huber_loss", "huber_loss", 2),
    (torch._C._nn, "binary_cross_entropy", "binary_cross_entropy", 3),
    (torch, "binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", 4),
    (torch, "kl_div", "kl_div", 2),
]
REDUCTIONS = ("none", "mean", "sum")

never_compiled: Callable[[Any], Any] = torch._disable_dynamo  # imports dynamo at the first call, and not before


def place_mode(mode: TorchFunctionMode, present: bool) -> None:
    """Put a mode under the others, or take it out, so that it need not nest with the script's own ``with`` blocks."""
    others = [
        one for one in reversed([_pop_mode() for _ in range(torch._C._len_torch_function_stack())]) if one is not mode
    ]
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)  # must stay the lowest
    at = sum(one is default_device for one in others[:1])
    for one in (*others[:at], *[mode] * present, *others[at:]):
        _push_mode(one)


def base_store() -> Any:
    """The rendezvous store under the default group's prefixes."""
    store = _c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def in_autograd_function() -> bool:
    """Whether this runs inside an autograd.Function, whose forward is where forward-mode gradients are off."""
    return common.in_backward() or not torch._C._is_fwd_grad_enabled()


def is_plain(tensor: Any) -> bool:
    """Whether it has values of its own that can be read now."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    )


def hides_kernels(model: torch.nn.Module) -> bool:
    """Whether it may run as TorchScript or as a compiled graph."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs")) or any(
        isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()
    )


def uses_batch(layer: torch.nn.Module) -> bool:
    """Whether it is a batch norm that takes its statistics from this rank's batch alone."""
    local = isinstance(layer, BatchNorm) and not isinstance(layer, torch.nn.SyncBatchNorm)
    scripted = getattr(layer, "original_name", "").startswith("BatchNorm")
    return (local or scripted) and (layer.training or layer.running_mean is None)


def in_nested_step() -> bool:
    """For an optimizer's hook: whether another optimizer's step is under way, or a subclass's of the same one."""
    steps = (frame for frame in frames.outwards() if frame.f_code.co_name == "wrapper")
    return sum(frame.f_globals["__name__"] == "torch.optim.optimizer" for frame in steps) > 1


def is_joining(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return bool(getattr(ddp, "_comm_hooks", ()))


def averages_weights(ddp: DistributedDataParallel) -> bool:
    return any("localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))


def awaited_gradients(ddp: DistributedDataParallel) -> tuple[list[int], bool]:
    """The positions of the parameters that an unfinished reduction still waits for, and whether there are more.

    Only an error tells them, and it stops after 100.
    """
    try:
        if hasattr(ddp, "reducer"):
            ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        if listed := re.search(r"indices which did not receive grad for rank \d+:([\d ]+)(\.\.\.)?", str(error)):
            return [int(position) for position in listed[1].split()], bool(listed[2])
        raise
    return [], False


def undrawn_indices(iterator: Any) -> Any:
    """What the sampler has yet to give in this pass."""
    return iterator._sampler_iter


def loader_parts(iterator: Any) -> tuple[Any, Any, int, int]:
    """The dataset, the sampler or batch sampler, the number of workers and the number of batches delivered."""
    return iterator._dataset, iterator._index_sampler, iterator._num_workers, iterator._num_yielded
