"""Shortens passes over DataLoaders: one that is trained on as the jumps say, and any other by itself."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from dpaudit.core import frames, taps
from dpaudit.core.session import Session
from dpaudit.distributed.phrases import line
from dpaudit.observe.loaders import LoaderListener, LoaderPass, length_of
from dpaudit.processes.quick import loop_source
from dpaudit.processes.quick.agreement import LengthExchange, user_stack
from dpaudit.processes.quick.counters import Counter, CountingLoops
from dpaudit.report import wording
from dpaudit.report.records import Location, NotChecked

__tracebackhide__ = True

HEAD = 2  # batches of an evaluation before its last
LONG_HEAD = 256  # the same for a pass that may be accumulating gradients, but comes to no step
STREAM_HEAD = 24  # batches of an evaluation whose length is not known
_SIZED, _STREAM = "<pass>", "<stream>"  # how the names of the passes' counters begin


class Work(NamedTuple):
    """What the script has done so far."""

    calls: int = 0  # of a model
    training_calls: int = 0
    backwards: int = 0
    steps: int = 0  # with those that a GradScaler has skipped


@dataclass
class _ShortPass:
    """One iteration over a DataLoader. If its sampler repeats without end, this is the current epoch of it."""

    place: Location | None
    length: int | None  # in batches
    before: Work
    head: int = HEAD
    lengths: set[int] = field(default_factory=set)  # the ranks', if they differ and the loop may stop at the shortest
    last: int | None = None  # the position at which it is ended early
    drawn: int = 0  # batches that were loaded
    skipped: int = 0
    to_skip: int = 0  # of those, the batches that the sampler has yet to pass over
    counting_loops: CountingLoops = field(default_factory=CountingLoops)
    is_whole: bool = False  # the script needs each batch
    is_asked: bool = False  # the script is waiting for a batch
    read_after: int | None = None  # the backward passes before its latest batch

    @property
    def position(self) -> int:
        return self.drawn + self.skipped


class ShortPasses(LoaderListener):
    """The passes of one process. Enter it before the other observers, which then see only the batches that are kept."""

    def __init__(self, session: Session, loading: Callable[[], AbstractContextManager[None]], asked_by: str) -> None:
        """``loading`` makes the block in which each batch is loaded. ``asked_by`` is as in ``Jumps``."""
        self._session, self._loading, self._asked_by = session, loading, asked_by
        self.skip_reason = f"{asked_by} skipped them"
        self._lengths, self._true_lengths = LengthExchange("declared"), LengthExchange("true")
        self._passes: weakref.WeakKeyDictionary[LoaderPass, _ShortPass] = weakref.WeakKeyDictionary()
        self._streams_ended_at = 0  # by the monotonic clock, in nanoseconds
        self._entries: dict[tuple[Location | None, int], NotChecked] = {}  # the report's, on each loop's latest pass
        self.work = Work()
        self.unread: dict[int, Location | None] = {}  # by the id of a dataset, the line that gave it a loader
        self._read: set[int] = set()
        # Loaders that start again in the middle of another's epoch, as one of labelled samples or of noise may.
        self._side_loaders: weakref.WeakSet[Any] = weakref.WeakSet()

    def on_loader_made(self, result: None, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        """Note a new DataLoader. It counts as read once any loader of its dataset is, as frameworks replace loaders."""
        if id(loader.dataset) not in self._read:
            self.unread.setdefault(id(loader.dataset), frames.here())

    def began(self, loader_pass: LoaderPass) -> None:
        for dataset in (loader_pass.dataset, getattr(loader_pass.dataset, "dataset", None)):
            self._read.add(id(dataset))
            self.unread.pop(id(dataset), None)
        length, place = loader_pass.length, frames.here()
        if length is None and not loader_pass.is_stream:
            with taps.paused():
                length = length_of(loader_pass.loader)
        is_mid_epoch = (
            other.before.steps < self.work.steps for other in self._read_beside(loader_pass, self.work.backwards)
        )
        if loader_pass.loader is not None and any(is_mid_epoch):
            self._side_loaders.add(loader_pass.loader)
        short_pass = self._passes[loader_pass] = _ShortPass(place, length, self.work)
        if loader_pass.length:
            with self._session.guarded("the lengths of the ranks' loaders"):
                lengths = self._lengths.of_all_ranks(loader_pass.length)
                # A loop that stops at the shortest rank's count would never reach it, and hang only for being cut.
                if len(lengths) > 1 and not loop_source.reads_to_the_end(place):
                    short_pass.lengths = lengths
                else:
                    short_pass.head += sum(other < loader_pass.length for other in lengths)

    def _read_beside(self, loader_pass: LoaderPass, backwards: int | None) -> list[_ShortPass]:
        """Return the passes of other main loaders whose latest batch came after so many backward passes."""
        return [
            short_pass
            for other, short_pass in list(self._passes.items())
            if other.is_open and short_pass.length and short_pass.read_after == backwards
            if other.loader is not loader_pass.loader and other.loader not in self._side_loaders
        ]

    def may_draw(self, loader_pass: LoaderPass) -> bool:
        """Keep workers from loading ahead, since the next jump is not known yet."""
        return self._passes[loader_pass].is_asked or not loader_pass.can_prefetch

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        """Return the indices to load: the sampler's next batch, or a later one."""
        short_pass = self._passes[loader_pass]
        if short_pass.position == short_pass.last:
            raise StopIteration
        if loader_pass.length is None and short_pass.position in (0, short_pass.length) and not short_pass.to_skip:
            short_pass = self._passes[loader_pass] = _ShortPass(frames.here(), short_pass.length, self.work)
        elif not short_pass.drawn:  # workers may have been started long before
            short_pass.before = self.work
        if short_pass.length:
            with self._session.guarded("the shortening of a loader"):
                if short_pass.drawn >= short_pass.head and self._has_shown_enough(short_pass):
                    self._skip_to_last(loader_pass, short_pass)
                elif self.work.steps == short_pass.before.steps:
                    short_pass.counting_loops.note_batch()
        batches, short_pass.to_skip = short_pass.to_skip, 0
        short_pass.drawn, short_pass.read_after = short_pass.drawn + 1, self.work.backwards
        if batches:
            indices = loader_pass.skip(indices, batches)
            if loader_pass.missing_batches and loader_pass.length and self.work.steps > short_pass.before.steps:
                with self._session.guarded("the lengths of the ranks' loaders"):
                    self._compare_true_lengths(short_pass, short_pass.position - loader_pass.missing_batches)
        return indices

    def _compare_true_lengths(self, short_pass: _ShortPass, length: int) -> None:
        """Leave the verdict open if the ranks' samplers ended during a jump, after different numbers of batches.

        Each rank then gets its last batch, so a job that would hang in full goes on.
        """
        if len(lengths := self._true_lengths.of_all_ranks(length)) > 1:
            self._session.skip(
                f"uneven-steps in the loop at {line(short_pass.place)}",
                f"the ranks' samplers ended after {wording.listing(sorted(lengths))} batches, although len(loader) is "
                "larger; such a job hangs unless the loop evens them out, which only a whole run shows",
                "inconclusive",
            )

    def _has_shown_enough(self, short_pass: _ShortPass) -> bool:
        """Return whether this is an evaluation, or another pass that no optimizer step will shorten."""
        since = Work(*(now - before for now, before in zip(self.work, short_pass.before, strict=True)))
        if since.steps or short_pass.is_whole or short_pass.skipped:
            return False
        is_evaluation = not torch.is_grad_enabled() or (since.calls and not since.training_calls)
        return bool(is_evaluation and not since.backwards) or short_pass.drawn >= LONG_HEAD

    def _skip_to_last(self, loader_pass: LoaderPass, short_pass: _ShortPass) -> None:
        """Skip all batches but the last, and as many turns of a loop that counts them."""
        last = min(short_pass.lengths, default=short_pass.length or 0)
        batches = last - short_pass.position - 1
        if batches > 0:
            is_counted = short_pass.counting_loops.skip_to_last(batches)
            if not is_counted and (loader_pass.length is None or loop_source.expects_more(user_stack())):
                short_pass.is_whole = True
                return
            self._skip(short_pass, batches)
        if short_pass.lengths:
            short_pass.last = max(last, short_pass.position + 1)
            self._session.skip(
                f"uneven-steps in the loop at {line(short_pass.place)}",
                f"the ranks' loaders have {wording.listing(sorted(short_pass.lengths))} batches; only a whole run "
                "shows whether the loop evens them out",
            )

    def _skip(self, short_pass: _ShortPass, batches: int) -> None:
        short_pass.skipped += batches
        if short_pass.length is None:
            return  # one batch of a stream is as good as another
        short_pass.to_skip += batches
        what = f"{short_pass.skipped} of the {short_pass.length} batches in the loop at {line(short_pass.place)}"
        if earlier := self._entries.get(loop := (short_pass.place, short_pass.length)):
            self._session.withdraw(earlier)
        self._entries[loop] = NotChecked(what, self.skip_reason)
        self._session.note(self._entries[loop])

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        """Return the next batch, or end a pass whose length is not known."""
        short_pass = self._passes[loader_pass]
        if short_pass.length is None and self._is_over(loader_pass, short_pass):
            self._session.skip(
                f"the rest of the stream at {line(short_pass.place)}", f"{self._asked_by} ended it early"
            )
            raise StopIteration
        with self._loading():
            if loader_pass.is_stream:
                short_pass.drawn += 1
            elif loader_pass.can_prefetch:
                short_pass.is_asked = True
                try:
                    loader_pass.prefetch()
                finally:
                    short_pass.is_asked = False
            return load()

    def _is_over(self, loader_pass: LoaderPass, short_pass: _ShortPass) -> bool:
        """Return whether to end a stream: a jump has said so, or it is evaluated and has given enough."""
        is_ended = loader_pass.started_at < self._streams_ended_at and torch.is_grad_enabled()
        has_enough = loader_pass.batches >= STREAM_HEAD and self._has_shown_enough(short_pass)
        return (is_ended or has_enough) and not loop_source.expects_more(user_stack())

    def end_streams(self) -> None:
        """End the streams that are being trained on, at their next batch."""
        self._streams_ended_at = time.monotonic_ns()

    def counters(self) -> Iterator[tuple[str, Counter]]:
        """Yield a counter for each pass that the script may still be in, with a name that lasts through the epochs."""
        for loader_pass, short_pass in list(self._passes.items()):
            is_on_the_side = loader_pass.loader in self._side_loaders and self._read_beside(
                loader_pass, short_pass.read_after
            )
            if loader_pass.is_open and not is_on_the_side:
                remaining = None if short_pass.length is None else short_pass.length - short_pass.position
                name = f"{_STREAM if remaining is None else _SIZED} {line(short_pass.place)} {short_pass.length}"
                yield name, Counter(short_pass.position, partial(self._skip, short_pass), True, remaining)


def is_sized(name: str) -> bool:
    """Return whether a counter's name is that of a pass with a length."""
    return name.startswith(_SIZED)


def is_stream(name: str) -> bool:
    """Return whether a counter's name is that of a pass without a length."""
    return name.startswith(_STREAM)
