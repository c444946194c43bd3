"""Private names of optimizers and gradient clipping."""

from typing import Any

import torch

from dpaudit.core import frames

_C: Any = torch._C

CLIP_GRADIENTS = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")  # from torch 2.6 on
GROUP_BY_DEVICE = (_C, "_group_tensors_by_device_and_dtype")


def in_nested_step() -> bool:
    """For an optimizer's hook: whether another optimizer's step is under way, or a subclass's of the same one."""
    steps = (frame for frame in frames.outwards() if frame.f_code.co_name == "wrapper")
    return sum(frame.f_globals["__name__"] == "torch.optim.optimizer" for frame in steps) > 1
