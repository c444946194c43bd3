"""How torch's operations treat devices: a general rule, and tables of the operations that depart from it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.run import frames
from dpaudit.run.torch_private import virtual as private
from dpaudit.run.virtual.machine import Machine
from dpaudit.run.virtual.places import Place, holder, set_tag, tag_on, tensors_in

Handler = Callable[[Machine, Any, Sequence[Any], dict[str, Any]], Any]


def getter(name: str) -> Any:
    """What a function mode is handed when this attribute of a tensor is read."""
    return getattr(Tensor, name).__get__


def _named(owner: Any, names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split() if hasattr(owner, name)}


# Questions about a tensor that have nothing to do with its device.
PLAIN = _named(Tensor, "size dim numel stride is_contiguous is_floating_point is_complex __len__ __hash__") | {
    getter(name) for name in ("shape", "dtype", "ndim", "requires_grad", "is_nested", "is_sparse", "layout", "grad_fn")
}

# The result lives with the first operand, and the others may be anywhere.
_FIRST_DECIDES = (
    _named(Tensor, "copy_ view_as expand_as reshape_as resize_as_ is_same_size is_set_to new new_tensor new_zeros")
    | _named(Tensor, "new_ones new_empty new_full view reshape expand repeat narrow split tensor_split backward")
    | _named(torch, "broadcast_tensors tensor_split split narrow ctc_loss")
    | {F.ctc_loss, torch.autograd.backward, torch.autograd.grad}
    | private.ANY_DEVICES
)

# Tensors among their arguments are only read as numbers.
_FACTORIES = _named(torch, "arange linspace logspace zeros ones empty full eye rand randn randint randperm")
_CONVERTERS = _named(torch, "tensor as_tensor asarray")
_INDEXERS = _named(Tensor, "__getitem__ __setitem__ index_put index_put_") | {torch.index_put}
_RECURRENT = _named(torch, "lstm gru rnn_tanh rnn_relu")


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def run(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The general rule: operands share a device, and results appear there or on the ``device`` that was asked for."""
    operands = tensors_in((*args, *kwargs.values()))
    holders = [holder(operand) for operand in operands]
    places = [tag_on(held) or machine.untagged_place(operand) for held, operand in zip(holders, operands, strict=True)]
    if kwargs.get("device") is not None:
        return _run_on_device(machine, func, args, kwargs, holders)
    if not places or func in _FACTORIES or (func in _CONVERTERS and not (args and isinstance(args[0], Tensor))):
        place = None
    else:
        place = places[0]
        for other in places:
            if other.index != place.index or not other.certain:
                place = _settle(machine, func, args, operands, places)
                break
    if place is not None and machine.backing.type != "cpu" and place.index is not None and func not in _FIRST_DECIDES:
        args, kwargs = _physically_together(machine, func, args, kwargs, operands, places)
    return _placed(func(*args, **kwargs), place, holders)


def _placed(result: Any, place: Place | None, operand_holders: list[Any]) -> Any:
    for tensor in (result,) if isinstance(result, Tensor) else tensors_in((result,)):
        held = holder(tensor)
        if tag_on(held) is None and not any(held is other for other in operand_holders):
            set_tag(held, place or Place(None, frames.current_site()))
    return result


def _run_on_device(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any], holders: list[Any]) -> Any:
    index = machine.index_of(kwargs["device"])
    result = func(*args, **(kwargs if index is None else {**kwargs, "device": machine.backing}))
    if not isinstance(result, Tensor) or result.is_meta:
        return result
    if func in _CONVERTERS and func is not torch.tensor and any(holder(result) is held for held in holders):
        return machine.move(result, index)
    return _placed(result, Place(index, frames.current_site()), holders)


def _must_agree(func: Any, args: Sequence[Any], operands: list[Tensor], places: list[Place]) -> list[Place]:
    """The places of the operands that CUDA needs on one device."""
    pairs = list(zip(operands, places, strict=True))
    if func in _FIRST_DECIDES:
        return places[:1]
    if func in _INDEXERS:
        indices = [index for index in tensors_in(args[1:2]) if index.dim()]
        checked = [place for tensor, place in pairs if any(tensor is index for index in indices)]
        # Without index tensors an assignment is a plain copy, which may cross devices.
        values = [place for tensor, place in pairs if len(args) > 2 and tensor is args[2] and tensor.numel() > 1]
        return [places[0], *(place for place in checked if place.index is not None), *(values if indices else [])]
    if func in _RECURRENT:
        return [place for tensor, place in pairs if tensor.is_floating_point()]  # packed steps stay on the host
    return [place for tensor, place in pairs if place.index is not None or tensor.dim()] or places[:1]


def _settle(machine: Machine, func: Any, args: Sequence[Any], operands: list[Tensor], places: list[Place]) -> Place:
    needed = _must_agree(func, args, operands, places)
    devices = {place.index: place for place in reversed(needed) if place.certain}
    if len(devices) > 1 and not machine.in_backward:
        found = list(reversed(devices.values()))
        problem = f"Expected all tensors to be on the same device, but found {' and '.join(map(str, found))}"
        machine.misplaced(name_of(func), problem, found)
    on_gpu = [place for place in devices.values() if place.index is not None]
    return devices.get(machine.current) or (on_gpu or needed)[0]


def _physically_together(
    machine: Machine,
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: list[Tensor],
    places: list[Place],
) -> tuple[Sequence[Any], dict[str, Any]]:
    """On a real GPU, bring host operands along, so that a mix that was let through can go on."""
    if all(place.index is not None for place in _must_agree(func, args, operands, places)):
        return args, kwargs

    def along(value: Any) -> Any:
        is_steps = func in _RECURRENT and isinstance(value, Tensor) and not value.is_floating_point()
        return value.to(machine.backing) if isinstance(value, Tensor) and not is_steps else value

    return private.tree_map(along, (args, kwargs))


def _answer(on_gpu: Callable[[int], Any]) -> Handler:
    def handler(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        index = machine.place_of(args[0]).index
        return func(*args, **kwargs) if index is None else on_gpu(index)

    return handler


def _to(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    kwargs = dict(kwargs)
    target = kwargs.pop("device", None)
    if rest and isinstance(rest[0], Tensor):
        index = machine.place_of(rest[0]).index
        target, rest = "cpu" if index is None else index, [rest[0].dtype, *rest[1:]]
    elif rest and (rest[0] is None or isinstance(rest[0], str | int | torch.device)):
        target, *rest = rest
    if target is None:
        return run(machine, func, args, kwargs)
    index = machine.index_of(target)
    if index is None and torch.device(target).type != "cpu":
        return func(tensor, target, *rest, **kwargs)
    moved = machine.move(tensor, index)
    return _placed(func(moved, moved.device, *rest, **kwargs), machine.place_of(moved), [holder(moved)])


def _cuda(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    device = args[1] if len(args) > 1 else kwargs.get("device")
    return machine.move(args[0], machine.index_of(device))


def _type(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """``Tensor.type``, whose old-style type names carry a device."""
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    index = machine.place_of(tensor).index
    if wanted is None:
        name = func(tensor).replace("torch.cuda.", "torch.")
        return name if index is None else name.replace("torch.", "torch.cuda.")
    if isinstance(wanted, torch.dtype):
        return run(machine, func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    target = "cpu" if ".cuda." not in name else machine.current if index is None else index
    return _to(machine, Tensor.to, (tensor, target, torch.empty(0).type(name.replace(".cuda.", ".")).dtype), {})


def _type_as(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _to(machine, Tensor.to, (*args, *kwargs.values()), {})


def _host_operand(position: int, what: str) -> Handler:
    """For operations that need one operand on the host; the result at that position is on the host too."""

    def handler(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = list(args)
        place = machine.place_of(args[position])
        if place.index is not None:
            if place.certain and not kwargs.get("force"):
                machine.misplaced(name_of(func), f"{what} must be on the CPU, but is on {place}", [place])
            args[position] = machine.move(args[position], None)
        result = func(*args, **kwargs)
        if isinstance(result, tuple):
            for output, operand in zip(result, args, strict=False):
                _placed(output, machine.place_of(operand), [holder(operand)])
        return result

    return handler


def _grad(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    grad = func(*args)
    if grad is not None:
        set_tag(holder(grad), machine.place_of(args[0]))
    return grad


HANDLERS: dict[Any, Handler] = {
    getter("device"): _answer(lambda index: torch.device("cuda", index)),
    getter("is_cuda"): _answer(lambda index: True),
    getter("is_cpu"): _answer(lambda index: False),
    getter("grad"): _grad,
    Tensor.get_device: _answer(lambda index: index),
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda machine, func, args, kwargs: machine.move(args[0], None),
    Tensor.type: _type,
    Tensor.type_as: _type_as,
    Tensor.numpy: _host_operand(0, "a tensor that is converted to numpy"),
    Tensor.__array__: _host_operand(0, "a tensor that is converted to numpy"),
    private.pack_padded_sequence: _host_operand(1, "the 'lengths' argument"),
    private.pad_packed_sequence: _host_operand(1, "a PackedSequence's batch_sizes"),
}
