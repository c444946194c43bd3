"""Takes back what a run wrote into tensors that were there before it, also those that only a closure knows."""

from collections.abc import Iterable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from dpaudit.core.torch_private import ops


class Undo:
    def __init__(self) -> None:
        self._settled: set[StorageWeakRef] = set()  # made by the run, or saved already
        self._contents: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def before(self, written: Iterable[torch.Tensor]) -> None:
        for storage in _storages(written):
            if (key := StorageWeakRef(storage)) not in self._settled:
                self._settled.add(key)
                self._contents.append((storage, storage.clone()))

    def after(self, read: Iterable[torch.Tensor], returned: Iterable[torch.Tensor]) -> None:
        self._settled |= set(map(StorageWeakRef, _storages(returned))) - set(map(StorageWeakRef, _storages(read)))

    def restore(self) -> None:
        with ops.unobserved():
            for storage, contents in self._contents:
                _as_bytes(storage)[: contents.nbytes()] = _as_bytes(contents)  # it may have grown


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if ops.is_dense(tensor) and not tensor.is_meta]
