"""Makes dropout draw its masks in a separate operation, so that they can be passed on.

A GPU's fused kernels hide them.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpaudit.core.patches import Patch, patched

__tracebackhide__ = True


def dropout(values: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Return the output and the mask, as ``torch.native_dropout`` does."""
    kept = torch.empty_like(values).bernoulli_(1 - share)
    return values * kept / (1 - share if share < 1 else 1), kept.bool()


def _attention(original: Any) -> Any:
    def attend(*args: Any, **kwargs: Any) -> Any:
        if not (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return original(*args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):
            return original(*args, **kwargs)

    return attend


def _recurrence(original: Any) -> Any:
    def forward(layers: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
        before = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = before and not (layers.training and layers.dropout)
        try:
            return original(layers, *args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = before

    return forward


def layers() -> AbstractContextManager[None]:
    """Return a block in which attention and recurrent layers apply dropout outside their fused kernels."""
    recurrent = (Patch(layer_class, "forward", _recurrence) for layer_class in (nn.RNN, nn.LSTM, nn.GRU))
    return patched([Patch(F, "scaled_dot_product_attention", _attention), *recurrent])
