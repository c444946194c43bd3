"""Puts a dataset's largest samples into the first batches of each DataLoader pass, since the others are skipped."""

import copy
import heapq
import inspect
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from dpaudit.core import frames, trees
from dpaudit.core.session import Session
from dpaudit.distributed.phrases import line
from dpaudit.fit.inside.read_ahead import ReadAhead
from dpaudit.observe.loaders import LoaderListener, LoaderPass, length_of, nested_samplers
from dpaudit.report.records import NotCheckedKind

_REPLACED = 2  # batches, so that the second meets the optimizer's state
_SEARCH_SECONDS = 1.0  # for each dataset, without --longest
_MOST_WAITING = 2**24  # values in the batches of a stream that are read ahead
_CLEARLY_MORE = 1.05  # times the values of a sample; one with a few more labels takes no more memory
_STRIDE = 2**61 - 1  # a prime, so that its multiples visit every index, and all parts of the dataset early
_NOT_ALL = "the search for one read only a part of the data; --longest reads all"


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


class _Search:
    """The time for reading one dataset, and the largest thing that was found in it."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _SEARCH_SECONDS
        self.largest: Any = None
        self.most = self.values = self.read = 0  # the largest size, the sum of all sizes, and their number

    def note(self, found: Any, size: int) -> None:
        self.values, self.read = self.values + size, self.read + 1
        if size > self.most:
            self.largest, self.most = found, size

    def is_over(self) -> bool:
        return time.monotonic() > self._deadline


class RareLongerSample(LoaderListener):
    """Looks briefly for a larger batch than the first two of a pass, and makes it the second.

    The batches that run then show that shapes vary, unless ``collate_fn`` gives them all one shape.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        # By loader. A strong reference would keep its dataset alive, which may hold tensors on a GPU.
        self._found: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._drawn: weakref.WeakKeyDictionary[LoaderPass, int] = weakref.WeakKeyDictionary()

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        self._drawn[loader_pass] = drawn = self._drawn.get(loader_pass, 0) + 1
        if drawn != _REPLACED or type(loader_pass.dataset) is TensorDataset:  # whose samples all have one size
            return indices
        indices = copy.copy(indices)  # a sampler may fill one list again and again
        if _may_draw_any(loader_pass):
            index = self._once(self._largest_sample, loader_pass)
            largest = None if index is None else [index, *indices[1:]]
        else:
            largest = self._once(self._largest_drawn, loader_pass)
        is_larger = largest is not None and _padded_size(loader_pass, largest) > _padded_size(loader_pass, indices)
        return largest if is_larger else indices

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        batch = load()
        if loader_pass.is_stream and not loader_pass.batches and _owner(loader_pass) not in self._found:
            if any(isinstance(part, torch.Tensor) and part.is_cuda for _, part in trees.inside(batch)):
                self._list("the stream's batches are on a GPU, where they would count if they were read ahead")
            elif _has_queue(loader_pass.dataset):
                self._list("the stream has a queue, which may wait for the training, so it was not read ahead")
            else:
                loader_pass.go_on_with(_LargestFirst(loader_pass, partial(self._largest_coming, loader_pass)))
        return batch

    def _once(self, search: Callable[[LoaderPass], Any], loader_pass: LoaderPass) -> Any:
        """Return the result of a search, which is not repeated for later passes over the same loader."""
        if (owner := _owner(loader_pass)) not in self._found:
            self._found[owner] = search(loader_pass)
        return self._found[owner]

    def _largest_sample(self, loader_pass: LoaderPass) -> int | None:
        """Return the index of the largest sample that there is time to read."""
        search = _search_dataset(loader_pass.dataset)
        if search.read < (length_of(loader_pass.dataset) or 0):
            self._list(_NOT_ALL)
        return search.largest

    def _largest_drawn(self, loader_pass: LoaderPass) -> Any:
        """Return the indices of the largest batch among those that a sampler of the script's own has yet to give."""
        search, coming = _Search(), ReadAhead(loader_pass.rest(), copy.copy)
        loader_pass.go_on_with(coming)
        while not search.is_over() and coming.read():
            search.note(coming.waiting[-1], _padded_size(loader_pass, coming.waiting[-1]))
        if search.read and not (coming.is_all and search.most):
            self._list(_NOT_ALL)
        elif search.most and _may_draw_others(loader_pass) and _has_longer_sample(loader_pass, search.largest):
            reason = "the dataset has one, which another rank or epoch may draw; --longest measures it"
            self._list(reason, "inconclusive")
        return copy.copy(search.largest)

    def _largest_coming(self, loader_pass: LoaderPass, coming: ReadAhead) -> int:
        """Read ahead in a stream, and return the position of the largest batch among those that then wait."""
        search, self._found[_owner(loader_pass)] = _Search(), None
        while not search.is_over() and search.values <= _MOST_WAITING and coming.read():
            search.note(search.read, _values_in(coming.waiting[-1]))
        if not coming.is_all:
            self._list("the search for one read only the start of the stream")
        return search.largest or 0

    def _list(self, reason: str, kind: NotCheckedKind = "limit") -> None:
        self._session.skip(f"a rare longer sample in the loop at {line(frames.here())}", reason, kind)


class _LargestFirst(ReadAhead):
    """A stream's batches from the second on. The search waits for that one, as a script may only peek at the first.

    New batches come before those that were read ahead, since the script may have the stream make longer ones by then.
    """

    def __init__(self, loader_pass: LoaderPass, search: Callable[[ReadAhead], int]) -> None:
        # A worker's tensors each hold a file open.
        super().__init__(loader_pass.rest(), copy.deepcopy if loader_pass.workers else lambda batch: batch)
        self._search: Callable[[ReadAhead], int] | None = search

    def __next__(self) -> Any:
        position = 0
        if search := self._search:
            self._search, position = None, search(self)
        elif self.waiting and self.read():  # a smaller one may be the stream's last, and stays behind
            position = -1 if _values_in(self.waiting[-1]) >= _values_in(self.waiting[-2]) else -2
        if not position:
            return super().__next__()
        batch = self.waiting[position]
        del self.waiting[position]
        return batch


def _values_in(batch: Any) -> int:
    """Return the number of values in a batch, or more than may wait if it cannot be counted, as one with a cycle."""
    with suppress(Exception):
        return size_of(batch)
    return _MOST_WAITING + 1


def _has_queue(stream: Any, depth: int = 3) -> bool:
    """Return whether a stream holds a queue or its ``__iter__`` names one. The streams that it wraps count too."""
    parts = list(getattr(stream, "__dict__", {}).values())
    with suppress(TypeError, ValueError):  # it is no Python function, or a variable has no value yet
        named = inspect.getclosurevars(type(stream).__iter__)
        parts += [*named.nonlocals.values(), *named.globals.values()]
    wrapped = (part for part in parts if depth and isinstance(part, IterableDataset))
    is_held = any(hasattr(type(part), "get_nowait") for part in parts)
    return is_held or any(_has_queue(part, depth - 1) for part in wrapped)


def _owner(loader_pass: LoaderPass) -> Any:
    """Return the DataLoader, or the pass itself if that is not known."""
    return loader_pass if loader_pass.loader is None else loader_pass.loader


def _is_batched(loader_pass: LoaderPass) -> bool:
    """Return whether the sampler gives the indices of several samples at once, and not one key of the dataset."""
    return loader_pass.loader is None or loader_pass.loader.batch_sampler is not None


def _padded_size(loader_pass: LoaderPass, indices: Any) -> int:
    """Return the values in a batch that is padded to its largest sample, or 0 if only a worker can read those."""
    with suppress(Exception):
        keys = indices if _is_batched(loader_pass) else [indices]
        return len(keys) * max(size_of(loader_pass.dataset[key]) for key in keys)
    return 0


def _may_draw_any(loader_pass: LoaderPass) -> bool:
    """Return whether any sample may come in any batch. A sampler of the script's own may leave the long ones out."""
    *_, batch_sampler, sampler = None, *nested_samplers(loader_pass.sampler)
    covers_all = type(sampler) in (SequentialSampler, DistributedSampler) or isinstance(sampler, RandomSampler)
    return covers_all and type(batch_sampler) is BatchSampler and _is_batched(loader_pass)


def _may_draw_others(loader_pass: LoaderPass) -> bool:
    """Return whether another rank, or another epoch, may draw samples that this pass does not."""
    *_, sampler = nested_samplers(loader_pass.sampler)
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return has_ranks or (loader_pass.shuffled and type(sampler) is not SubsetRandomSampler)


def _has_longer_sample(loader_pass: LoaderPass, indices: Any) -> bool:
    """Return whether a sample of the dataset is longer than any in this batch, also once it is collated."""
    dataset, index = loader_pass.dataset, _search_dataset(loader_pass.dataset).largest
    if index is None or loader_pass.loader is None:
        return False
    with suppress(Exception):  # collate_fn may refuse what the sampler is there to leave out
        is_batched = _is_batched(loader_pass)
        samples = dataset[index], max((dataset[key] for key in (indices if is_batched else [indices])), key=size_of)
        longer, usual = (loader_pass.loader.collate_fn([sample] if is_batched else sample) for sample in samples)
        return _tensor_values(longer) > _CLEARLY_MORE * _tensor_values(usual)
    return False


def _tensor_values(batch: Any) -> int:
    """Return the number of values in a batch's tensors, which leaves out file names, or in all of it if it has none."""
    return sum(part.numel() for _, part in trees.inside(batch) if isinstance(part, torch.Tensor)) or size_of(batch)


def _search_dataset(dataset: Any) -> _Search:
    """Return the search through as many samples as there is time to read. It finds an index."""
    search, length = _Search(), length_of(dataset) or 0
    with suppress(Exception):  # a sample may be readable only in a worker
        while search.read < length and not search.is_over():
            search.note(index := search.read * _STRIDE % length, size_of(dataset[index]))
    return search
