"""Private names of optimizers and gradient clipping."""

from dpaudit.core import frames
from dpaudit.core.torch_private.lookup import Feature

_CLIPPING = Feature("gradient clipping", used_by=["torch.nn.utils.clip_grad_norm_"], since="2.6")
CLIP_GRADIENTS = _CLIPPING.patch_point("torch.nn.utils.clip_grad._clip_grads_with_norm_")

_FOREACH = Feature("foreach and fused optimizers on virtual GPUs")
GROUP_BY_DEVICE = _FOREACH.patch_point("torch._C._group_tensors_by_device_and_dtype")


def in_nested_step() -> bool:
    """Return, in an optimizer's hook, whether this step runs inside another optimizer's or a subclass's step."""
    steps = (frame for frame in frames.outwards() if frame.f_code.co_name == "wrapper")
    return sum(frame.f_globals["__name__"] == "torch.optim.optimizer" for frame in steps) > 1
