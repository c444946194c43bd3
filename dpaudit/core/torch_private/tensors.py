"""Private names of tensors: their storages, versions, flags and subclasses."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

parse_to = _C._nn._parse_to
lazy_clone = torch._lazy_clone  # copies the whole storage, once either side is written to
set_data = torch.Tensor.data.__set__  # type: ignore[attr-defined]
MAKE_WRAPPER = (torch.Tensor, "_make_wrapper_subclass")


def has_readable_values(tensor: Any) -> bool:
    """Whether it has values of its own that can be read now."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    )


def version(tensor: torch.Tensor) -> int:
    """Its count of in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


def version_keeper(tensor: torch.Tensor) -> Callable[[], None]:
    """A function that sets the tensor's count of in-place changes back to what it is now."""
    return (lambda: None) if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor).__exit__


def with_flags_of(original: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """Toggle lazy conjugation and negation as ``original`` has them."""
    twin = twin.conj() if original.is_conj() else twin
    return torch._neg_view(twin) if original.is_neg() else twin


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor, with no subclass or transform that redefines its operations."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (_C._functorch.is_functorch_wrapped_tensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))
        and not (torch._is_functional_tensor(tensor) or tensor._is_zerotensor())
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its class leaves torch's functions and operators as they are."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def wrapped_by(tensor: torch.Tensor) -> list[Any]:
    """The tensors inside a wrapper subclass, such as a DTensor or a jagged nested tensor."""
    try:
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    except AttributeError:  # it is none, or is still being made
        return []


def behind_functorch(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor behind the wrappers of vmap and torch.func."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def untyped(storage: Any) -> Any:
    """``TypedStorage.untyped()`` without its deprecation warning."""
    return getattr(storage, "_untyped_storage", storage)
