"""Puts a rank's passes over its loaders on the tape, and notes which of them it trains on."""

import weakref
from collections import deque
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from dpaudit.compare.events.loader_facts import BatchFacts, Datasets, PassFacts, listed, on_gpu
from dpaudit.compare.events.rng import HostRngState
from dpaudit.compare.events.tape import Writer
from dpaudit.observe.loaders import LoaderPass, length_of


class RecordedPasses:
    def __init__(self, tape: Writer, datasets: Datasets) -> None:
        self._tape, self._datasets = tape, datasets
        self._facts: weakref.WeakKeyDictionary[LoaderPass, PassFacts] = weakref.WeakKeyDictionary()
        self._drawn: weakref.WeakKeyDictionary[LoaderPass, deque[Any]] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._feeding: dict[LoaderPass, None] = {}  # since the last backward
        self.position: int | None = None  # in the pass that last fed one

    def drew(self, loader_pass: LoaderPass, indices: Any) -> None:
        self._drawn.setdefault(loader_pass, deque()).append(listed(indices))

    def measured(self, loader: DataLoader[Any], length: int) -> None:
        self._tape.add("length", (self._datasets.name(loader), length), lasting=True)

    def _facts_of(self, loader_pass: LoaderPass) -> PassFacts | None:
        if loader_pass not in self._facts and (loader := loader_pass.loader) is not None:
            length = length_of(loader) if loader_pass.is_stream else loader_pass.length
            facts = PassFacts(next(self._numbers), self._datasets.name(loader), length, length_of(loader.dataset))
            self._facts[loader_pass] = facts
            self._tape.add("pass", facts, lasting=True)
        return self._facts.get(loader_pass)

    def delivered(self, loader_pass: LoaderPass, batch: Any) -> HostRngState:
        randomness = HostRngState()
        if facts := self._facts_of(loader_pass):
            drawn = self._drawn.get(loader_pass)
            indices = drawn.popleft() if drawn else None
            known = BatchFacts(indices, randomness, on_gpu(batch), bool(loader_pass.skipped))
            self._tape.add(("batch", facts.number), known, [batch], lasting=True)
            if torch.is_grad_enabled():
                self._feeding.pop(loader_pass, None)
                self._feeding[loader_pass] = None
        return randomness

    def stopped(self, loader_pass: LoaderPass) -> None:
        if facts := self._facts_of(loader_pass):
            self._tape.add(("batch", facts.number), None, lasting=True)

    def evaluated(self) -> None:
        """A pass that has ended, and whose batches a model was called on without a gradient, trained nothing."""
        self._feeding = {one: None for one in self._feeding if one.is_open or one.batches == 1}

    def backward(self) -> None:
        feeding, self._feeding = list(self._feeding), {}
        for loader_pass in feeding:
            # A prefetcher meets the end of a short pass before the script has its first batch.
            facts = self._facts[loader_pass]
            if facts.trained or loader_pass.is_open or (loader_pass is feeding[-1] and loader_pass.batches <= 2):
                facts.trained, self.position = True, loader_pass.batches
