"""The workspaces of cuDNN's convolutions.

Tensor cores read the channels-last format, so for any other cuDNN transposes the input, the weight and the output
inside its workspace.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.fit.evidence import MIB
from dpaudit.fit.inside.layouts import is_channels_last

_PARTIAL_GRADIENTS = 8 * MIB  # of the weight, about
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
    is_product = x.dtype is torch.float32 and weight.shape[2:].numel() == 1 and set(arguments["stride"]) == {1}
    is_direct = x.shape[1] < _FEWEST_CHANNELS and weight.shape[-1] <= 3 and "output_mask" not in arguments
    is_transposed = not (is_product or is_direct or is_channels_last(x) or is_channels_last(weight))
    copies = x.nbytes + weight.nbytes + y.nbytes if is_transposed else 0
    for_input, for_weight, *_ = arguments.get("output_mask", (True, False))
    if for_input:
        yield copies
    if for_weight:
        yield copies + _PARTIAL_GRADIENTS
