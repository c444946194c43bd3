"""Keeps the logs of a rank's passes by loader, and tells each one of its batches, steps and collectives."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from dpaudit.core import frames
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed.evidence import Pass, Position, WorkerStream
from dpaudit.distributed.pass_log import INSPECTED_PASSES, PassLog
from dpaudit.distributed.trimming import TrimDetector
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.loaders import LoaderListener, LoaderPass, columns
from dpaudit.observe.training_passes import ForwardSources
from dpaudit.observe.uses import Guard, UseTracker
from dpaudit.observe.workers import WorkerStreams

LATEST = 3  # passes that are kept of each loader, besides the inspected ones
MAX_LOADERS = 16


class PassLogs:
    """The first and the latest passes over each of this rank's loaders."""

    def __init__(self, guarded: Guard) -> None:
        self._tracker = UseTracker(guarded)
        self._trimming: TrimDetector | None = None
        self._logs: weakref.WeakKeyDictionary[LoaderPass, weakref.ref[PassLog]] = weakref.WeakKeyDictionary()
        self._loaders: dict[str, list[PassLog]] = {}
        self._alike: Counter[str] = Counter()
        self._open: list[PassLog] = []
        self._latest: PassLog | None = None  # of the last batch, until a model is trained
        self._sources = ForwardSources()
        self._in_step: dict[str, PassLog] = {}  # by loader, in the order of their first batches since the last step
        self.workers = WorkerStreams()
        self.overflowed = False

    def began(self, loader_pass: LoaderPass) -> None:
        """Start the log of a new pass, under a loader name that is the same on all ranks."""
        with private_dispatcher.unobserved():
            log = PassLog(loader_pass, frames.here())
        description = log.kind
        lasts = (passes[-1] for passes in self._loaders.values())
        name = next((last.facts.loader for last in lasts if last.kind == description and log.follows(last)), None)
        if name is None:
            name = f"{description} #{self._alike[description]}"
            self._alike[description] += 1
            if len(self._loaders) >= MAX_LOADERS:
                self.overflowed = True
                del self._loaders[list(self._loaders)[MAX_LOADERS // 2]]
        passes = self._loaders.setdefault(name, [])
        log.facts = replace(log.facts, loader=name, number=passes[-1].facts.number + 1 if passes else 0)
        passes.append(log)
        del passes[INSPECTED_PASSES:-LATEST]
        self._open = [recent for recent in self._open[-MAX_LOADERS:] if recent.is_open] + [log]
        self._logs[loader_pass] = weakref.ref(log)

    def _log(self, loader_pass: LoaderPass) -> PassLog | None:
        return self._logs[loader_pass]() if loader_pass in self._logs else None

    def drew(self, loader_pass: LoaderPass, indices: Any) -> None:
        if log := self._log(loader_pass):
            log.drew(indices)

    def delivered(self, loader_pass: LoaderPass, batch: Any) -> None:
        """Record a batch, and follow its tensors if it is the last of a padded evaluation."""
        if (log := self._log(loader_pass)) is None:
            return
        log.delivered(batch)
        if log.batches == 1 and (streams := self.workers.take(loader_pass.loader)):
            log.facts = replace(log.facts, streams=tuple(WorkerStream(*stream) for stream in streams))
        self._latest = log
        self._note_order(log)
        self.release()
        if (lengths := log.padded_lengths()) and UseTracker.is_harmless():
            log.trimming = self._trimming = TrimDetector(lengths)
            self._tracker.follow(
                [part for part in columns(batch) if private_tensors.has_readable_values(part)], log.trimming.used
            )
        lines = {recent.loader_pass: recent.facts.location for recent in self._open}
        loops = [recent.loader_pass for recent in self._open if recent.facts.is_loop]
        self._sources.delivered(loader_pass, lines, loops)

    def _note_order(self, log: PassLog) -> None:
        """Tell a pass which loaders were read before its own in this step."""
        self._in_step = {name: other for name, other in self._in_step.items() if name in self._loaders}
        self._in_step[log.facts.loader] = log
        if log.has_just_begun:
            log.note_others(list(takewhile(lambda other: other is not log, self._in_step.values())), self._open)

    def release(self) -> None:
        """Stop following an evaluation's last batch."""
        if self._trimming:
            self._trimming.seen |= self._tracker.gave_up
            self._trimming = None
        self._tracker.release()

    def model_ran(self) -> None:
        """Note that a model has been called."""
        self._sources.model_ran()

    def feeding(self) -> list[PassLog]:
        """Return the passes that a forward made now is taken to feed on."""
        return [log for log in map(self._log, self._sources.feeding()) if log]

    def stepped(self) -> None:
        """Note an optimizer step, which shows that the latest batch was for training."""
        self._sources.stepped()
        self._latest, self._in_step = None, {}
        self.release()

    def aggregated(self, call: CollectiveCall) -> None:
        """Note a collective outside forward and backward, which may combine an evaluation's results."""
        if self._latest and not self._latest.trained and call.inputs and call.operation != "broadcast":
            self._latest.aggregated(call)
            if self._trimming and call.operation in ("all_gather", "gather"):
                # These return another object than their outputs, which cannot be followed.
                self._trimming.seen |= call.is_functional or call.function != call.operation
                # The outputs may be views of the one tensor that the script goes on with.
                bases = [base for base in map(private_tensors.base_of, call.outputs) if base is not None]
                self._tracker.follow([*call.outputs, *bases], self._trimming.used)

    def positions(self) -> tuple[Position, ...]:
        """Return how far each open pass has come."""
        return tuple(
            Position(recent.facts.loader, recent.facts.number, recent.batches)
            for recent in self._open
            if recent.is_open
        )

    def evidence(self) -> tuple[Pass, ...]:
        return tuple(log.evidence() for passes in list(self._loaders.values()) for log in list(passes))


class PassListener(LoaderListener):
    """Forwards the loaders' events to ``PassLogs``, guarded so that an error of ours cannot fail the job."""

    def __init__(self, passes: PassLogs, guarded: Guard) -> None:
        self._began, self._drew = guarded(passes.began), guarded(passes.drew)
        self._delivered = guarded(passes.delivered)
        self.is_loading = False

    def began(self, loader_pass: LoaderPass) -> None:
        self._began(loader_pass)

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        self._drew(loader_pass, indices)
        return indices

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        self.is_loading = True
        try:
            batch = load()
        finally:
            self.is_loading = False
        self._delivered(loader_pass, batch)
        return batch
