"""Stand-ins for the optimizers that DeepSpeed would compile at their first use, which takes minutes and ``nvcc``."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.imports import Row
from dpaudit.core.session import Session
from dpaudit.virtual import fused_adam, stand_ins
from dpaudit.virtual.stand_ins import StandIn

__tracebackhide__ = True

_FUSED_ADAM = StandIn("DeepSpeed's FusedAdam", "torch's fused Adam")
_CPU_ADAM = StandIn("DeepSpeedCPUAdam", "torch's fused Adam")


def _fused_adam(session: Session, chunk_size: int, flag: Tensor, lists: Sequence[Any], *settings: Any) -> None:
    lr, beta1, beta2, eps, step, is_decoupled, corrects_bias, weight_decay = settings
    session.note(_FUSED_ADAM.entry)
    for tensors in zip(*lists, strict=True):
        fused_adam.update(tensors, step, lr, (beta1, beta2), eps, weight_decay, corrects_bias, is_decoupled)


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
        is_decoupled = self._is_decoupled[number]
        fused_adam.update(tensors, step, lr, (beta1, beta2), eps, weight_decay, corrects_bias, is_decoupled)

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
