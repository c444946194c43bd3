"""Observes passes over DataLoaders, and lets a listener change their indices or batches."""

import random
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info

from dpaudit.core import taps, trees
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.paths import root
from dpaudit.core.torch_private import dataloader as private_dataloader
from dpaudit.core.torch_private import tensors as private_tensors

__tracebackhide__ = True

_PERMUTING: list[tuple[Any, str]] = [
    (torch, "randperm"),
    (random, "shuffle"),
    (random.Random, "shuffle"),
    (np.random, "shuffle"),
    (np.random, "permutation"),
]
# In a stream these may be making up the samples themselves.
_CHOOSING = [(torch, "randint"), (torch, "multinomial"), (random, "sample"), (np.random, "default_rng")]

# The samples and the batches, by iterator, for all observers.
_skipped: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


class LoaderPass:
    """One iteration over a DataLoader, usually an epoch. It keeps neither the loader nor its iterator alive."""

    def __init__(self, iterator: Any, loader: DataLoader[Any] | None) -> None:
        self._iterator = weakref.ref(iterator)
        self._loader = weakref.ref(loader) if loader is not None else lambda: None
        self.batches = 0 if loader is not None else private_dataloader.loader_parts(iterator)[3]  # loaded so far
        self.shuffled = False  # random numbers were drawn for its order; known from the first batch on
        self.stopped = False  # by StopIteration
        self.skipped = self.skipped_batches = 0  # samples and batches that a listener has passed over
        self.missing_batches = 0  # those that were to be passed over, when the sampler ended before its length
        self.trained = False  # see training_passes.py
        self.began = self.replaced = False
        self.started_at = time.monotonic_ns()
        self.is_stream = isinstance(self.dataset if loader is None else loader.dataset, IterableDataset)

    @property
    def loader(self) -> DataLoader[Any] | None:
        """The DataLoader; None once it is freed, or if the pass is older than the observer."""
        return self._loader()

    @property
    def dataset(self) -> Any:
        return private_dataloader.loader_parts(self._iterator())[0]

    @property
    def sampler(self) -> Any:
        """The batch sampler, or the sampler of a loader that makes no batches."""
        return private_dataloader.loader_parts(self._iterator())[1]

    @property
    def workers(self) -> int:
        return private_dataloader.loader_parts(self._iterator())[2]

    @cached_property
    def length(self) -> int | None:
        """The number of batches, if the sampler knows it."""
        return length_of(self.sampler)

    @property
    def last_batch_size(self) -> int | None:
        """The size of the last batch, which is known in advance under torch's own BatchSampler."""
        sampler = self.sampler
        if not self.length or type(sampler).__iter__ is not BatchSampler.__iter__:
            return None
        return sampler.batch_size if sampler.drop_last else (len(sampler.sampler) - 1) % sampler.batch_size + 1

    @property
    def used_up(self) -> bool:
        """Whether all batches were loaded. A loop that counts its batches never meets StopIteration."""
        return self.stopped or self.batches == self.length

    @property
    def is_open(self) -> bool:
        """Whether the script may still be in its loop, if only on the last batch."""
        return not (self.stopped or self.replaced) and self._iterator() is not None

    def skip(self, indices: Any, batches: int) -> Any:
        """Drop ``batches`` batches without loading them, starting with ``indices``, and return the next indices.

        Call it from ``LoaderListener.drew``.
        """
        iterator = self._iterator()
        samples, earlier_batches = _skipped.get(iterator, (0, 0))
        self.missing_batches += batches
        for later in islice(private_dataloader.undrawn_indices(iterator), batches):
            self.missing_batches -= 1
            samples += len(indices) if type(indices) is list else length_of(indices) or 1
            indices = later
        _skipped[iterator] = samples, earlier_batches + batches
        return indices

    def rest(self) -> Iterator[Any]:
        """Return an iterator over the coming batches of a stream, or else over their indices. No listener is told."""
        get = private_dataloader.unloaded_batches if self.is_stream else private_dataloader.undrawn_indices
        return get(self._iterator())

    def go_on_with(self, rest: Iterator[Any]) -> None:
        """Have the pass take what ``rest()`` would give from this iterator."""
        put = private_dataloader.set_unloaded_batches if self.is_stream else private_dataloader.set_undrawn_indices
        put(self._iterator(), rest)

    @property
    def can_prefetch(self) -> bool:
        """Whether workers load its batches, and ``prefetch`` can order one."""
        return private_dataloader.prefetcher(self._iterator()) is not None

    def prefetch(self) -> None:
        """Draw the indices of one batch and hand them to a worker, in place of a draw that ``may_draw`` put off."""
        if order_batch := private_dataloader.prefetcher(self._iterator()):
            order_batch()

    def noting_shuffles(self) -> AbstractContextManager[None]:
        """Return a block that sets ``shuffled`` if a random order is drawn in it, up to the first batch."""
        if self.shuffled or self.batches:
            return nullcontext()
        noting = notifying(lambda *args, **kwargs: setattr(self, "shuffled", True))
        functions = _PERMUTING if self.is_stream else _PERMUTING + _CHOOSING
        return patched(Patch(owner, name, noting) for owner, name in functions)


class LoaderListener:
    """Base class for the listeners of ``observing_loaders``. Its methods change nothing; override what is needed."""

    def began(self, loader_pass: LoaderPass) -> None:
        """Note a new pass. This is called before the other methods."""

    def may_draw(self, loader_pass: LoaderPass) -> bool:
        """Return whether the sampler is asked now. To the loader, False looks like the sampler's end."""
        return True

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        """Return the indices to load: a batch's, or one. With workers they are drawn some batches ahead."""
        return indices

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        """Return the script's next batch. ``load`` gives the loader's own, or raises StopIteration."""
        return load()


class _Observer:
    """The taps on DataLoader's iterators for one listener."""

    def __init__(self, listener: LoaderListener) -> None:
        self._listener = listener
        self._passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        # `for batch in DataLoader(...)` lets go of the loader before its first batch.
        self._loaders: weakref.WeakKeyDictionary[Any, DataLoader[Any]] = weakref.WeakKeyDictionary()

    def _reading(self, iterator: Any) -> LoaderPass | None:
        """Return the iterator's pass, and announce it the first time; None inside a DataLoader worker."""
        if get_worker_info() is not None:  # a worker's dataset has a loader of its own
            return None
        loader_pass = self._passes.get(iterator) or self._passes.setdefault(iterator, LoaderPass(iterator, None))
        if not loader_pass.began:
            loader_pass.began = True
            _ = loader_pass.length  # asked while the iterator lives
            self._listener.began(loader_pass)
        return loader_pass

    def start(self, method: Any, iterator: Any, args: Any, kwargs: Any) -> None:
        """Begin a pass. Persistent workers keep one iterator for every epoch, and reset it."""
        if earlier := self._passes.get(iterator):
            earlier.replaced = True
            private_dataloader.set_unloaded_batches(iterator, None)
        _skipped.pop(iterator, None)
        loader = args[0] if args else kwargs["loader"]
        if not loader.persistent_workers:  # such a loader holds its iterator, and neither would ever go
            self._loaders[iterator] = loader
        loader_pass = self._passes[iterator] = LoaderPass(iterator, loader)
        with loader_pass.noting_shuffles():
            method(*args, **kwargs)

    def start_other(self, method: Any, iterator: Any, args: Any, kwargs: Any) -> None:
        """Begin a pass of an iterator that only has torch's base class."""
        if iterator in self._passes:
            method(*args, **kwargs)
        else:
            self.start(method, iterator, args, kwargs)

    def draw(self, method: Any, iterator: Any, args: Any, kwargs: Any) -> Any:
        """Take the next indices from the sampler, and let the listener replace them."""
        if (loader_pass := self._reading(iterator)) is None or loader_pass.is_stream:
            return method()
        if not self._listener.may_draw(loader_pass):
            raise StopIteration
        with loader_pass.noting_shuffles():
            indices = method()
        loader_pass.skipped, loader_pass.skipped_batches = _skipped.get(iterator, (0, 0))
        return self._listener.drew(loader_pass, indices)

    def load(self, method: Any, iterator: Any, args: Any, kwargs: Any) -> Any:
        """Let the listener load or replace the next batch, and count it."""
        if (loader_pass := self._reading(iterator)) is None:
            return method()

        def load() -> Any:
            with loader_pass.noting_shuffles() if loader_pass.is_stream else nullcontext():
                return method()

        try:
            batch = self._listener.next_batch(loader_pass, load)
        except StopIteration:
            loader_pass.stopped = True
            raise
        loader_pass.batches += 1
        return batch


@contextmanager
def observing_loaders(listener: LoaderListener) -> Iterator[None]:
    """Tell ``listener`` of every pass over a DataLoader in this process, while the block lasts."""
    observer = _Observer(listener)
    with (
        taps.tap(*private_dataloader.START_PASS, observer.start),
        taps.tap(*private_dataloader.START_OTHER_PASS, observer.start_other),
        taps.tap(*private_dataloader.RESTART_PASS, observer.start),
        taps.tap(*private_dataloader.NEXT_INDEX, observer.draw),
        taps.tap(*private_dataloader.NEXT_BATCH, observer.load),
    ):
        yield


@contextmanager
def observing_lengths(listener: Callable[[DataLoader[Any], int], int]) -> Iterator[None]:
    """Have ``len(loader)`` give what ``listener`` returns for the loader and its own length, while the block lasts.

    That includes a subclass's ``__len__`` if its sampler has no length, as one that repeats without end has none.
    """
    tapped: set[type] = {DataLoader}

    def length(method: Any, loader: DataLoader[Any], args: Any, kwargs: Any) -> int:
        return listener(loader, method())

    def subclass_length(method: Any, loader: DataLoader[Any], args: Any, kwargs: Any) -> int:
        parts = vars(loader)  # a wrapper of another loader may have none of them
        sampler = parts.get("sampler") if parts.get("batch_sampler") is None else loader.batch_sampler
        is_endless = (
            sampler is not None and not isinstance(loader.dataset, IterableDataset) and length_of(sampler) is None
        )
        return listener(loader, method()) if is_endless else method()

    def tap_subclass(loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        if (owner := next(kind for kind in type(loader).__mro__ if "__len__" in vars(kind))) not in tapped:
            tapped.add(owner)
            stack.enter_context(taps.tap(owner, "__len__", subclass_length))

    with ExitStack() as stack:
        stack.enter_context(taps.tap(DataLoader, "__len__", length))
        stack.enter_context(patched([Patch(DataLoader, "__init__", notifying(tap_subclass))]))
        yield


def length_of(sampler: Any) -> int | None:
    """Return the length of a sampler, loader or dataset, or None if it has none."""
    with suppress(TypeError, NotImplementedError):
        return len(sampler)
    return None


def nested_samplers(sampler: Any) -> Iterator[Any]:
    """Yield a batch sampler and the samplers inside it, outermost first."""
    for _ in range(8):
        yield sampler
        inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        if (sampler := next((candidate for candidate in inner if candidate is not None), None)) is None:
            return


def columns(batch: Any) -> list[Any]:
    """Return the tensors, arrays and lists of strings in a batch, which may have a row for each sample."""
    return [
        node
        for _, node in islice(trees.walk(batch, root()), 4096)
        if (private_tensors.has_readable_values(node) and node.ndim and node.numel())
        or (isinstance(node, np.ndarray) and node.ndim)
        or (isinstance(node, list | tuple) and node and isinstance(node[0], str))
    ]
