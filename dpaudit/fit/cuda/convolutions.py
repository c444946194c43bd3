"""The workspaces of cuDNN's convolutions.

Tensor cores read the channels-last format, so for any other cuDNN transposes the input, the weight and the output
inside its workspace. The exceptions are those that an H100 made for ResNet-50 and a U-Net.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.fit.evidence import MIB
from dpaudit.fit.inside.layouts import is_channels_last

_PARTIAL_GRADIENTS = 8 * MIB  # of the weight, about
_ALIGNMENT = 16  # bytes
_FEWEST_CHANNELS = 8  # for tensor cores


def workspaces(arguments: dict[str, Any], results: Sequence[Tensor]) -> Iterator[int]:
    """Yield the bytes of a convolution's workspace or, in backward, of one for each gradient in turn."""
    x, weight, y = (
        arguments["input"],
        arguments["weight"],
        arguments.get("grad_output", results[0] if results else None),
    )
    is_depthwise = arguments["groups"] == x.shape[1] > 1 and not arguments["transposed"]
    if y is None or not torch.backends.cudnn.enabled or is_depthwise:
        return
    copies = 0 if is_channels_last(x) or is_channels_last(weight) else x.nbytes + weight.nbytes + y.nbytes
    # A 1 x 1 convolution is a matrix product, which reads the tensors as they are if their rows are aligned.
    is_product = weight.shape[2:].numel() == 1 and set(arguments["stride"]) == {1}
    positions = x.shape[2:].numel()
    is_direct = x.shape[1] < _FEWEST_CHANNELS and weight.shape[-1] <= 3 and "output_mask" not in arguments
    for_input, for_weight, *_ = arguments.get("output_mask", (True, False))
    if for_input:
        yield 0 if is_direct or (is_product and not positions * x.itemsize % _ALIGNMENT) else copies
    if for_weight:
        has_odd_channels = x.dtype is torch.float32 and y.shape[1] * x.itemsize % _ALIGNMENT
        yield _PARTIAL_GRADIENTS + (0 if is_product and not (positions % 8 or has_odd_channels) else copies)
