"""Determines the precision that a forward computed in, which sets its tolerances."""

import torch

from dpaudit.core.tolerances import BFLOAT16, FLOAT32, FLOAT64, TEN_BITS, Precision
from dpaudit.dp.emulator.runs import HALF, Forward
from dpaudit.virtual.tensor_calls import function_name


def precision_of(forward: Forward, device: torch.device, widened: bool) -> Precision:
    """Return the precision of a forward's coarsest arithmetic. If ``widened``, half precision counts as float32."""
    if torch.bfloat16 in forward.dtypes and not widened:
        return BFLOAT16
    if torch.float16 in forward.dtypes and not widened:
        return TEN_BITS
    if torch.float64 in forward.dtypes and not forward.dtypes & {torch.float32, torch.complex64, *HALF}:
        return FLOAT64
    if device.type == "cuda":
        uses_cudnn = any(function_name(func).startswith(("conv", "lstm", "gru", "rnn")) for func in forward.operations)
        if uses_cudnn or _multiplies_in_tf32(device):
            return TEN_BITS
    return FLOAT32


def _multiplies_in_tf32(device: torch.device) -> bool:
    """Return whether matmul uses TF32.

    It is measured, as torch has two sets of flags for it and refuses to read one after the other was set.
    """
    fine = torch.full((128, 128), 1 + 2**-20, device=device, dtype=torch.float32)
    return not torch.equal(fine @ torch.eye(128, device=device, dtype=torch.float32), fine)
