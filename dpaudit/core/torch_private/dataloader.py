"""Private names of DataLoader's iterators."""

from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

__all__ = ["LoaderIterator"]

START_PASS = (_SingleProcessDataLoaderIter, "__init__")
RESTART_PASS = (LoaderIterator, "_reset")  # with workers, every pass starts here
NEXT_BATCH = (LoaderIterator, "__next__")
NEXT_INDEX = (LoaderIterator, "_next_index")


def undrawn_indices(iterator: Any) -> Any:
    """What the sampler has yet to give in this pass."""
    return iterator._sampler_iter


def loader_parts(iterator: Any) -> tuple[Any, Any, int, int]:
    """The dataset, the sampler or batch sampler, the number of workers and the number of batches delivered."""
    return iterator._dataset, iterator._index_sampler, iterator._num_workers, iterator._num_yielded
