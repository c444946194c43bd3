"""Private names of DataLoader's iterators."""

import weakref
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

from dpaudit.core.torch_private.lookup import Feature

_PASSES = Feature("the samples that DataLoaders deliver", used_by=["torch.utils.data.DataLoader.__iter__"])
START_PASS, START_OTHER_PASS, RESTART_PASS, NEXT_BATCH, NEXT_INDEX = _PASSES.patch_points(
    "torch.utils.data.dataloader._SingleProcessDataLoaderIter.__init__",
    "torch.utils.data.dataloader._BaseDataLoaderIter.__init__",  # of any iterator, such as torchdata's
    "torch.utils.data.dataloader._BaseDataLoaderIter._reset",  # with workers, every pass starts here
    "torch.utils.data.dataloader._BaseDataLoaderIter.__next__",
    "torch.utils.data.dataloader._BaseDataLoaderIter._next_index",
)

_WORKERS = Feature("the random streams of DataLoader workers")
START_WORKERS, FETCH_BATCH = _WORKERS.patch_points(
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__init__",
    "torch.utils.data._utils.fetch._MapDatasetFetcher.fetch",
)


def undrawn_indices(iterator: Any) -> Any:
    """Return the iterator over the indices that the sampler has yet to give in this pass."""
    return iterator._sampler_iter


def set_undrawn_indices(iterator: Any, indices: Iterator[Any]) -> None:
    """Have the rest of this pass draw these indices."""
    iterator._sampler_iter = indices


def unloaded_batches(iterator: Any) -> Iterator[Any]:
    """Return an iterator over the batches that this pass has yet to load. It does not keep the pass alive."""
    load, reference = type(iterator)._next_data, weakref.ref(iterator)
    return map(lambda _: load(reference()), repeat(None))  # noqa: C417 - a generator would not pass StopIteration on


def set_unloaded_batches(iterator: Any, batches: Iterator[Any] | None) -> None:
    """Have an iterator deliver these batches, or with None its own again."""
    vars(iterator).pop("_next_data", None)
    if batches is not None:
        iterator._next_data = batches.__next__


def prefetcher(iterator: Any) -> Callable[[], None] | None:
    """Return the method by which an iterator with workers hands them one more batch, or None if it has none."""
    return getattr(iterator, "_try_put_index", None)


def loader_parts(iterator: Any) -> tuple[Any, Any, int, int]:
    """Return the dataset, the (batch) sampler, the number of workers and the number of batches delivered."""
    return iterator._dataset, iterator._index_sampler, iterator._num_workers, iterator._num_yielded
