"""Stand-ins for the optimizers that DeepSpeed would compile at their first use, which takes minutes and ``nvcc``."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from dpaudit.core.imports import Row
from dpaudit.core.session import Session
from dpaudit.virtual import stand_ins
from dpaudit.virtual.stand_ins import StandIn

__tracebackhide__ = True

_FUSED_ADAM = StandIn("DeepSpeed's FusedAdam", "torch's fused Adam")
_CPU_ADAM = StandIn("DeepSpeedCPUAdam", "torch's fused Adam")
_MANY_STEPS = 1e9  # after which the bias correction is 1


@torch.no_grad()
def _adam(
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
        fused=True,  # which, like DeepSpeed's kernels, allocates nothing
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


def _fused_adam(session: Session, chunk_size: int, flag: Tensor, lists: Sequence[Any], *settings: Any) -> None:
    lr, beta1, beta2, eps, step, is_decoupled, corrects_bias, weight_decay = settings
    session.note(_FUSED_ADAM.entry)
    for tensors in zip(*lists, strict=True):
        _adam(tensors, step, lr, (beta1, beta2), eps, weight_decay, corrects_bias, is_decoupled)


class _CpuAdam:
    """The functions of DeepSpeed's ``cpu_adam`` module. It declines the optional ones, so DeepSpeed does without."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_decoupled: dict[int, bool] = {}  # by the optimizer's number

    def create_adam(self, number: int, *settings: Any) -> None:
        self._is_decoupled[number] = settings[5]

    def destroy_adam(self, number: int) -> None:
        self._is_decoupled.pop(number, None)

    def adam_update(self, number: int, step: int, *arguments: Any) -> None:
        lr, beta1, beta2, eps, weight_decay, corrects_bias, weight, gradient, mean, square = arguments
        self._session.note(_CPU_ADAM.entry)
        tensors = gradient, weight, mean, square
        _adam(tensors, step, lr, (beta1, beta2), eps, weight_decay, corrects_bias, self._is_decoupled[number])

    def adam_copy_supported(self) -> bool:
        return False

    def adam_grad_scale_supported(self) -> bool:
        return False


def _lacks_gpu() -> bool:
    return stand_ins.is_needed() or not torch.cuda.is_available()


def rows(session: Session) -> Iterator[Row]:
    """Yield the patches for ``patched_on_import``. They also apply to ranks that train on the CPU."""

    def loading(original: Any) -> Any:
        def load(builder: Any, *args: Any, **kwargs: Any) -> Any:
            if builder.name == "fused_adam" and _lacks_gpu():
                return SimpleNamespace(multi_tensor_adam=partial(_fused_adam, session))
            if builder.name == "cpu_adam" and _lacks_gpu():
                return _CpuAdam(session)
            return original(builder, *args, **kwargs)

        return load

    yield "deepspeed.ops.op_builder.builder", "OpBuilder.load", loading
    # Without its compiled all_reduce through shared memory, DeepSpeed uses torch's, which the audit sees.
    yield "deepspeed.comm.torch", "build_shm_op", lambda original: lambda: None
