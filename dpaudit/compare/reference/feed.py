"""Gives the reference the ranks' batches and draws, and notes in the ``ReplayState`` where that did not succeed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpaudit.compare.events.callbacks import Callbacks
from dpaudit.compare.evidence import Unequal, UnreadSamples
from dpaudit.compare.reference.batches import Batches, GlobalBatch, ReplayedPass
from dpaudit.compare.reference.draws import Draws
from dpaudit.compare.reference.joining import rows_in
from dpaudit.compare.reference.manual_batches import ManualBatches
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.observe.loaders import LoaderPass

__tracebackhide__ = True


class Feed:
    """The reference's three inputs: a DataLoader's batches, batches that are made by hand, and random draws."""

    def __init__(self, state: ReplayState, callbacks: Callbacks) -> None:
        self._state, self._callbacks = state, callbacks
        self.batches = Batches(state, callbacks.datasets)
        self.manual_batches = ManualBatches(state)
        self.draws = Draws(state)

    @property
    def unread(self) -> UnreadSamples | None:
        """The samples that one device trains on, and no rank does."""
        return self.batches.unread or self.manual_batches.unread()

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> tuple[Any, ReplayedPass | None]:
        """Return the ranks' next batches as one, with their pass; or the loader's own if they made no such pass."""
        state = self._state
        with self._callbacks.working():
            replayed = self.batches.replayed(loader_pass)
            batch = self.batches.next(replayed) if replayed and not replayed.is_left_alone else None
            if replayed:
                self.batches.count_unread(replayed, load)
        if not replayed or replayed.is_left_alone:
            with self._callbacks.unwatched():
                value = load()
            batch = GlobalBatch(
                value, replace(state.batch, layout=BatchLayout((rows_in(value),)), reads_own_samples=True)
            )
        if batch is None:
            raise StopIteration
        if not replayed and state.batch.from_loader and state.tape.world > 1 and torch.is_grad_enabled():
            state.unequal |= {Unequal.SAMPLES}  # no rank read this loader
        state.batch = batch.state
        if not batch.is_exact:
            state.unequal |= {Unequal.SHAPES}
            state.is_evaluation_unequal |= bool(replayed and not replayed.trained)
        if replayed and replayed.trained:
            state.moment += 1
        return batch.value, replayed

    def replace_data(self, operation: str, data: list[Tensor], beside: Tensor | None) -> bool:
        """Overwrite training data that the script has made by hand with the ranks'. Return whether any was."""
        replacement = self.manual_batches.replace(operation, data, beside)
        self._state.batch = replacement.state
        if not replacement.is_exact:
            self._state.unequal |= {Unequal.SAMPLES}
        return replacement.is_replaced

    def replace_draw(self, name: str, drawn: Tensor, is_evaluating: bool) -> None:
        """Overwrite a random tensor with what the ranks drew."""
        if self.draws.replace(name, drawn, self._callbacks.in_model, is_evaluating):
            return
        if is_evaluating:
            self._state.is_evaluation_unequal = True
        else:
            self._state.unequal |= {Unequal.RANDOM_DRAWS}

    def after_backward(self) -> None:
        """Note that the next data and draws belong to a new batch."""
        self.draws.forget()
        self.manual_batches.backward()
