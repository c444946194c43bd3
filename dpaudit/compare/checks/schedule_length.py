"""Finds a schedule that was planned for the batches of the unsharded dataset, and so ends at 1/N of its length.

The reference is told the same lengths as the ranks, and makes the same mistake. So this is no comparison: once the
script has ended, its scheduler is stepped on, to see where the learning rate stops falling.
"""

import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.compare.events.callbacks import Callbacks
from dpaudit.compare.events.lines import here
from dpaudit.compare.evidence import ShortSchedule
from dpaudit.compare.reference.replay_state import BatchState
from dpaudit.core.patches import Patch, patched
from dpaudit.distributed import source
from dpaudit.observe.loaders import length_of
from dpaudit.processes import pacing

MOST_STEPS = 100_000  # that are played on
MOST_EXTRA_CALLS = 4  # schedulers step once as they are made, and a SequentialLR has several


class ScheduleLength:
    """Counts the steps of optimizers and schedulers, and keeps the scheduler that stepped last."""

    def __init__(self) -> None:
        self._scheduler: Any = None
        self._made_at: Any = WeakIdKeyDictionary()  # each scheduler's line
        self._scheduled: Any = WeakIdKeyDictionary()  # the steps of each optimizer's schedulers
        self._epochs: Any = WeakIdKeyDictionary()  # each optimizer's steps, by epoch
        self._dataset_sizes: set[int] = set()
        self._batch = BatchState()  # at the latest optimizer step
        self._global_batch = 0

    @contextmanager
    def observing(self, callbacks: Callbacks) -> Iterator[None]:
        """Note the block's schedulers and datasets."""
        with patched(
            [
                Patch(lr_scheduler.LRScheduler, "step", callbacks.after(self._on_scheduler_step)),
                Patch(DataLoader, "__init__", callbacks.after(self._on_loader)),
            ]
        ):
            yield

    def _on_scheduler_step(self, result: None, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        self._scheduler = scheduler
        self._made_at.setdefault(scheduler, here())
        self._scheduled[scheduler.optimizer] = self._scheduled.get(scheduler.optimizer, 0) + 1

    def _on_loader(self, result: None, loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        if isinstance(loader.sampler, Sized):  # asking a stream may read it
            self._dataset_sizes.add(length_of(loader.dataset) or 0)

    def on_optimizer_step(self, optimizer: Optimizer, batch: BatchState) -> None:
        """Count a step, which followed this batch."""
        epochs = self._epochs.setdefault(optimizer, {})
        epochs[batch.epoch] = epochs.get(batch.epoch, 0) + 1
        self._batch, self._global_batch = batch, max(self._global_batch, sum(batch.layout.sizes))

    def conclude(self) -> ShortSchedule | None:
        """Return the schedule if it was planned for N times the steps. Call it at the end: it changes the rate.

        It must have been stepped for each batch, through whole epochs, in a script whose batch size is a rank's.
        """
        batch, scheduler = self._batch, self._scheduler
        is_shortened = batch.is_shortened or pacing.has_jumped
        if scheduler is None or not (batch.from_loader and batch.is_enlarged) or is_shortened:
            return None
        epochs, ranks = self._epochs.get(scheduler.optimizer, {}), len(batch.layout.sizes)
        steps = sum(epochs.values())
        is_per_batch = len(epochs) < steps <= self._scheduled[scheduler.optimizer] <= steps + MOST_EXTRA_CALLS
        are_whole = any(abs(size - batch.samples) < self._global_batch for size in self._dataset_sizes)
        if not (ranks > 1 and is_per_batch and are_whole and steps * ranks < MOST_STEPS):
            return None
        rates = coming_rates(scheduler, steps, len(epochs), ranks)
        if (planned := planned_length(steps, len(epochs), ranks, rates)) is None:
            return None
        made_at = self._made_at[scheduler]
        return ShortSchedule(steps, planned, rates[0], min(rates), source.line_taking_length(made_at))


def coming_rates(scheduler: Any, steps: int, epochs: int, ranks: int) -> list[float]:
    """Return the learning rate now and in further steps, to beyond ``ranks * steps`` or until stepping fails."""
    rates = [float(scheduler.optimizer.param_groups[0]["lr"])]
    with suppress(Exception), warnings.catch_warnings():  # it is the script's code, and beyond its plan
        warnings.simplefilter("ignore")
        for _ in range(ranks * (steps + epochs) + 1):
            scheduler.step()
            rates.append(float(scheduler.optimizer.param_groups[0]["lr"]))
    return rates


def planned_length(steps: int, epochs: int, ranks: int, rates: list[float]) -> int | None:
    """Return the schedule's length if it is ``ranks`` times the steps taken, but for each epoch's rounding, or None.

    A schedule ends where its coming ``rates`` have sunk to their lowest, if not by one drop at a milestone.
    """
    remaining = rates.index(lowest := min(rates))
    if remaining < 2 or rates[remaining - 1] >= max(rates) or rates[0] <= lowest:
        return None
    lengths = steps + remaining, steps + remaining + 1  # the lowest rate is the last step's, or follows it
    fitting = (length for length in lengths if not length % epochs and abs(length - ranks * steps) < ranks * epochs)
    return min(fitting, key=lambda length: abs(length - ranks * steps), default=None)
