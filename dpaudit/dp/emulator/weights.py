"""Installs stand-ins for a model's parameters and buffers, so that gradients and hooks never reach the user's own."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from dpaudit.core import tolerances
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.virtual.tags import DeviceTag, set_tag

NAME = "dpaudit_name"  # an attribute during the audit, which replicas inherit


def alias(tensor: Tensor) -> Tensor:
    """Return a tensor on the same memory under a storage of its own, which can carry another device's tag."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.detach().clone()
    storage = tensor.untyped_storage()
    if not storage.nbytes() or tensor.is_conj():
        return tensor.detach().clone()
    shell = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return shell.set_(storage[:], tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_zero_initialised(parameter: Tensor) -> bool:
    """Return whether a trainable parameter is all but zero.

    Such a gate hides the layers behind it until training opens it.
    """
    if not (parameter.requires_grad and parameter.is_floating_point() and parameter.numel()):
        return False
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        return False
    # One element settles it for nearly all. The last, as an embedding's first row is often zero.
    return (
        abs(parameter[(-1,) * parameter.dim()].item()) <= tolerances.DP_ZERO_WEIGHT
        and torch.linalg.vector_norm(parameter, torch.inf).item() <= tolerances.DP_ZERO_WEIGHT
    )


def _random_values(parameter: Tensor) -> Tensor:
    """Return seeded random values, of a size that training could reach, for a parameter that is zero."""
    sizes = _pattern(parameter.numel()).view(parameter.shape)
    if parameter.dim() > 1 and len(parameter) > 1:
        sizes = (sizes - 0.1) * 10 * parameter[0].numel() ** -0.5
    return sizes.to(parameter, copy=True)


@lru_cache(maxsize=8)
def _pattern(length: int) -> Tensor:
    return torch.empty(length, device="cpu").uniform_(0.05, 0.15, generator=torch.Generator().manual_seed(0))


def install(model: nn.Module, randomize_zero_weights: bool) -> dict[str, Tensor]:
    """Put stand-ins, on the first virtual GPU, in place of the model's tensors, and return them by name.

    The caller restores the modules.
    """
    by_identity: dict[Tensor, Tensor] = {}
    by_name = {}
    for prefix, module in model.named_modules():
        vars(module)[NAME] = prefix
        parameters, buffers, _ = private_modules.registries(module)
        for registry in (parameters, buffers):
            for key, tensor in list(registry.items()):
                if tensor is None:
                    continue
                if tensor not in by_identity:
                    name = f"{prefix}.{key}".lstrip(".")
                    if registry is buffers:  # kernels that we cannot see into may update it
                        stand_in = tensor.detach().clone().requires_grad_(tensor.requires_grad)
                    else:
                        data = (
                            _random_values(tensor)
                            if randomize_zero_weights and _is_zero_initialised(tensor)
                            else alias(tensor)
                        )
                        stand_in = nn.Parameter(data, tensor.requires_grad)
                    vars(stand_in).update(vars(tensor))
                    set_tag(tag_carrier(stand_in), DeviceTag(0, name))
                    by_identity[tensor] = by_name[name] = stand_in
                registry[key] = by_identity[tensor]
        private_modules.refresh_cached_weights(module)
    return by_name
