"""The general rule for an operation's devices, and tables of the operations that depart from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.core import frames
from dpaudit.core.torch_private import virtual as private
from dpaudit.core.trees import tensors_in
from dpaudit.virtual.machine import Machine
from dpaudit.virtual.tags import DeviceTag, set_tag, tag_carrier, tag_on

PINNED = "dpaudit_pinned"


def named(names: str, *owners: Any) -> set[Any]:
    """The functions and methods of these names, in torch and on Tensor unless other owners are given."""
    owners = owners or (torch, Tensor, F)
    return {getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)}


# The result lives with the first operand. The others may be anywhere, or are only read as numbers.
_FIRST_DECIDES = (
    named("copy_ fill_ view_as expand_as reshape_as resize_as_ is_same_size is_set_to ctc_loss backward")
    | named("new new_tensor new_zeros new_ones new_empty new_full full_like randint_like broadcast_tensors")
    | named("view reshape expand repeat tile narrow select split tensor_split chunk unfold unflatten resize_")
    | named("pad interpolate one_hot roll topk kthvalue multinomial tril triu adaptive_avg_pool1d adaptive_avg_pool2d")
    | {torch.autograd.backward}
    | private.ANY_DEVICES
)
# Elementwise kernels take a 0-d host tensor as a number. These do not.
_NO_HOST_NUMBERS = named("cat concat concatenate stack hstack vstack embedding equal index_select gather")
_IN_PLACE = named("add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __itruediv__ __idiv__", Tensor)
_INDEXERS = named("__getitem__ __setitem__ index_put index_put_")
_RECURRENT = named("lstm gru rnn_tanh rnn_relu")
_CONVERTERS = named("tensor as_tensor asarray", torch)
_FACTORIES = named("arange linspace logspace zeros ones empty full eye rand randn randint randperm", torch)
_RANDOM = (
    named("rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson binomial")
    | named("uniform_ normal_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_ rrelu gumbel_softmax")
    | named("dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout native_dropout")
    | named("scaled_dot_product_attention multi_head_attention_forward fractional_max_pool2d fractional_max_pool3d")
    | named("uniform_ normal_ kaiming_uniform_", torch.nn.init)
    | _RECURRENT
    | private.RANDOM
)


def function_name(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def run(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Operands share a device, and results appear there or on the ``device`` that was asked for."""
    if func in private.CONSTRUCTORS or (kwargs and (kwargs.get("device") is not None or kwargs.get("pin_memory"))):
        return _create(machine, func, args, kwargs)
    operands = tensors_in((*args, *kwargs.values()) if kwargs else args)
    if not operands:
        return placed(func(*args, **kwargs), None, ())
    carriers = [tag_carrier(operand) for operand in operands]
    tags = [tag_on(held) or machine.tag_of(operand) for held, operand in zip(carriers, operands, strict=True)]
    tag = tags[0]
    for other in tags:
        if other.index != tag.index or not other.certain:
            tag = settle(machine, func, args, operands, tags)
            if not machine.on_cpu and tag.index is not None and func not in _FIRST_DECIDES:
                args, kwargs = _physically_together(machine, func, args, kwargs, operands, tags)
            break
    return placed(_call(machine, func, args, kwargs, tag.index), tag, carriers)


def _call(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any], index: int | None) -> Any:
    if machine.random.own is not None and index is not None and func in _RANDOM:
        with machine.random.drawing():
            return func(*args, **kwargs)
    try:
        return func(*args, **kwargs)
    except NotImplementedError as error:
        if machine.on_cpu and index is not None and "'CPU' backend" in str(error):
            raise machine.refuse(f"the kernel of {function_name(func)}, which has no CPU version") from error
        raise


def placed(result: Any, tag: DeviceTag | None, operand_carriers: Sequence[Any]) -> Any:
    """Tag the new tensors in a result. None stands for the host, at the user's current line."""
    for tensor in (result,) if isinstance(result, Tensor) else tensors_in((result,)):
        held = tag_carrier(tensor)
        if tag_on(held) is None and not any(held is other for other in operand_carriers):
            set_tag(held, tag or DeviceTag(None, frames.current_site()))
    return result


def _create(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Operations that are told a device, or use the default one."""
    device = kwargs.get("device")
    if device is None and func in private.CONSTRUCTORS:
        device = private.default_device()
    sources = [] if func in _FACTORIES else tensors_in((*args, *kwargs.values()))
    if func in _CONVERTERS and not isinstance(args[0] if args else next(iter(kwargs.values()), None), Tensor):
        sources = []  # a list's tensors are read as numbers
    source = machine.tag_of(sources[0]) if sources else None
    if device is None:
        index = source.index if source else None
    else:
        index = machine.index_of(device)
        kwargs = {**kwargs, "device": device if index is None else machine.backing}
    pinned = kwargs.get("pin_memory") and machine.on_cpu
    result = _call(machine, func, args, {**kwargs, "pin_memory": False} if pinned else kwargs, index)
    if not isinstance(result, Tensor) or result.is_meta:
        return result
    held = tag_carrier(result)
    if pinned:
        setattr(held, PINNED, True)
    if any(held is tag_carrier(tensor) for tensor in sources):
        return result if device is None else machine.move(result, index)
    if index is not None and machine.on_cpu and func in _CONVERTERS and func is not torch.tensor and not sources:
        result = result.detach().clone().requires_grad_(result.requires_grad)  # it may share a numpy array's memory
    return placed(result, source if source and device is None else DeviceTag(index, frames.current_site()), ())


def _must_agree(func: Any, args: Sequence[Any], operands: list[Tensor], tags: list[DeviceTag]) -> list[DeviceTag]:
    """The places of the operands that CUDA needs on one device."""
    pairs = list(zip(operands, tags, strict=True))
    if func in _FIRST_DECIDES:
        return tags[:1]
    if func in _INDEXERS:
        indices = [index for index in tensors_in(args[1:2]) if index.dim()]
        checked = [tag for tensor, tag in pairs if any(tensor is index for index in indices)]
        # Without index tensors an assignment is a plain copy, which may cross devices.
        values = [tag for tensor, tag in pairs if len(args) > 2 and tensor is args[2] and tensor.numel() > 1]
        return [tags[0], *(tag for tag in checked if tag.index is not None), *(values if indices else [])]
    if func in _RECURRENT:
        return [tag for tensor, tag in pairs if tensor.is_floating_point()]  # packed steps stay on the host
    if func in _NO_HOST_NUMBERS:
        return tags
    written = tags[:1] if func in _IN_PLACE else []
    return written + [tag for tensor, tag in pairs if tag.index is not None or tensor.dim()] or tags[:1]


def settle(
    machine: Machine, func: Any, args: Sequence[Any], operands: list[Tensor], tags: list[DeviceTag]
) -> DeviceTag:
    """The place of the result, for operands that are not all known to be on one device."""
    needed = _must_agree(func, args, operands, tags)
    devices: dict[int | None, DeviceTag] = {}
    for tag in needed:
        if tag.certain:
            devices.setdefault(tag.index, tag)
    if len(devices) > 1 and not machine.in_backward:
        found = list(devices.values())
        names = " and ".join(map(str, found))
        problem = f"Expected all tensors to be on the same device, but found at least two devices, {names}!"
        machine.misplaced(function_name(func), problem, found)
    on_gpu = [tag for tag in devices.values() if tag.index is not None]
    return devices.get(machine.current) or (on_gpu or list(devices.values()) or needed)[0]


def _physically_together(
    machine: Machine,
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: list[Tensor],
    tags: list[DeviceTag],
) -> tuple[Sequence[Any], dict[str, Any]]:
    """On a real GPU, bring host operands along, so that a mix that was let through can go on."""
    if all(tag.index is not None for tag in _must_agree(func, args, operands, tags)):
        return args, kwargs

    def along(value: Any) -> Any:
        is_steps = func in _RECURRENT and isinstance(value, Tensor) and not value.is_floating_point()
        return value.to(machine.backing) if isinstance(value, Tensor) and not is_steps else value

    return private.tree_map(along, (args, kwargs))
