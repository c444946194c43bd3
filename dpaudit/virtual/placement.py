"""Decides whether an operation's operands may be on the devices that they are on, and where its results are.

The general rule is in ``run``. The recorded table and the sets of functions here give the departures from it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.storage_tags import tag_carrier, tag_carriers
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import operators, rng, rules
from dpaudit.virtual.machine import Machine
from dpaudit.virtual.operators import FACTS, NO_FACTS, function_name, named
from dpaudit.virtual.tags import TAG, DeviceTag, tag_on, tag_untagged

__tracebackhide__ = True

PINNED = "dpaudit_pinned"

# For functions that torch has no samples of. The result lives with the first operand; the others may be anywhere.
_FIRST_DECIDES = (
    named("backward new_tensor new_zeros new_ones new_empty new_full full_like split unflatten")
    | named("atleast_1d atleast_2d atleast_3d", private_operators.FUNCTION_OWNERS["aten"])
    | {torch.autograd.backward}
    | private_operators.ANY_DEVICES
)
_INDEXERS = named("__getitem__ __setitem__")
RECURRENT = named("lstm gru rnn_tanh rnn_relu")
_CONVERTERS = named("tensor as_tensor asarray", torch)
_FACTORIES = named("arange linspace logspace zeros ones empty full eye rand randn randint randperm", torch)
_DROPOUTS = (
    named("dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout native_dropout")
    | named("feature_dropout feature_dropout_ alpha_dropout_ feature_alpha_dropout_")
    | named("scaled_dot_product_attention multi_head_attention_forward")
    | RECURRENT
)
_RANDOM = (
    named("rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson binomial")
    | named("uniform_ normal_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_ rrelu gumbel_softmax")
    | named("rrelu_ fractional_max_pool2d fractional_max_pool3d")
    | named("uniform_ normal_ kaiming_uniform_", torch.nn.init)
    | _DROPOUTS
    | private_operators.RANDOM
)


def run(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function by the general rule, and return its tagged result.

    Operands must share a device, and results appear there or on the ``device`` that was asked for.
    """
    if func in private_modes.CONSTRUCTORS or (
        kwargs and (kwargs.get("device") is not None or kwargs.get("pin_memory"))
    ):
        return _create(machine, func, args, kwargs)
    operands = tensors_in((*args, *kwargs.values()) if kwargs else args)
    if not operands:
        return tag_result(_call(machine, func, args, kwargs, None), None, ())
    carriers = tag_carriers(operands)
    tag = getattr(carriers[0], TAG, None)
    for carrier in carriers:
        other = getattr(carrier, TAG, None)
        if tag is None or other is None or other.index != tag.index or not other.certain:
            return _run_on_mixed_devices(machine, func, args, kwargs, operands, carriers)
    assert tag is not None
    return tag_result(_call(machine, func, args, kwargs, tag.index), tag, carriers)


def _run_on_mixed_devices(
    machine: Machine,
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: list[Tensor],
    carriers: list[Any],
) -> Any:
    """Run a function whose operands are not all known to be on one device, and return its tagged result."""
    tags = [
        getattr(carrier, TAG, None) or machine.tag_of(tensor)
        for carrier, tensor in zip(carriers, operands, strict=True)
    ]
    if len({tag.index for tag in tags}) == 1:
        tag = next((tag for tag in tags if tag.certain), tags[0])
    elif machine.can_decompose(func, args, kwargs):
        return machine.decompose(func, args, kwargs)
    else:
        needed = _must_agree(func, args, kwargs, operands, tags)
        tag = common_device(machine, func, needed)
        if not machine.on_cpu and tag.index is not None and any(needed_tag.index is None for needed_tag in needed):
            args, kwargs = _moved_to_backing(machine, func, args, kwargs)
    return tag_result(_call(machine, func, args, kwargs, tag.index), tag, carriers)


def _call(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any], index: int | None) -> Any:
    """Call a function for the GPU of this index, or for the host, with that device's RNG state. Returns its result."""
    if kwargs and kwargs.get("generator") is not None:
        kwargs = _with_generator(machine, func, kwargs, index)
    if machine.random.separate is not None and index is not None and func in _RANDOM:
        with machine.random.drawing():
            return func(*args, **kwargs)
    if func in _DROPOUTS and index is not None and machine.on_cpu and machine.is_strict and _has_other_ranks():
        with rng.as_one_draw(rng.host_digest()):  # a sampler may count on the ranks' hosts to shuffle alike
            return func(*args, **kwargs)
    try:
        return func(*args, **kwargs)
    except NotImplementedError as error:
        if machine.on_cpu and index is not None and "'CPU' backend" in str(error):
            raise machine.refuse(f"the kernel of {function_name(func)}, which has no CPU version") from error
        raise


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _with_generator(machine: Machine, func: Any, kwargs: dict[str, Any], index: int | None) -> dict[str, Any]:
    """Refuse a ``generator`` of the wrong device type, and return the keywords to call with."""
    generator = kwargs["generator"]
    has, wanted = generator.device.type, "cpu" if index is None else "cuda"
    if has != wanted and str(kwargs.get("device")) != "meta":
        error = RuntimeError(f"Expected a '{wanted}' device type for generator but found '{has}'")
        by_default = index is not None and _default_device(machine, ()) is not None
        machine.reject(error, rules.wrong_generator(function_name(func), wanted, has, by_default))
    return {**kwargs, "generator": None} if getattr(generator, "is_default", False) else kwargs


def tag_result(result: Any, tag: DeviceTag | None, operand_carriers: Sequence[Any]) -> Any:
    """Tag the new tensors in a result, and return it. A ``tag`` of None means the host, at the user's current line."""
    tensors = [result] if isinstance(result, Tensor) else tensors_in((result,))
    for tensor, carrier in zip(tensors, tag_carriers(tensors), strict=True):
        if not hasattr(carrier, TAG):
            for other in operand_carriers:
                if carrier is other:
                    break
            else:
                setattr(carrier, TAG, tag or DeviceTag(None, frames.current_site()))
        if type(tensor) is not Tensor and tag:  # a wrapper computes its parts out of sight
            tag_untagged(private_tensors.wrapped_by(tensor), tag)
    return result


def _default_device(machine: Machine, sources: Sequence[Tensor]) -> Any:
    return private_modes.default_device() or ("cuda" if machine.default_type_is_cuda and not sources else None)


def _create(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function that is given a ``device``, or uses the default one, and return its tagged result."""
    sources = [] if func in _FACTORIES else tensors_in((*args, *kwargs.values()))
    if func in _CONVERTERS and not isinstance(args[0] if args else next(iter(kwargs.values()), None), Tensor):
        sources = []  # a list's tensors are read as numbers
    device = kwargs.get("device")
    if device is None and func in private_modes.CONSTRUCTORS:
        device = _default_device(machine, sources)
    source = common_device(machine, func, list(map(machine.tag_of, sources))) if sources and device is None else None
    if device is None:
        index = source.index if source else None
    else:
        index = machine.index_of(device)
        kwargs = {**kwargs, "device": device if index is None else machine.backing}
    if kwargs.get("pin_memory") and index is not None:
        machine.reject(RuntimeError("Only dense CPU tensors can be pinned"), rules.pinned_gpu_memory())
    pinned = kwargs.get("pin_memory") and machine.on_cpu
    result = _call(machine, func, args, {**kwargs, "pin_memory": False} if pinned else kwargs, index)
    if not isinstance(result, Tensor) or result.is_meta:
        return result
    carrier = tag_carrier(result)
    if pinned:
        setattr(carrier, PINNED, True)
    if any(carrier is tag_carrier(tensor) for tensor in sources):
        return result if device is None else machine.move(result, index)
    if index is not None and machine.on_cpu and func in _CONVERTERS and func is not torch.tensor and not sources:
        result = result.detach().clone().requires_grad_(result.requires_grad)  # it may share a numpy array's memory
    carrier = tag_carrier(result)
    return tag_result(result, source or tag_on(carrier) or machine.place(carrier, index), ())


def _must_agree(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor], tags: list[DeviceTag]
) -> list[DeviceTag]:
    """Return the tags of the operands that CUDA needs on one device."""
    if func in _FIRST_DECIDES:
        return tags[:1]
    if func in _INDEXERS:
        return _indexed(args, operands, tags)
    if func in RECURRENT:  # the steps of a packed sequence stay on the host
        return [tag for tensor, tag in zip(operands, tags, strict=True) if tensor.is_floating_point()]
    places, needed = FACTS.get(func, NO_FACTS).operands, []
    others = [tag for tensor, tag in zip(operands, tags, strict=True) if tag.index is not None or tensor.dim()]
    if not places and tags[0].index is not None and len({tag.index for tag in others}) == 1:
        return others  # the commonest mix: a 0-d host tensor as a number
    for slot, tensor, tag in zip(operators.operand_slots(func, args, kwargs), operands, tags, strict=True):
        place = places.get(slot, "with the others" if slot == "0" and operators.is_in_place(func) else None)
        if place in ("anywhere", "on the host"):
            continue
        if tag.index is None and place == "with the others or on the host":
            if slot == "0":
                return [tag]
        elif tensor.dim():
            needed.append(tag)
        elif place != "anywhere if 0-d" and operators.takes_tensor(func, slot):
            is_number = tag.index is None and place != "with the others"  # elementwise kernels take a 0-d host tensor
            if not is_number:
                needed.append(tag)
    return needed or tags[:1]


def _indexed(args: Sequence[Any], operands: list[Tensor], tags: list[DeviceTag]) -> list[DeviceTag]:
    """Return the tags that must agree in ``tensor[index]`` or ``tensor[index] = value``.

    Indices may be on the host. An assignment to a slice is a plain copy, which may cross devices.
    """
    pairs = list(zip(operands, tags, strict=True))[1:]
    value = pairs.pop() if len(args) > 2 and isinstance(args[2], Tensor) else None
    moves_indices = len(args) > 2 and tags[0].index is None
    needed = [tags[0], *(tag for index, tag in pairs if index.dim() and tag.index is not None and not moves_indices)]
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    is_advanced = any(isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) for part in parts)
    return [*needed, value[1]] if value and is_advanced and value[0].numel() > 1 else needed


def common_device(machine: Machine, func: Any, needed: list[DeviceTag]) -> DeviceTag:
    """Return the result's tag for operands that should share a device, after reporting it if they do not."""
    devices: dict[int | None, DeviceTag] = {}
    for tag in needed:
        if tag.certain:
            devices.setdefault(tag.index, tag)
    if len(devices) > 1 and not machine.unchecked:
        tags = list(devices.values())
        names = " and ".join(map(str, tags))
        problem = f"Expected all tensors to be on the same device, but found at least two devices, {names}!"
        machine.misplaced(machine.name_of(func), problem, tags)
    if machine.current in devices:
        return devices[machine.current]
    on_gpu = [tag for tag in devices.values() if tag.index is not None]
    best_first = [*on_gpu, *devices.values(), *needed]
    return best_first[0]


def _moved_to_backing(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the arguments with host operands moved to the real GPU, so that a tolerated mix can run."""

    def to_backing(value: Any) -> Any:
        is_steps = func in RECURRENT and isinstance(value, Tensor) and not value.is_floating_point()
        return value.to(machine.backing) if isinstance(value, Tensor) and not is_steps else value

    return private_pytree.tree_map(to_backing, (args, kwargs))
