"""Private names by which DataLoader's iterators collate."""

from collections.abc import Callable
from typing import Any

from dpaudit.core.torch_private.lookup import Feature, find

_MODULE = "torch.utils.data.dataloader"
_ITERATORS = ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")

_SAMPLES = Feature("the samples that enter a collate_fn", used_by=["torch.utils.data.DataLoader.__iter__"])
MAKE_ITERATOR, *NEXT_DATA = _SAMPLES.patch_points(
    f"{_MODULE}._BaseDataLoaderIter.__init__", *(f"{_MODULE}.{name}._next_data" for name in _ITERATORS)
)
_TORCHS_OWN = [find(f"{_MODULE}.{name}") for name in _ITERATORS]


def wrap_collate(iterator: Any, wrapper: Callable[[Any], Any]) -> None:
    """Wrap the ``collate_fn`` of an iterator that is being made, if its batches are sure to pass ``NEXT_DATA``."""
    if type(iterator) in _TORCHS_OWN:
        iterator._collate_fn = wrapper(iterator._collate_fn)
