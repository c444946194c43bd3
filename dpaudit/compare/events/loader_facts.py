"""What the tape says of datasets, of passes over a DataLoader, and of batches."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from dpaudit.compare.events.lines import here
from dpaudit.compare.events.rng import HostRngState
from dpaudit.core import trees
from dpaudit.core.paths import KeyPath

# A dataset goes by the line that first gave it a loader, and failing that by its class.
DatasetKey = tuple[Hashable, Hashable]

MOST_HELD = 8  # datasets that take no weak reference, such as lists


class Datasets:
    """Gives each loader's dataset a key that is the same in both runs.

    Datasets are named and not loaders, because on several devices frameworks replace the script's loaders.
    """

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[DataLoader[Any], DatasetKey] = weakref.WeakKeyDictionary()
        self._counts: Counter[Hashable] = Counter()
        # A dataset keeps its key when its loaders go, which the garbage collector decides otherwise in each run.
        self._known: list[tuple[Callable[[], Any], DatasetKey]] = []
        self._held: deque[tuple[Any, DatasetKey]] = deque(maxlen=MOST_HELD)

    def name(self, loader: DataLoader[Any]) -> DatasetKey:
        """Return the key of this loader's dataset."""
        if loader not in self._names:
            self._names[loader] = self._key_of(loader.dataset)
        return self._names[loader]

    def _key_of(self, dataset: Any) -> DatasetKey:
        self._known = [(ref, key) for ref, key in self._known if ref() is not None]
        for other, key in (*((ref(), key) for ref, key in self._known), *self._held):
            if other is dataset:
                return key
        self._counts.update([place := here(), class_name := type(dataset).__name__])
        key = (place, self._counts[place]), (class_name, self._counts[class_name])
        try:
            self._known.append((weakref.ref(dataset), key))
        except TypeError:
            self._held.append((dataset, key))
        return key


@dataclass
class PassFacts:
    """One rank's pass over a DataLoader. ``trained`` is set once one of its batches has fed a backward."""

    number: int
    dataset: DatasetKey
    length: int | None  # in batches
    samples: int | None  # in the dataset
    trained: bool = False


class BatchFacts(NamedTuple):
    """What goes on the tape with a loader's batch: the samples' indices, and the RNG state after loading."""

    indices: list[Any] | None
    rng_state: HostRngState
    on_gpu: frozenset[KeyPath]  # the tape keeps all on the host
    skipped: int  # the batches of its pass that --quick has skipped so far


def index_list(indices: Any) -> list[Any] | None:
    """Return a batch sampler's indices as a list of hashable values, or None if they are something else."""
    indices = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
    if not isinstance(indices, list):
        return None
    if set(map(type, indices)) <= {int}:  # the usual case, told quickly
        return list(indices)
    indices = [int(index) if hasattr(index, "__index__") else index for index in indices]
    return indices if all(isinstance(index, Hashable) for index in indices) else None


def on_gpu(batch: Any) -> frozenset[KeyPath]:
    """Return the paths of the batch's tensors that are on a GPU."""
    return frozenset(path for path, node in trees.inside(batch) if isinstance(node, Tensor) and node.is_cuda)
