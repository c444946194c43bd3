"""Takes the step of another library's fused Adam kernel with torch's. Such kernels compute in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

__tracebackhide__ = True

_MANY_STEPS = 1e9  # after which the bias correction is 1


@torch.no_grad()
def update(
    tensors: Sequence[Tensor],
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    corrects_bias: bool,
    is_decoupled: bool,
) -> None:
    """Update a weight and its two moments in float32. ``tensors`` are the gradient and those three."""
    gradient, weight, mean, square = (tensor.float() for tensor in tensors)
    steps_before = torch.tensor(step - 1.0 if corrects_bias else _MANY_STEPS, device=weight.device)
    (adamw if is_decoupled else adam)(
        *([weight], [gradient], [mean], [square], [], [steps_before]),
        fused=True,  # which, like those kernels, allocates nothing
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )
    for tensor, value in zip(tensors[1:], (weight, mean, square), strict=True):
        if tensor is not value:
            tensor.copy_(value)
