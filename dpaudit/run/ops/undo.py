"""Takes back what a run wrote into tensors that were there before it, also those that only a closure knows."""

from collections.abc import Iterable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from dpaudit.run.torch_private import ops


class Undo:
    def __init__(self) -> None:
        self._settled: set[StorageWeakRef] = set()  # made by the run, or saved already
        self._contents: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}

    @property
    def leaves(self) -> list[torch.Tensor]:
        """The tensors, among those read, that gradients flow to."""
        return [leaf for leaf in self._gradients if leaf.requires_grad]

    def before(self, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor]) -> None:
        for tensor in read:
            if tensor.requires_grad and tensor.is_leaf and tensor not in self._gradients:
                self._gradients[tensor] = tensor.grad
        for storage in _storages(written):
            if (key := StorageWeakRef(storage)) not in self._settled:
                self._settled.add(key)
                self._contents.append((storage, storage.clone()))

    def after(self, read: Iterable[torch.Tensor], returned: Iterable[torch.Tensor]) -> None:
        self._settled |= set(map(StorageWeakRef, _storages(returned))) - set(map(StorageWeakRef, _storages(read)))

    def restore(self) -> None:
        with ops.unobserved():
            for storage, contents in self._contents:
                storage[: contents.nbytes()].copy_(contents)
            for leaf, gradient in self._gradients.items():
                leaf.grad = gradient


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if ops.is_dense(tensor) and not tensor.is_meta]
