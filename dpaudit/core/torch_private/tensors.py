"""Private names of tensors: their storages, versions, flags and subclasses."""

from collections.abc import Callable
from typing import Any

import torch

from dpaudit.core.torch_private.lookup import Feature, find, required

parse_to = find("torch._C._nn._parse_to")  # reads the arguments of `Module.to`; function modes know it by identity
# Copies the whole storage, but only once either side is written to.
lazy_clone = find("torch._lazy_clone") or torch.clone
set_data = torch.Tensor.data.__set__  # type: ignore[attr-defined]
MAKE_WRAPPER = Feature("tensor subclasses on virtual GPUs").patch_point("torch.Tensor._make_wrapper_subclass")

_neg_view = find("torch._neg_view")
_preserve_version = required("torch.autograd._unsafe_preserve_version_counter")

_VIEWS = Feature("views of tensors")
_base = find("torch.Tensor._base")

_TRANSFORMS = Feature("tensors inside vmap and torch.func")
_is_functorch_wrapper = _TRANSFORMS.function("torch._C._functorch.is_functorch_wrapped_tensor", lambda _: False)
_is_legacy_batched = _TRANSFORMS.function("torch._C._functorch.is_legacy_batchedtensor", lambda _: False)
_is_functional = _TRANSFORMS.function("torch._is_functional_tensor", lambda _: False)
_is_zero_tensor = _TRANSFORMS.function("torch.Tensor._is_zerotensor", lambda _: False)
_unwrap_functorch = find("torch._C._functorch.get_unwrapped")


def has_readable_values(tensor: Any) -> bool:
    """Return whether it has values of its own that can be read now."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or _is_functorch_wrapper(tensor))
    )


def is_freed(tensor: Any) -> bool:
    """Return whether its storage has been resized to nothing, as FSDP does between uses. Reading it would crash."""
    return has_readable_values(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def version(tensor: torch.Tensor) -> int:
    """Return its version counter, which counts in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that it is a view of, or None if it is no view."""
    return _base.__get__(tensor) if _VIEWS.has(_base) else None


def version_keeper(tensor: torch.Tensor) -> Callable[[], None]:
    """Return a function that sets the tensor's version counter back to what it is now."""
    return (lambda: None) if tensor.is_inference() else _preserve_version(tensor).__exit__


def with_flags_of(original: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """Return a view of ``twin`` with lazy conjugation and negation toggled where ``original`` has them."""
    twin = twin.conj() if original.is_conj() else twin
    return _neg_view(twin) if original.is_neg() else twin


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether it is a strided tensor whose operators no subclass or transform redefines."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (_is_functorch_wrapper(tensor) or _is_legacy_batched(tensor))
        and not (_is_functional(tensor) or _is_zero_tensor(tensor))
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether its class leaves torch's functions and operators as they are."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def wrapped_by(tensor: torch.Tensor) -> list[Any]:
    """Return the tensors inside a wrapper subclass, such as a DTensor or a jagged nested tensor."""
    try:
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    except AttributeError:  # it is none, or is still being made
        return []


def behind_functorch(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor behind the wrappers of vmap and torch.func."""
    while _is_functorch_wrapper(tensor):
        tensor = _unwrap_functorch(tensor)
    return tensor


def untyped(storage: Any) -> Any:
    """Return ``TypedStorage.untyped()`` without its deprecation warning."""
    return getattr(storage, "_untyped_storage", storage)
