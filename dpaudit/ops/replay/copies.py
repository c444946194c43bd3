"""Copies of an operation's arguments that keep strides, offsets and shared memory, since kernels depend on them."""

import torch

from dpaudit.core.torch_private import tensors as private_tensors

WHOLE_STORAGE_BYTES = 2**24  # up to this size, what lies between a view's elements is copied too


def distinct_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view without the repeats that ``expand`` made."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())


class Copier:
    """Copies tensors to a device with their layout. Tensors that share a storage do so in the copy too."""

    def __init__(self) -> None:
        self._storages: dict[tuple[int, torch.device], torch.UntypedStorage] = {}

    def __call__(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        storage = tensor.untyped_storage()
        whole = storage.nbytes() <= WHOLE_STORAGE_BYTES
        if (key := (storage.data_ptr(), device)) not in self._storages:
            self._storages[key] = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage()
            if whole:
                self._storages[key].copy_(storage)
        copy = torch.empty(0, dtype=tensor.dtype, device=device)
        copy.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        copy = private_tensors.with_flags_of(tensor, copy)
        if not whole:
            distinct_elements(copy).copy_(distinct_elements(tensor.detach()))
        return copy
