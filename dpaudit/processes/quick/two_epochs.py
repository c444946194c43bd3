"""Takes a script through two short epochs and ends it, for ``fit``, which measures growth from step to step."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from dpaudit.core import frames
from dpaudit.core.imports import patched_on_import
from dpaudit.core.session import Session
from dpaudit.distributed.job import StepLimit
from dpaudit.distributed.phrases import line
from dpaudit.observe.loaders import LoaderListener, LoaderPass, observing_loaders
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.processes.merging import script_cut_short
from dpaudit.processes.quick import loop_source
from dpaudit.processes.quick.agreement import LengthExchange, user_stack
from dpaudit.report import wording
from dpaudit.report.records import Location

__tracebackhide__ = True

EPOCHS = 2
HEAD, LONG_HEAD = 2, 32  # batches before the last; the larger number is for a script that accumulates over more
# Without the end of an epoch: one optimizer's steps, or an evaluated stream's batches; and calls of a parallel model.
STEP_BUDGET, CALL_BUDGET = 24, 2000
PASS_BUDGET = 4  # of one loop, in a script that updates its weights by hand
_LIGHTNING = [f"{package}.loops.training_epoch_loop" for package in ("lightning.pytorch", "pytorch_lightning")]


@dataclass
class _ShortPass:
    """One iteration over a DataLoader, cut down to its first batches and its last."""

    loop: Hashable  # the same in every epoch, even if the loader is made anew
    where: str  # the loop's file and line
    head: int  # batches to load before skipping to the last
    steps_before: int  # optimizer steps before the pass began
    last: int = 0  # the number of the batch that ends it
    drawn: int = 0  # batches taken from the sampler so far


class _Shortener(LoaderListener):
    """Skips the middle batches of each DataLoader pass, and ends the script after two epochs or a budget of steps."""

    def __init__(self, session: Session, ends: bool, ranks: tuple[int, ...] = ()) -> None:
        self._session, self._ends = session, ends
        self._passes: weakref.WeakKeyDictionary[LoaderPass, _ShortPass] = weakref.WeakKeyDictionary()
        self._ended: Counter[Hashable] = Counter()
        self._epochs: Counter[Hashable] = Counter()  # the ended passes in which an optimizer stepped
        self._lengths = LengthExchange(ranks)
        self._accumulating: set[Hashable] = set()  # loops whose short pass reached no step
        self._steps = self._lightning_epochs = 0
        self._spent: Counter[Hashable] = Counter()  # steps of each optimizer, and calls, since the last epoch ended

    def began(self, loader_pass: LoaderPass) -> None:
        """Plan a new pass, or end the script if it has done enough."""
        place = frames.here()
        loop: Any = place, type(loader_pass.dataset), loader_pass.length
        if self._ended[loop] and not self._steps and torch.is_grad_enabled():
            self._accumulating.add(loop)
        short_pass = _ShortPass(loop, line(place), LONG_HEAD if loop in self._accumulating else HEAD, self._steps)
        self._passes[loader_pass] = short_pass
        if self._epochs[loop] >= EPOCHS:
            self._end(f"{EPOCHS} short epochs")
        if not self._steps and self._ended[loop] >= PASS_BUDGET and loop in self._accumulating:
            self._end(f"{PASS_BUDGET} passes without a step of one of torch's optimizers")
        if length := loader_pass.length:
            short_pass.last = length
            with self._session.guarded("the lengths of the ranks' loaders"):
                self._adapt_to_lengths(self._lengths.of_all_ranks(length), short_pass, place)

    def _adapt_to_lengths(self, lengths: set[int], short_pass: _ShortPass, place: Location | None) -> None:
        """Give a rank with a longer DataLoader a longer pass, if its loop reads to the end.

        A loop that stops at the shortest rank's count would never reach that count, and hang only for being cut.
        """
        if len(lengths) == 1 or loop_source.reads_to_the_end(place):
            short_pass.head += sum(length < short_pass.last for length in lengths)
            return
        short_pass.last = min(lengths)
        self._session.skip(
            f"uneven-steps in the loop at {short_pass.where}",
            f"the ranks' loaders have {wording.listing(sorted(lengths))} batches; only a run without --quick shows "
            "whether the loop evens them out",
        )

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        """Return the indices to load: the sampler's next batch, or its last once the first batches are done."""
        short_pass = self._passes[loader_pass]
        short_pass.drawn += 1
        if short_pass.drawn > min(short_pass.last, short_pass.head + 1) and short_pass.last < (loader_pass.length or 0):
            raise StopIteration
        if short_pass.drawn != short_pass.head + 1 or short_pass.last <= short_pass.drawn:
            return indices
        self._session.skip(
            f"{short_pass.last - short_pass.drawn} of the {short_pass.last} batches in the loop at {short_pass.where}",
            f"--quick loaded the first {short_pass.head} and the last",
        )
        return loader_pass.skip(indices, short_pass.last - short_pass.drawn)

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        """Return the next batch, and count the passes that end."""
        short_pass = self._passes[loader_pass]
        try:
            # A stream that is trained on may be endless, and its loop unprepared for an end.
            if loader_pass.length is None and loader_pass.batches >= STEP_BUDGET and not torch.is_grad_enabled():
                self._session.skip(f"the stream at {short_pass.where}", f"--quick read its first {STEP_BUDGET} batches")
                raise StopIteration
            return load()
        except StopIteration:
            if not loader_pass.stopped:
                self._ended[short_pass.loop] += 1
                if self._steps > short_pass.steps_before and loader_pass.length:
                    self._epochs[short_pass.loop] += 1
                    self._spent.clear()
            raise

    def wrap_lightning_advance(self, original: Any) -> Any:
        """Make Lightning's counters skip with the DataLoader, as it validates and accumulates by a batch's number."""

        def advance(loop: Any, fetcher: Any) -> Any:
            progress, length = loop.batch_progress, loop.trainer.num_training_batches
            if progress.current.ready == 0 and not loop.restarting and math.isfinite(length):
                self._lightning_epochs += 1
                if self._lightning_epochs > EPOCHS:  # it never meets a loader's end
                    self._end(f"{EPOCHS} short epochs")
                self._spent.clear()
            if progress.current.ready == HEAD and HEAD + 1 < length < math.inf:
                fetcher.fetched += (skipped := length - HEAD - 1)
                for counts in (progress.total, progress.current):
                    vars(counts).update({stage: count + skipped for stage, count in vars(counts).items()})
            return original(loop, fetcher)

        return advance

    def before_step(self, optimizer: Optimizer) -> None:
        self._spend(id(optimizer), STEP_BUDGET, "optimizer steps")
        self._steps += 1

    def on_call(self) -> None:
        self._spend("calls", CALL_BUDGET, "calls")

    def _spend(self, counter_key: Hashable, budget: int, what: str) -> None:
        """Count one step or call, and end the script if that exceeds the budget."""
        self._spent[counter_key] += 1
        if self._spent[counter_key] > budget:
            self._end(f"{budget} {what}")

    def _end(self, after: str) -> None:
        if self._ends:
            self._session.note(script_cut_short(f"--quick ended it after {after}"))
            raise StepLimit


class _EarlyEndGuard(LoaderListener):
    """Ends the script cleanly where a shortened pass would raise a StopIteration that nothing catches."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except StopIteration:
            length, batches = loader_pass.length, loader_pass.batches
            is_cut = batches == STEP_BUDGET if length is None else batches < length
            if is_cut and loop_source.expects_more(user_stack()):
                self._session.note(
                    script_cut_short(f"--quick ended it at {line(frames.here())}, which needs every batch")
                )
                raise StepLimit from None
            raise


def ended_before_failing(session: Session) -> AbstractContextManager[None]:
    """Return a block that ends a loop which calls ``next`` ``len(loader)`` times, where it would fail.

    Enter it after the other observers of loaders.
    """
    return observing_loaders(_EarlyEndGuard(session))


@contextmanager
def shortened(session: Session, ends: bool = True, running_ranks: tuple[int, ...] = ()) -> Iterator[None]:
    """Shorten every DataLoader pass inside the block and, if ``ends``, end the script after two epochs.

    Enter it before the other observers of loaders, which then see only the batches that are kept.
    """
    shortener = _Shortener(session, ends, running_ranks)
    session.on_call.append(shortener.on_call)
    with (
        observing_loaders(shortener),
        observing_optimizers(shortener.before_step, lambda _: None),
        patched_on_import(
            (module, "_TrainingEpochLoop.advance", shortener.wrap_lightning_advance) for module in _LIGHTNING
        ),
    ):
        yield
