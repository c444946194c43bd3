"""The table of handlers for torch functions, and the handlers of those that read or change a tensor's device."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.virtual import backward, cudnn, kernels, legacy, operators, rules
from dpaudit.virtual.machine import Handler, Machine
from dpaudit.virtual.operators import FACTS, function_name, getter, named
from dpaudit.virtual.placement import PINNED, common_device, run, tag_result
from dpaudit.virtual.tags import set_tag

__tracebackhide__ = True
__all__ = ["DEVICE_INDEPENDENT", "HANDLERS", "function_name", "getter", "run"]

Args = Sequence[Any]
Kwargs = dict[str, Any]

# Questions about a tensor that have nothing to do with its device.
DEVICE_INDEPENDENT = named(
    "size dim numel stride is_contiguous is_floating_point is_complex __len__ __hash__", Tensor
) | {
    getter(name) for name in ("shape", "dtype", "ndim", "requires_grad", "is_nested", "is_sparse", "layout", "grad_fn")
}


def _device_query(on_gpu: Callable[[int], Any]) -> Handler:
    """Return a handler that answers ``on_gpu(index)`` for a tensor on a GPU, and asks torch about any other."""

    def handler(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
        index = machine.tag_of(args[0]).index
        return func(*args, **kwargs) if index is None else on_gpu(index)

    return handler


def _device_of(machine: Machine, tensor: Tensor) -> torch.device:
    index = machine.tag_of(tensor).index
    return tensor.device if index is None else torch.device("cuda", index)


def _to(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Emulate ``Tensor.to``, and return the tensor on the target device."""
    tensor, *rest = args
    options = dict(kwargs)
    target = options.pop("device", None)
    if rest and isinstance(rest[0], Tensor):
        target, rest = _device_of(machine, rest[0]), [rest[0].dtype, *rest[1:]]
    elif rest and not isinstance(rest[0], torch.dtype | type):
        target, *rest = rest
    if target is None:
        return run(machine, func, args, kwargs)
    index, tag = machine.index_of(target), machine.tag_of(tensor)
    if index is None and torch.device(target).type != "cpu":
        return func(tensor, target, *rest, **options)
    machine.has_chosen_gpu |= index is not None
    physical = "cpu" if index is None else machine.backing
    if tag.index == index and tag.certain:
        return tag_result(func(tensor, physical, *rest, **options), tag, [tag_carrier(tensor)])
    moved = func(tensor, physical, *rest[:2], **{**options, "copy": True})
    machine.place(tag_carrier(moved), index)
    return moved


def _cuda(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
    device = args[1] if len(args) > 1 else kwargs.get("device")
    if (index := machine.index_of(device)) is None:
        raise RuntimeError(f"Invalid device, must be cuda device, not {device}")
    return _to(machine, Tensor.to, (args[0], index), {"memory_format": kwargs.get("memory_format")})


def _type(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Emulate ``Tensor.type``, whose legacy type names include a device."""
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    index = machine.tag_of(tensor).index
    if wanted is None:
        name = func(tensor).replace("torch.cuda.", "torch.")
        return name if index is None else name.replace("torch.", "torch.cuda.")
    if isinstance(wanted, torch.dtype):
        return run(machine, func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__.rpartition('.')[2]}"
    gpu = machine.current if index is None else index
    target = gpu if ".cuda." in name else "cpu"
    dtype = torch.empty(0, device="cpu").type(name.replace(".cuda.", ".")).dtype
    return _to(machine, Tensor.to, (tensor, target, dtype), {})


def _device(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a call that parses a device, where a bare number means a GPU and a tensor means its own device."""

    def spelled(value: Any) -> Any:
        return f"cuda:{value}" if type(value) is int and value >= 0 else value

    if args and isinstance(args[0], Tensor):
        return (_device_of(machine, args[0]), *func(*args, **kwargs)[1:])
    kwargs = {name: spelled(value) if name == "device" else value for name, value in kwargs.items()}
    return func(*map(spelled, args[:1]), *args[1:], **kwargs)


def _host_operand(slot: str, error_type: type[Exception], problem: str) -> Handler:
    """Return a handler for an operation whose operand in ``slot`` must be on the host.

    ``problem`` is the text of the error, with ``{}`` for the operand's device.
    """

    def handler(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
        operand = dict(operators.slots(func, args, kwargs)).get(slot)
        if isinstance(operand, Tensor) and (tag := machine.tag_of(operand)).index is not None:
            if tag.certain and not kwargs.get("force"):
                machine.needs_host(function_name(func), error_type(problem.format(tag)), tag)
            moved = machine.move(operand, None)
            args, kwargs = private_pytree.tree_map(
                lambda value: moved if value is operand else value, (tuple(args), kwargs)
            )
        if func not in (private_operators.pack_padded_sequence, private_operators.pad_packed_sequence):
            return run(machine, func, args, kwargs)
        result = func(*args, **kwargs)
        for output, given in zip(result, args, strict=False):
            tag_result(output, machine.tag_of(given), [tag_carrier(given)])
        return result

    return handler


def _foreach(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a ``_foreach`` function. Each position of its lists is a separate operation, which has its own device."""
    lists = [value for value in args if isinstance(value, tuple | list) and value and isinstance(value[0], Tensor)]
    numbers = [value for value in args if isinstance(value, Tensor) and not value.dim()]
    tags = []
    for operands in zip(*lists, strict=False):
        tagged = [(operand, machine.tag_of(operand)) for operand in (*operands, *numbers)]
        needed = [tag for operand, tag in tagged if tag.index is not None or operand.dim()]
        tags.append(common_device(machine, func, needed or [tagged[0][1]]))
    result = func(*args, **kwargs)
    if not function_name(func).endswith("_"):
        for tensor, tag in zip(result, tags, strict=False):
            tag_result(tensor, tag, ())
    return result


def _set_data(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> None:
    """Emulate assignment to ``Tensor.data``, which moves the tensor to the new data's device."""
    tag = machine.tag_of(args[1])
    func(*args)
    if args[0].layout is not torch.strided:  # it has no storage to bring the tag along
        set_tag(tag_carrier(args[0]), tag)


def _pin_memory(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Return a tensor that is marked as pinned, and refuse one that is on a GPU."""
    tensor = args[0]
    if (tag := machine.tag_of(tensor)).index is not None and tag.certain:
        error = RuntimeError(f"cannot pin a tensor on {tag}: only dense CPU tensors can be pinned")
        machine.reject(error, rules.pinned_gpu_memory())
        machine.needs_host("pin_memory", error, tag)
    if not machine.on_cpu:
        return run(machine, func, args, kwargs)
    pinned = tensor if hasattr(tag_carrier(tensor), PINNED) else machine.from_host(tensor.clone())
    setattr(tag_carrier(pinned), PINNED, True)
    return pinned


def _is_pinned(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> bool:
    return hasattr(tag_carrier(args[0]), PINNED) if machine.on_cpu else func(*args, **kwargs)


def _repr(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> str:
    """Return a tensor's ``repr`` with its virtual device."""
    text, tag = func(*args, **kwargs), machine.tag_of(args[0])
    if tag.index is None:
        return text
    first_suffix = r"(, device='cuda:\d+')|(?=,\s+(size|dtype|requires_grad|grad_fn)=|\)$)"
    return re.sub(first_suffix, f", device='{tag}'", text, count=1)


def _record_stream(machine: Machine, func: Any, args: Args, kwargs: Kwargs) -> None:
    if not machine.on_cpu:
        func(*args, **kwargs)


_NOT_TO_NUMPY = (
    "can't convert {} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory first."
)

HANDLERS: dict[Any, Handler] = {
    **kernels.HANDLERS,
    **cudnn.HANDLERS,
    **backward.HANDLERS,
    **legacy.HANDLERS,
    **{
        func: _host_operand(slot, RuntimeError, f"{function_name(func)} expected a tensor on the cpu, but it's on {{}}")
        for func, facts in FACTS.items()
        for slot, place in facts.operands.items()
        if place == "on the host"
    },
    getter("device"): _device_query(lambda index: torch.device("cuda", index)),
    getter("is_cuda"): _device_query(lambda index: True),
    getter("is_cpu"): _device_query(lambda index: False),
    Tensor.get_device: _device_query(lambda index: index),
    torch.get_device: _device_query(lambda index: index),
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda machine, func, args, kwargs: _to(machine, Tensor.to, (args[0], "cpu"), kwargs),
    Tensor.type: _type,
    Tensor.type_as: lambda machine, func, args, kwargs: _to(machine, Tensor.to, (*args, *kwargs.values()), {}),
    Tensor.numpy: _host_operand("0", TypeError, _NOT_TO_NUMPY),
    Tensor.__array__: _host_operand("0", TypeError, _NOT_TO_NUMPY),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: _is_pinned,
    Tensor.record_stream: _record_stream,
    Tensor.__repr__: _repr,
    Tensor.__format__: _repr,
    torch.device: _device,
    private_tensors.parse_to: _device,
    private_tensors.set_data: _set_data,
    private_operators.pack_padded_sequence: _host_operand(
        "1", RuntimeError, "'lengths' argument should be a 1D CPU int64 tensor, but is on {}"
    ),
    private_operators.pad_packed_sequence: _host_operand(
        "1", RuntimeError, "a PackedSequence's batch_sizes must be on the CPU, but is on {}"
    ),
    **dict.fromkeys(private_operators.FOREACH, _foreach),
}
