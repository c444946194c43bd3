"""Private names of DataLoader's iterators."""

from collections.abc import Callable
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


def prefetcher(iterator: Any) -> Callable[[], None] | None:
    """Return the method by which an iterator with workers hands them one more batch, or None if it has none."""
    return getattr(iterator, "_try_put_index", None)


def loader_parts(iterator: Any) -> tuple[Any, Any, int, int]:
    """Return the dataset, the (batch) sampler, the number of workers and the number of batches delivered."""
    return iterator._dataset, iterator._index_sampler, iterator._num_workers, iterator._num_yielded
