"""Two ways to tell rounding from a fault: float32 in place of half precision, and added noise of rounding's size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_autocast
from dpaudit.dp.emulator.runs import HALF
from dpaudit.sandbox.writes import WriteLog, address

Compute = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def widened(
    compute: Compute, cast: Compute, writes: WriteLog, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Compute an operation with its half-precision operands cast to float32, and return the result."""
    upcast = []

    def wide(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(wide, value))
        if isinstance(value, Tensor) and value.dtype in HALF:
            upcast.append(cast(Tensor.float, (value,), {}))
            return upcast[-1]
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
    with no_autocast():
        wide_args, wide_kwargs = wide(args), {name: wide(value) for name, value in kwargs.items()}
        writes.latest.clear()
        result = compute(func, wide_args, wide_kwargs)
    # A write must reach the operand itself.
    return compute(func, args, kwargs) if set(map(address, upcast)) & set(map(address, writes.latest)) else result


def add_jitter(tensor: Tensor, size: float, generator: torch.Generator) -> None:
    """Add relative noise in place. Whole numbers are left alone, as they may be labels, counts or a mask."""
    if tensor.is_floating_point() and private_tensors.is_dense(tensor) and 0 not in tensor.stride():
        with private_dispatcher.unobserved():
            noise = torch.randn(4099, generator=generator, device="cpu").to(tensor.device)
            noise = noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view(tensor.shape)
            tensor.data.addcmul_(
                torch.where(tensor.frac().nan_to_num_() != 0, tensor, 0), noise.to(tensor.dtype), value=size
            )
