"""Puts a dataset's largest samples into the first batches of each DataLoader pass, since the others are skipped."""

import heapq
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from dpaudit.core import trees
from dpaudit.core.session import Session
from dpaudit.observe.loaders import LoaderListener, LoaderPass, nested_samplers

_REPLACED = 2  # batches, so that the second meets the optimizer's state
_SEARCH_SECONDS = 1.0  # for each dataset, without --longest
_STRIDE = 2**61 - 1  # a prime, so that its multiples visit every index, and all parts of the dataset early


def size_of(sample: Any) -> int:
    """Return the number of values in a sample: elements of arrays, characters of text and items of lists."""
    if isinstance(sample, torch.Tensor | numpy.ndarray):
        return int(numpy.prod(sample.shape))
    if isinstance(sample, str | bytes) or (isinstance(sample, list) and sample and isinstance(sample[0], int | float)):
        return len(sample)
    parts = sample.values() if isinstance(sample, Mapping) else [child for _, child in trees.children(sample)]
    return sum(map(size_of, parts)) or 1


class LongestBatches(LoaderListener):
    """``--longest``: reads each dataset once, and makes the first batches of its largest samples."""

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


class RareLongerSample(LoaderListener):
    """Looks briefly for a larger sample if the first two batches are alike, and puts it into the second.

    The batches that run then show that shapes vary, unless ``collate_fn`` gives them all one shape.
    """

    def __init__(self) -> None:
        self._largest: dict[int, tuple[Any, tuple[int, int]]] = {}  # as in LongestBatches; a size and its index
        self._batches: weakref.WeakKeyDictionary[LoaderPass, list[Any]] = weakref.WeakKeyDictionary()

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        if len(batches := self._batches.setdefault(loader_pass, [])) == _REPLACED:
            return indices
        batches.append(indices)
        if len(batches) < _REPLACED or not _may_draw_any(loader_pass):
            return indices
        dataset = loader_pass.dataset
        with suppress(Exception):  # a sample may be readable only in a worker
            first, second = (max(size_of(dataset[index]) for index in batch) for batch in batches)
            if first == second:
                if id(dataset) not in self._largest:
                    self._largest[id(dataset)] = dataset, max(_some_sizes(dataset), key=lambda found: found[0])
                size, index = self._largest[id(dataset)][1]
                return [index, *indices[1:]] if size > second else indices
        return indices


def _may_draw_any(loader_pass: LoaderPass) -> bool:
    """Return whether any sample may come in any batch. A sampler of the script's own may leave the long ones out."""
    *_, batch_sampler, sampler = None, *nested_samplers(loader_pass.sampler)
    covers_all = type(sampler) in (SequentialSampler, DistributedSampler) or isinstance(sampler, RandomSampler)
    return covers_all and type(batch_sampler) is BatchSampler


def _some_sizes(dataset: Any) -> Iterator[tuple[int, int]]:
    """Yield the size and the index of each sample that there is time to read."""
    deadline, length = time.monotonic() + _SEARCH_SECONDS, len(dataset)
    for turn in range(length):
        index = turn * _STRIDE % length
        yield size_of(dataset[index]), index
        if time.monotonic() > deadline:
            return
