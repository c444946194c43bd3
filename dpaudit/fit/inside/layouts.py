"""Works out the layouts of an operator's results with torch's meta kernels, and remembers them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private.operators import Op, op_name
from dpaudit.core.trees import tensors_in
from dpaudit.fit.inside.blanks import Layout

__tracebackhide__ = True

ALIAS: Any = object()  # in place of layouts: the results share memory with an argument
_MOST_REMEMBERED = 50_000
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_PLAIN = (int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)

_remembered: dict[Hashable, tuple[Any, list[Layout]]] = {}


def mapped(value: Any, cls: type, change: Callable[[Any], Any]) -> Any:
    """Return an operator's arguments or results with ``change`` applied to each instance of ``cls``."""
    if isinstance(value, cls):
        return change(value)
    if isinstance(value, list | tuple):
        items = [mapped(item, cls, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {name: mapped(item, cls, change) for name, item in value.items()} if isinstance(value, dict) else value


def _key(values: Any, keeps_floats: bool) -> Hashable:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(_key(value, keeps_floats))
        else:
            is_kept = isinstance(value, _PLAIN) or (keeps_floats and isinstance(value, float))
            parts.append((type(value), value if is_kept else None))
    return tuple(parts)


def result_layouts(op: Op, args: Any, kwargs: dict[str, Any], is_elementwise: bool) -> tuple[Any, list[Layout]]:
    """Return the call's result with a ``Layout`` in place of each tensor, or ``ALIAS``; and those layouts as a list.

    Raises what the real kernel would for shapes that do not match, and NotImplementedError if there is no meta kernel.
    """
    key = op, _key((*args, *kwargs.items()), not is_elementwise)
    if (known := _remembered.get(key)) is None:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        is_stricter = op_name(op) == private_memory.GROUPED_PRODUCT and args[0].dtype is not torch.bfloat16
        known = _remembered[key] = (_by_way_of_bfloat16 if is_stricter else _from_meta_kernel)(op, args, kwargs)
    return known


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _from_meta_kernel(op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Layout]]:
    args, kwargs = mapped((args, kwargs), Tensor, _on_meta)
    kwargs.pop("pin_memory", None)
    schema = private_memory.schema_of(op)
    if any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments):
        kwargs["device"] = torch.device("meta")
    result = op(*args, **kwargs)
    if op_name(op) in ("convolution", "convolution_backward"):
        result = _in_format_of_operands(result, args[:2] if op_name(op) == "convolution" else args[1:3])
    given = [tensor.untyped_storage() for tensor in tensors_in(args)]
    results = tensors_in([result])
    if not schema.is_mutable and any(tensor.untyped_storage() is storage for tensor in results for storage in given):
        return ALIAS, []
    return mapped(result, Tensor, Layout.of), list(map(Layout.of, results))


def _by_way_of_bfloat16(op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Layout]]:
    """Return the layout of a result whose meta kernel takes only bfloat16, though CUDA's takes any float."""
    halves = mapped(args, Tensor, lambda tensor: _on_meta(tensor).bfloat16() if tensor.is_floating_point() else tensor)
    layout = Layout.contiguous(_from_meta_kernel(op, halves, kwargs)[0].shape, args[0].dtype)
    return layout, [layout]


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether cuDNN would take this input or weight of a convolution to be in the channels-last format."""
    if (memory_format := CHANNELS_LAST.get(tensor.dim())) is None:
        return False
    return tensor.is_contiguous(memory_format=memory_format) and not tensor.is_contiguous()


def _in_format_of_operands(result: Any, operands: list[Tensor]) -> Any:
    """Return a convolution's results as channels last if its input or weight is. Meta kernels do not know of cuDNN."""
    rank = operands[0].dim()
    memory_format = CHANNELS_LAST[rank] if any(map(is_channels_last, operands)) else torch.contiguous_format
    return mapped(
        result,
        Tensor,
        lambda tensor: tensor.contiguous(memory_format=memory_format) if tensor.dim() == rank else tensor,
    )
