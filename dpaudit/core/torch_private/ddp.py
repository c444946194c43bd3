"""Private names of DistributedDataParallel and its reducer."""

import re

from torch.nn.parallel import DistributedDataParallel

from dpaudit.core.torch_private.lookup import Feature

_DDP = "torch.nn.parallel.DistributedDataParallel"

_SHAPES = Feature("DDP's comparison of parameter shapes", used_by=[f"{_DDP}.__init__"])
VERIFY_PARAMETERS = _SHAPES.patch_point("torch.nn.parallel.distributed._verify_param_shape_across_processes")

_FORWARD = Feature("DDP's forward passes", used_by=[f"{_DDP}.forward"])
BEFORE_FORWARD, AFTER_FORWARD = _FORWARD.patch_points(f"{_DDP}._pre_forward", f"{_DDP}._post_forward")

_BUFFERS = Feature("DDP's broadcast of buffers", used_by=[f"{_DDP}.forward"])
BROADCAST_BUFFERS = _BUFFERS.patch_point(f"{_DDP}._distributed_broadcast_coalesced")

# Under Join, a rank that has run out of data answers the others' gradient reductions here.
_JOIN = Feature("uneven inputs under Join", used_by=[f"{_DDP}.join_hook"])
SHADOW_REDUCTION = _JOIN.patch_point(f"{_DDP}._match_all_reduce_for_bwd_pass")


def is_joining(ddp: DistributedDataParallel) -> bool:
    """Return whether the model is inside an enabled ``Join`` context."""
    return ddp._join_config.enable


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    """Return whether a communication hook replaces DDP's averaging of gradients."""
    return bool(getattr(ddp, "_comm_hooks", ()))


def averages_weights(ddp: DistributedDataParallel) -> bool:
    """Return whether the post-local SGD hook is registered, under which the ranks' weights differ by design."""
    return any("localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))


def awaited_gradients(ddp: DistributedDataParallel) -> tuple[list[int], bool]:
    """Return the indices of the parameters that an unfinished reduction waits for, and whether there are more.

    Only an error tells them, and it stops after 100.
    """
    try:
        if hasattr(ddp, "reducer"):
            ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        if listed := re.search(r"indices which did not receive grad for rank \d+:([\d ]+)(\.\.\.)?", str(error)):
            return [int(position) for position in listed[1].split()], bool(listed[2])
        if "!unmarked_param_indices.empty()" not in str(error):  # it has every gradient, and its collective has failed
            raise
    return [], False
