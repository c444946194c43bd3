"""``--quick``: takes a script through two short epochs, so that it meets its last batch, evaluation and checkpoint."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from dpaudit.api.session import Session
from dpaudit.core import frames
from dpaudit.distributed.evidence import line
from dpaudit.distributed.job import StepLimit
from dpaudit.observe.loaders import LoaderListener, LoaderPass, observing_loaders
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.processes.merging import REST

__tracebackhide__ = True

EPOCHS = 2
HEAD, LONG_HEAD = 2, 32  # batches before the last; the longer head is for a script that accumulates over more
# Without the end of an epoch: one optimizer's steps, or an evaluated stream's batches; and calls of a parallel model.
STEP_BUDGET, CALL_BUDGET = 24, 2000


@dataclass
class _Pass:
    loop: Hashable  # the same in every epoch, even if the loader is made anew
    where: str
    head: int
    steps_before: int
    drawn: int = 0


class _Shortener(LoaderListener):
    def __init__(self, session: Session, ends: bool) -> None:
        self._session, self._ends = session, ends
        self._passes: weakref.WeakKeyDictionary[LoaderPass, _Pass] = weakref.WeakKeyDictionary()
        self._ended: Counter[Hashable] = Counter()
        self._epochs: Counter[Hashable] = Counter()  # the ended passes in which an optimizer stepped
        self._accumulating: set[Hashable] = set()  # loops whose short pass reached no step
        self._steps = 0
        self._spent: Counter[Hashable] = Counter()  # of the budgets

    def began(self, loader_pass: LoaderPass) -> None:
        place = frames.here()
        loop: Any = place, type(loader_pass.dataset), loader_pass.length
        if self._ended[loop] and not self._steps and torch.is_grad_enabled():
            self._accumulating.add(loop)
        accumulates = loop in self._accumulating
        self._passes[loader_pass] = _Pass(loop, line(place), LONG_HEAD if accumulates else HEAD, self._steps)

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        own = self._passes[loader_pass]
        if self._epochs[own.loop] >= EPOCHS:
            self._end(f"{EPOCHS} short epochs")
        own.drawn += 1
        if own.drawn != own.head + 1 or not (length := loader_pass.length) or length <= own.drawn:
            return indices
        self._session.skip(
            f"{length - own.drawn} of the {length} batches in the loop at {own.where}",
            f"--quick loaded the first {own.head} and the last",
        )
        return loader_pass.skip(indices, length - own.drawn)

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        own = self._passes[loader_pass]
        try:
            # A stream that is trained on may be endless, and its loop unprepared for an end.
            if loader_pass.length is None and loader_pass.batches >= STEP_BUDGET and not torch.is_grad_enabled():
                self._session.skip(f"the stream at {own.where}", f"--quick read its first {STEP_BUDGET} batches")
                raise StopIteration
            return load()
        except StopIteration:
            if not loader_pass.stopped:
                self._ended[own.loop] += 1
                if self._steps > own.steps_before and loader_pass.length:
                    self._epochs[own.loop] += 1
                    self._spent.clear()
            raise

    def stepping(self, optimizer: Optimizer) -> None:
        self._spend(id(optimizer), STEP_BUDGET, "optimizer steps")
        self._steps += 1

    def called(self) -> None:
        self._spend("calls", CALL_BUDGET, "calls")

    def _spend(self, account: Hashable, budget: int, what: str) -> None:
        self._spent[account] += 1
        if self._spent[account] > budget:
            self._end(f"{budget} {what}")

    def _end(self, after: str) -> None:
        if self._ends:
            self._session.skip(REST, f"--quick ended it after {after}")
            raise StepLimit


@contextmanager
def shortened(session: Session, ends: bool = True) -> Iterator[None]:
    """Enter it before the other observers of loaders, which then see only the batches that are kept."""
    shortener = _Shortener(session, ends)
    session.on_call.append(shortener.called)
    with observing_loaders(shortener), observing_optimizers(shortener.stepping, lambda _: None):
        yield
