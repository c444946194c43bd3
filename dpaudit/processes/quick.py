"""``--quick``: takes a script through two short epochs, so that it meets its last batch, evaluation and checkpoint."""

import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from dpaudit.core import frames
from dpaudit.core.imports import patched_on_import
from dpaudit.core.session import Session
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.distributed.evidence import line
from dpaudit.distributed.job import StepLimit
from dpaudit.observe.loaders import LoaderListener, LoaderPass, observing_loaders
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.processes import loop_source
from dpaudit.processes.merging import REST
from dpaudit.report import wording
from dpaudit.report.records import Location

__tracebackhide__ = True

EPOCHS = 2
HEAD, LONG_HEAD = 2, 32  # batches before the last; the longer head is for a script that accumulates over more
# Without the end of an epoch: one optimizer's steps, or an evaluated stream's batches; and calls of a parallel model.
STEP_BUDGET, CALL_BUDGET = 24, 2000
PASS_BUDGET = 4  # of one loop, in a script that updates its weights by hand
MEETING = 3.0  # seconds for which a rank waits for the others' lengths
_LIGHTNING = [f"{package}.loops.training_epoch_loop" for package in ("lightning.pytorch", "pytorch_lightning")]


@dataclass
class _Pass:
    loop: Hashable  # the same in every epoch, even if the loader is made anew
    where: str
    head: int
    steps_before: int
    last: int = 0  # the number of the batch that ends it
    drawn: int = 0


class _Lengths:
    """The ranks tell each other their loaders' lengths, so that short passes differ where whole ones would."""

    def __init__(self) -> None:
        self._passes: Counter[str] = Counter()
        self._lonely: set[str] = set()  # loops that some rank does not run

    def of_all_ranks(self, own: int) -> set[int]:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return {own}
        loop = " ".join(map(line, _stack()))
        self._passes[loop] += 1
        keys = [f"dpaudit/quick/{loop}/{self._passes[loop]}/{rank}" for rank in range(dist.get_world_size())]
        (store := private_c10d.base_store()).set(keys[dist.get_rank()], str(own))
        deadline = time.monotonic() + MEETING
        while loop not in self._lonely and not store.check(keys):
            time.sleep(0.01)
            if time.monotonic() > deadline:
                self._lonely.add(loop)
        return {int(store.get(key)) for key in keys if store.check([key])}


class _Shortener(LoaderListener):
    def __init__(self, session: Session, ends: bool) -> None:
        self._session, self._ends = session, ends
        self._passes: weakref.WeakKeyDictionary[LoaderPass, _Pass] = weakref.WeakKeyDictionary()
        self._ended: Counter[Hashable] = Counter()
        self._epochs: Counter[Hashable] = Counter()  # the ended passes in which an optimizer stepped
        self._lengths = _Lengths()
        self._accumulating: set[Hashable] = set()  # loops whose short pass reached no step
        self._steps = self._lightnings_epochs = 0
        self._spent: Counter[Hashable] = Counter()  # of the budgets

    def began(self, loader_pass: LoaderPass) -> None:
        place = frames.here()
        loop: Any = place, type(loader_pass.dataset), loader_pass.length
        if self._ended[loop] and not self._steps and torch.is_grad_enabled():
            self._accumulating.add(loop)
        own = _Pass(loop, line(place), LONG_HEAD if loop in self._accumulating else HEAD, self._steps)
        self._passes[loader_pass] = own
        if self._epochs[loop] >= EPOCHS:
            self._end(f"{EPOCHS} short epochs")
        if not self._steps and self._ended[loop] >= PASS_BUDGET and loop in self._accumulating:
            self._end(f"{PASS_BUDGET} passes without a step of one of torch's optimizers")
        if length := loader_pass.length:
            own.last = length
            with self._session.guarded("the lengths of the ranks' loaders"):
                self._heed(self._lengths.of_all_ranks(length), own, place)

    def _heed(self, lengths: set[int], own: _Pass, place: Location | None) -> None:
        """A loop that stops at the shortest rank's count would never reach it, and hang only for being cut."""
        if len(lengths) == 1 or loop_source.reads_to_the_end(place):
            own.head += sum(other < own.last for other in lengths)
            return
        own.last = min(lengths)
        self._session.skip(
            f"uneven-steps in the loop at {own.where}",
            f"the ranks' loaders have {wording.listing(sorted(lengths))} batches; only a run without --quick shows "
            "whether the loop evens them out",
        )

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        own = self._passes[loader_pass]
        own.drawn += 1
        if own.drawn > min(own.last, own.head + 1) and own.last < (loader_pass.length or 0):
            raise StopIteration
        if own.drawn != own.head + 1 or own.last <= own.drawn:
            return indices
        self._session.skip(
            f"{own.last - own.drawn} of the {own.last} batches in the loop at {own.where}",
            f"--quick loaded the first {own.head} and the last",
        )
        return loader_pass.skip(indices, own.last - own.drawn)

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

    def advancing(self, original: Any) -> Any:
        """Lightning validates, and ends an accumulation, by a batch's number. So its counters jump with the loader."""

        def advance(loop: Any, fetcher: Any) -> Any:
            progress, length = loop.batch_progress, loop.trainer.num_training_batches
            if progress.current.ready == 0 and not loop.restarting and math.isfinite(length):
                self._lightnings_epochs += 1
                if self._lightnings_epochs > EPOCHS:  # it never meets a loader's end
                    self._end(f"{EPOCHS} short epochs")
                self._spent.clear()
            if progress.current.ready == HEAD and HEAD + 1 < length < math.inf:
                fetcher.fetched += (skipped := length - HEAD - 1)
                for counts in (progress.total, progress.current):
                    vars(counts).update({stage: count + skipped for stage, count in vars(counts).items()})
            return original(loop, fetcher)

        return advance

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


class _Counted(LoaderListener):
    def __init__(self, session: Session) -> None:
        self._session = session

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except StopIteration:
            length, batches = loader_pass.length, loader_pass.batches
            is_cut = batches == STEP_BUDGET if length is None else batches < length
            if is_cut and loop_source.expects_more(_stack()):
                self._session.skip(REST, f"--quick ended it at {line(frames.here())}, which needs every batch")
                raise StepLimit from None
            raise


def _stack() -> tuple[Location, ...]:
    return frames.locations(frames.stack_of(threading.get_ident()))


def ended_before_failing(session: Session) -> AbstractContextManager[None]:
    """For a loop that calls ``next`` ``len(loader)`` times. Enter it after the other observers of loaders."""
    return observing_loaders(_Counted(session))


@contextmanager
def shortened(session: Session, ends: bool = True) -> Iterator[None]:
    """Enter it before the other observers of loaders, which then see only the batches that are kept."""
    shortener = _Shortener(session, ends)
    session.on_call.append(shortener.called)
    with (
        observing_loaders(shortener),
        observing_optimizers(shortener.stepping, lambda _: None),
        patched_on_import((module, "_TrainingEpochLoop.advance", shortener.advancing) for module in _LIGHTNING),
    ):
        yield
