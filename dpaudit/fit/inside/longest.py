"""``--longest``: makes the first batches of each DataLoader pass out of the dataset's largest samples."""

import heapq
import weakref
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from dpaudit.core import trees
from dpaudit.core.session import Session
from dpaudit.observe.loaders import LoaderListener, LoaderPass

_REPLACED = 2  # batches, so that the second meets the optimizer's state


def size_of(sample: Any) -> int:
    """Return the number of values in a sample: elements of arrays, characters of text and items of lists."""
    if isinstance(sample, torch.Tensor | numpy.ndarray):
        return int(numpy.prod(sample.shape))
    if isinstance(sample, str | bytes) or (isinstance(sample, list) and sample and isinstance(sample[0], int | float)):
        return len(sample)
    parts = sample.values() if isinstance(sample, Mapping) else [child for _, child in trees.children(sample)]
    return sum(map(size_of, parts)) or 1


class LongestBatches(LoaderListener):
    """Reads each dataset once to find its largest samples."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._sizes: dict[int, tuple[Any, list[int]]] = {}  # by the dataset's id, with the dataset, which keeps that id
        self._drawn: weakref.WeakKeyDictionary[LoaderPass, int] = weakref.WeakKeyDictionary()

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        self._drawn[loader_pass] = drawn = self._drawn.get(loader_pass, 0) + 1
        if drawn > _REPLACED:
            return indices
        dataset = loader_pass.dataset
        if loader_pass.is_stream or not hasattr(dataset, "__len__") or not loader_pass.length:
            self._session.skip(
                "the longest batch of a stream", "--longest needs a dataset with a length", "inconclusive"
            )
            return indices
        if id(dataset) not in self._sizes:
            self._sizes[id(dataset)] = dataset, [size_of(dataset[index]) for index in range(len(dataset))]
        sizes = self._sizes[id(dataset)][1]
        if not isinstance(indices, list):
            return max(range(len(sizes)), key=sizes.__getitem__)
        batches = list(loader_pass.sampler)
        if len({len(batch) for batch in batches[:-1]}) > 1:  # a sampler with a budget of tokens never mixes freely
            return max(batches, key=lambda batch: len(batch) * max(sizes[index] for index in batch))
        return heapq.nlargest(len(indices), range(len(sizes)), key=sizes.__getitem__)
