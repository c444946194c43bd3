"""Puts a rank's passes over its loaders on the tape, and notes which of them it trains on."""

import weakref
from collections import deque
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from dpaudit.compare.events.loader_facts import BatchFacts, Datasets, PassFacts, index_list, on_gpu
from dpaudit.compare.events.rng import HostRngState
from dpaudit.compare.events.samples import SampleKeeper
from dpaudit.compare.events.tape import Writer
from dpaudit.observe.loaders import LoaderPass, length_of
from dpaudit.observe.training_passes import BackwardSources


class RecordedPasses:
    """Writes each pass over a DataLoader, its batches and its end as lasting events."""

    def __init__(self, tape: Writer, datasets: Datasets) -> None:
        self._tape, self._datasets = tape, datasets
        self._facts: weakref.WeakKeyDictionary[LoaderPass, PassFacts] = weakref.WeakKeyDictionary()
        self._drawn: weakref.WeakKeyDictionary[LoaderPass, deque[Any]] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._sources = BackwardSources()
        self.samples = SampleKeeper()
        self.position: int | None = None  # in the pass that last fed a backward

    def drew(self, loader_pass: LoaderPass, indices: Any) -> None:
        """Keep the indices that the sampler has drawn, until their batch is delivered."""
        self._drawn.setdefault(loader_pass, deque()).append(index_list(indices))

    def on_loader_length(self, loader: DataLoader[Any], length: int) -> None:
        """Write the length that the script was told."""
        self._tape.add("length", (self._datasets.name(loader), length), lasting=True)

    def _facts_of(self, loader_pass: LoaderPass) -> PassFacts | None:
        """Return the facts of this pass, and write them at its first use. None if its loader is gone."""
        if loader_pass not in self._facts and (loader := loader_pass.loader) is not None:
            length = length_of(loader) if loader_pass.is_stream else loader_pass.length
            facts = PassFacts(next(self._numbers), self._datasets.name(loader), length, length_of(loader.dataset))
            self._facts[loader_pass] = facts
            self._tape.add("pass", facts, lasting=True)
        return self._facts.get(loader_pass)

    def delivered(self, loader_pass: LoaderPass, batch: Any) -> HostRngState:
        """Write a batch with its samples, and return the RNG state that goes with it."""
        rng_state = HostRngState()
        if facts := self._facts_of(loader_pass):
            drawn = self._drawn.get(loader_pass)
            indices = drawn.popleft() if drawn else None
            batch_facts = BatchFacts(indices, rng_state, on_gpu(batch), loader_pass.skipped_batches)
            self._tape.add(("batch", facts.number), batch_facts, [batch, self.samples.take()], lasting=True)
            self._sources.delivered(loader_pass)
        return rng_state

    def stopped(self, loader_pass: LoaderPass) -> None:
        """Write that this pass has no more batches."""
        if facts := self._facts_of(loader_pass):
            self._tape.add(("batch", facts.number), None, lasting=True)

    def evaluated(self) -> None:
        """Note that a model was called without gradients, or in eval mode."""
        self._sources.evaluated()

    def backward(self) -> None:
        """Mark the passes that fed this backward as training passes."""
        for loader_pass in self._sources.backward():
            self._facts[loader_pass].trained, self.position = True, loader_pass.batches
