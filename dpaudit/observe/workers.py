"""Finds out which random streams a DataLoader's first worker draws its first batch from.

While the workers start, the loader's ``worker_init_fn`` is a ``_Probe``. In the worker it runs the script's own, reads
the RNG states before and after the first batch, and sends their digests back through a pipe.
"""

import multiprocessing
import pickle
import random
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from dpaudit.core import frames, taps
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import dataloader as private_dataloader
from dpaudit.report.records import Location

__tracebackhide__ = True

MAX_PROBES = 32  # a script may make a new loader for each epoch

# For each global generator: its module, and the functions that seed it, read its state and set that.
_GENERATORS: dict[str, tuple[Any, str, str, str]] = {
    "torch": (torch, "manual_seed", "get_rng_state", "set_rng_state"),
    "numpy": (np.random, "seed", "get_state", "set_state"),
    "random": (random, "seed", "getstate", "setstate"),
}


class Stream(NamedTuple):
    """A generator that a worker has drawn from without seeding it anew for a sample."""

    generator: str
    digest: int  # of its state before the first batch
    seeded_at: Location | None  # in the script's ``worker_init_fn``


def _digests() -> dict[str, int]:
    """Return a checksum of each global generator's state."""
    states = {name: getattr(module, getter)() for name, (module, _, getter, _) in _GENERATORS.items()}
    states["torch"] = states["torch"].tolist()
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in states.items()}


@contextmanager
def _noting_seeds() -> Iterator[dict[str, Location | None]]:
    """Yield a dict that gets the line at which the block sets each generator's state."""
    lines: dict[str, Location | None] = {}

    def note(generator: str, /, *args: Any, **kwargs: Any) -> None:
        lines[generator] = frames.here()

    with patched(
        Patch(module, function, notifying(partial(note, name)))
        for name, (module, seeder, _, setter) in _GENERATORS.items()
        for function in (seeder, setter)
    ):
        yield lines


@dataclass
class _Probe:
    """A ``worker_init_fn``. It is a class so that it can be pickled for workers that are not forked."""

    worker_init_fn: Callable[[int], None] | None
    pipe: Any

    def __call__(self, worker: int) -> None:
        with _noting_seeds() as seeded_at:
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker)
        if worker:
            return
        tapping = ExitStack()

        def fetch_first(fetch: Any, fetcher: Any, args: Any, kwargs: Any) -> Any:
            tapping.close()
            before = _digests()
            with _noting_seeds() as reseeded:
                batch = fetch(*args, **kwargs)
            used = [name for name, digest in _digests().items() if digest != before[name] and name not in reseeded]
            with suppress(OSError):  # the script has let go of the loader
                self.pipe.send([Stream(name, before[name], seeded_at.get(name)) for name in used])
            return batch

        tapping.enter_context(taps.tap(*private_dataloader.FETCH_BATCH, fetch_first))


class WorkerStreams:
    """Probes the first pass over each loader that has workers and a sampler.

    An IterableDataset is left out: its workers may share a stream on purpose, to shuffle alike before they divide it.
    """

    def __init__(self) -> None:
        self._pipes: weakref.WeakKeyDictionary[DataLoader[Any], Any] = weakref.WeakKeyDictionary()
        self._probes = 0

    def observing(self) -> patched:
        """Return the block in which loaders are probed."""
        return taps.tap(*private_dataloader.START_WORKERS, self._start_workers)

    def _start_workers(self, start: Any, iterator: Any, args: Any, kwargs: Any) -> None:
        loader = args[0] if args else kwargs["loader"]
        if loader in self._pipes or self._probes >= MAX_PROBES or isinstance(loader.dataset, IterableDataset):
            return start(*args, **kwargs)
        self._probes += 1
        self._pipes[loader], sender = multiprocessing.Pipe(duplex=False)
        probe = loader.worker_init_fn = _Probe(loader.worker_init_fn, sender)
        try:
            return start(*args, **kwargs)
        finally:
            loader.worker_init_fn = probe.worker_init_fn

    def take(self, loader: DataLoader[Any] | None) -> list[Stream]:
        """Return the streams of a loader that has delivered its first batch, once; otherwise []."""
        pipe = None if loader is None else self._pipes.get(loader)
        with suppress(EOFError):  # its workers ended before they had loaded a batch
            return pipe.recv() if pipe is not None and pipe.poll() else []
        return []
