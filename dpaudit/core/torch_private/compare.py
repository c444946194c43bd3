"""Private torch names that the comparison of whole scripts uses."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dpaudit.core.torch_private import common, fsdp, sharding

foreach_norm: Callable[[list[Tensor]], Any] = torch._foreach_norm


def submodules(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_modules", {})


def own_tensors(module: nn.Module, shards: dict[int, dict[str, Tensor]] | None = None) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers that have values. FSDP's ``shards`` stand in for what it has put in their places."""
    parameters = vars(module).get("_parameters", {}) if shards is None else fsdp.own_parameters(module, shards)
    for table in (parameters, vars(module).get("_buffers", {})):
        for name, tensor in table.items():
            if tensor is not None and not is_lazy(tensor):
                with common.no_function_modes():
                    has_values = not (tensor.is_meta or tensor.is_quantized)
                if has_values:
                    yield name, tensor


def class_name(module: nn.Module) -> str:
    return getattr(module, "original_name", None) or sharding.class_name(module)
