"""Private names of DistributedDataParallel and its reducer."""

import importlib
import re
from typing import Any

from torch.nn.parallel import DistributedDataParallel

_ddp: Any = importlib.import_module("torch.nn.parallel.distributed")
VERIFY_PARAMETERS = (_ddp, "_verify_param_shape_across_processes")
BEFORE_FORWARD = (DistributedDataParallel, "_pre_forward")
AFTER_FORWARD = (DistributedDataParallel, "_post_forward")
BROADCAST_BUFFERS = (DistributedDataParallel, "_distributed_broadcast_coalesced")
SHADOW_REDUCTION = (DistributedDataParallel, "_match_all_reduce_for_bwd_pass")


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
