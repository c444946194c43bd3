"""Emulates the legacy constructors: ``torch.FloatTensor``, ``torch.cuda.FloatTensor``, ``torch.Tensor(...)`` and so on.

No function mode sees their calls, so the classes themselves are replaced.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.patches import Patch, Shared
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import rules
from dpaudit.virtual.machine import Machine, active
from dpaudit.virtual.operators import named
from dpaudit.virtual.placement import run
from dpaudit.virtual.tags import DeviceTag, tag_on, tag_untagged

__tracebackhide__ = True

_TYPE_PREFIXES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_FILLS = named("zero_ fill_ copy_ resize_ resize_as_ uniform_ normal_ bernoulli_ random_ exponential_", Tensor) | named(
    "uniform_ normal_ constant_ kaiming_uniform_", torch.nn.init
)


class TensorType(type):
    """The metaclass of the stand-ins. It tags the tensors that they make, and answers ``isinstance`` by the tag."""

    real: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        machine, real = active(), cls.real
        if machine is None:
            return real(*args, **kwargs)
        if len(args) == 1 and isinstance(args[0], Tensor):  # it is shared, not copied
            tag, wanted = machine.tag_of(args[0]), "cuda" if real.is_cuda else "cpu"
            if tag.certain and (tag.index is not None) != real.is_cuda:
                error = TypeError(f"expected TensorOptions(device={wanted}) (got TensorOptions(device={tag}))")
                machine.reject(error, rules.wrong_device(cls.__name__, wanted, str(tag), tag.location))
        if not real.is_cuda:
            parts = tensors_in(args) if real.is_sparse else []  # a sparse one is where they are
            tag = machine.tag_of(parts[-1]) if parts else DeviceTag(None, frames.current_site())
            tag_untagged([made := real(*args, **kwargs)], tag)
            return made
        device = kwargs.pop("device", None)
        values = [value.cpu() if isinstance(value, Tensor) else value for value in args]
        return getattr(torch.sparse if real.is_sparse else torch, real.__name__)(*values, **kwargs).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        real = cls.real
        expected = real.is_cuda, real.dtype, real.layout
        return isinstance(instance, Tensor) and (instance.is_cuda, instance.dtype, instance.layout) == expected

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __eq__(cls, other: object) -> bool:
        return cls is other or cls.real is other

    def __hash__(cls) -> int:
        return hash(cls.real)


@cache
def _stand_in(real: Any) -> type:
    """Return the class that replaces a legacy tensor type."""
    # Tensor.type reads a class's C-level name, which for a Python class is the one that it was made with.
    members = {"real": real, "__module__": real.__module__, "__qualname__": real.__name__}
    return TensorType(f"{real.__module__}.{real.__name__}", (), members)


def class_patches() -> Iterator[Patch]:
    """Yield a patch for each legacy tensor type."""
    for owner in (torch, torch.sparse, torch.cuda, torch.cuda.sparse):
        yield from (
            Patch(owner, f"{prefix}Tensor", _stand_in, optional=True, is_class=True) for prefix in _TYPE_PREFIXES
        )


# What follows finds the tensors of ``torch.Tensor(...)``, and of aliases that are older than the stand-ins.


def _made_from_data(tensor: Tensor) -> Tensor:
    """Tag a tensor that a legacy constructor made from a list or an array as the host's, and return it."""
    machine = active()
    if machine is not None and machine.is_mode_on():
        # Outside any operation, or the mode would be off the stack.
        machine.converted[tensor.shape] = tag = DeviceTag(None, frames.current_site())
        tag_untagged([tensor], tag)
    return tensor


def _fill(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an in-place fill, after giving the default device to an untagged target such as ``torch.Tensor(2, 3)``.

    An untagged tensor that is overwritten before any other use was made from its sizes alone.
    """
    target = args[0] if args else kwargs["tensor"]
    if tag_on(tag_carrier(target)) is None and not machine.in_backward and target.is_leaf and target.is_cpu:
        tag_untagged(
            [target], DeviceTag(machine.current if machine.default_type_is_cuda else None, frames.current_site())
        )
    return run(machine, func, args, kwargs)


HANDLERS = dict.fromkeys(_FILLS, _fill)
# For GPUs that do not take every tensor of unknown origin for the host's anyway.
constructors_seen = Shared(lambda: private_dispatcher.tensors_from_data_shown_to(_made_from_data))
