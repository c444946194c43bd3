"""Keeps the samples that enter a DataLoader's ``collate_fn``, so that another run can collate them otherwise.

They are taken after augmentation, in whichever process loads them, and travel with their batch as bytes.
"""

import io
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from dpaudit.compare.events.tensor_files import TensorPickler
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import collation as private_collation
from dpaudit.core.torch_private import dispatcher as private_dispatcher

__tracebackhide__ = True


class Samples(NamedTuple):
    """The samples of one batch. They stay pickled, since a ``collate_fn`` may change what it is given."""

    size: int
    pickled: bytes

    def load(self) -> list[Any]:
        """Return a fresh copy of the samples."""
        with private_dispatcher.unobserved():
            return pickle.loads(self.pickled)


class _SamplePickler(TensorPickler):
    """Leaves a subclass of Tensor, such as torchvision's BoundingBoxes, to its own pickling."""

    def reducer_override(self, value: Any) -> Any:
        return super().reducer_override(value) if type(value) is Tensor else NotImplemented


class _BatchWithSamples(NamedTuple):
    batch: Any
    samples: Samples | None


@dataclass(frozen=True)
class _KeepingCollate:
    """Stands in for a ``collate_fn``, also in a worker process."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> _BatchWithSamples:
        kept = None
        if isinstance(samples, list):  # `__getitems__` may return a whole batch instead
            with suppress(Exception), private_dispatcher.unobserved():  # a sample may hold an open file
                _SamplePickler(buffer := io.BytesIO(), protocol=5).dump(samples)
                kept = Samples(len(samples), buffer.getvalue())
        return _BatchWithSamples(self.collate(samples), kept)


class SampleKeeper(threading.local):
    """Has the samples of the batch that this thread has just loaded."""

    _latest: Samples | None = None

    def take(self) -> Samples | None:
        """Return those samples, or None if they were not kept, and forget them."""
        latest, self._latest = self._latest, None
        return latest

    def _unpacking(self, original: Any) -> Any:
        def next_data(iterator: Any) -> Any:
            loaded = original(iterator)
            batch, self._latest = loaded if isinstance(loaded, _BatchWithSamples) else (loaded, None)
            return batch

        return next_data

    @contextmanager
    def keeping(self, is_wanted: Callable[[DataLoader[Any]], bool]) -> Iterator[None]:
        """Keep the samples of the passes that begin inside the block, for the loaders that are wanted."""

        def begun(result: None, iterator: Any, loader: DataLoader[Any]) -> None:
            if loader.batch_sampler is not None and is_wanted(loader):
                private_collation.wrap_collate(iterator, _KeepingCollate)

        patches = [Patch(*private_collation.MAKE_ITERATOR, notifying(after=begun))]
        patches += [Patch(*point, self._unpacking) for point in private_collation.NEXT_DATA]
        with patched(patches):
            yield


def has_custom_collate(loader: DataLoader[Any]) -> bool:
    """Return whether the loader makes batches otherwise than by stacking its samples."""
    return loader.collate_fn is not default_collate
