"""What the tape says of datasets, of passes over a DataLoader, and of batches."""

import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from dpaudit.compare.events.lines import here
from dpaudit.compare.events.rng import HostRngState
from dpaudit.core import trees
from dpaudit.core.paths import KeyPath

Name = tuple[Hashable, Hashable]  # of a dataset: by the line that first gave it a loader, and failing that by its class


class Datasets:
    """Frameworks replace the script's loaders on several devices, and keep its datasets."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[DataLoader[Any], Name] = weakref.WeakKeyDictionary()
        self._counts: Counter[Hashable] = Counter()

    def name(self, loader: DataLoader[Any]) -> Name:
        if loader not in self._names:
            known = next((name for other, name in list(self._names.items()) if other.dataset is loader.dataset), None)
            if known is None:
                self._counts.update([place := here(), kind := type(loader.dataset).__name__])
                known = (place, self._counts[place]), (kind, self._counts[kind])
            self._names[loader] = known
        return self._names[loader]


@dataclass
class PassFacts:
    number: int
    dataset: Name
    length: int | None  # in batches
    samples: int | None  # in the dataset
    trained: bool = False


class BatchFacts(NamedTuple):
    indices: list[Any] | None
    rng_state: HostRngState
    on_gpu: frozenset[KeyPath]  # the tape keeps all on the host
    is_shortened: bool  # its pass, by --quick


def listed(indices: Any) -> list[Any] | None:
    indices = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
    if not isinstance(indices, list):
        return None
    indices = [int(index) if hasattr(index, "__index__") else index for index in indices]
    return indices if all(isinstance(index, Hashable) for index in indices) else None


def on_gpu(batch: Any) -> frozenset[KeyPath]:
    return frozenset(path for path, node in trees.inside(batch) if isinstance(node, Tensor) and node.is_cuda)
