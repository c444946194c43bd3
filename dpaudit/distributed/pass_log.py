"""What each pass over a DataLoader loaded, and what became of it."""

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from dpaudit.core import frames
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed import source
from dpaudit.distributed.collective_log import describe
from dpaudit.distributed.evidence import Pass, Pooling, Position, line, pack
from dpaudit.distributed.trimming import Trimming
from dpaudit.observe import creation, digests
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.loaders import LoaderListener, LoaderPass, columns, length_of, nested_samplers
from dpaudit.observe.training_passes import ForwardSources
from dpaudit.observe.uses import Follower, Guard
from dpaudit.report.records import Location

MOST_INDICES = 1024
MOST_ROWS, MOST_DIGESTED_BATCHES = 1024, 64
ORDER = 64  # indices that stand for a pass's order
STUDIED = 3  # the first passes over each loader, whose batches are looked into
LATEST = 3  # further passes kept of each loader
MOST_LOADERS = 16
MOST_POOLINGS = 16  # collectives looked at after an evaluation batch

_SHARDING = ("num_replicas", "shuffle", "seed")


def _number(value: Any) -> int | None:
    return value if type(value) is int else None


class PassLog:
    """One pass, while it runs."""

    def __init__(self, loader_pass: LoaderPass, location: Location | None) -> None:
        self.loader_pass = loader_pass
        dataset, samplers = loader_pass.dataset, list(nested_samplers(loader_pass.sampler))
        self.iterable = loader_pass.is_stream
        self._subsets: list[Sequence[Any]] = []
        base = dataset
        while type(base) is data.Subset:
            self._subsets.append(base.indices)
            base = base.dataset
        sharder = next((one for one in samplers if hasattr(one, "num_replicas")), None)
        shuffler = dataset if self.iterable else sharder if sharder is not None else samplers[-1]
        sized = isinstance(dataset, Sized) and not self.iterable
        self.facts = Pass(
            "",
            0,
            location,
            origin=next(filter(None, map(creation.created_at, [sharder, *reversed(samplers)])), None),
            division=source.division_of(location),
            shortcut=source.shortcut_in(location),
            sampler="" if self.iterable else type(shuffler).__name__,
            sharding=", ".join(f"{key}={getattr(sharder, key)}" for key in _SHARDING if hasattr(sharder, key)),
            shards=_number(getattr(sharder, "num_replicas", None)),
            shard=_number(getattr(sharder, "rank", None)),
            share=length_of(sharder),
            epoch=_number(getattr(shuffler, "epoch", None)),
            replacement=getattr(shuffler, "replacement", False) is True,
            workers=loader_pass.workers,
            table=digests.table_digest(base) if sized else "",
            size=len(dataset) if sized else None,
        )
        # A rank may have loaders that the others lack, so they are numbered only among those made and read alike.
        self.kind = f"{self.facts.sampler} from {line(self.facts.origin)} at {line(location)}"
        self._dataset = weakref.ref(dataset) if hasattr(dataset, "__weakref__") else lambda: None
        self.batches = self._skipped = loader_pass.batches
        self._samples = self._batch_size = self._short_batches = self._thinning = 0
        self._sizes: deque[int] = deque(maxlen=4)  # of the latest batches
        self._indices: list[int] = []
        self._order: deque[int] = deque(maxlen=ORDER)
        self._rows: list[int] = []
        self._numels: set[int] = set()
        self._fed: Counter[str] = Counter()
        self._pooling: Pooling | None = None
        self.trimming: Trimming | None = None
        self._poolings = 0
        self._pools_each_batch = False

    @property
    def is_open(self) -> bool:
        return self.loader_pass.is_open

    @property
    def trained(self) -> bool:
        return self.loader_pass.trained

    def follows(self, earlier: "PassLog") -> bool:
        """Whether both are over one loader, or this one's was made anew in place of the other's."""
        loader = self.loader_pass.loader
        if loader is not None and loader is earlier.loader_pass.loader:
            return True
        same_rows = self.facts.table and self.facts.table == earlier.facts.table
        done = earlier.loader_pass.used_up or not earlier.is_open
        return done and bool(same_rows or earlier._dataset() is self.loader_pass.dataset)

    @property
    def short_batch(self) -> bool:
        """Whether all batches were full but the latest, which may have been read ahead and not be in use yet."""
        return self._short_batches == 1 and self._sizes[-1] < self._batch_size

    @property
    def batch_size(self) -> int:
        return self._batch_size

    def padded_lengths(self) -> set[int]:
        """At the last batch of what may be a padded evaluation: the rows of its results, before and after a gather."""
        size, shards = self.facts.size or 0, self.facts.shards or torch.distributed.get_world_size()
        is_last = self.batches == self.loader_pass.length and self.facts.number < STUDIED
        if self.trained or not (is_last and self._samples < size < self._samples * shards):
            return set()
        return {rows * times for rows in (self._samples, self._sizes[-1]) for times in (1, shards)}

    def drew(self, batch: Any) -> None:
        """The sampler has given the indices of a batch, or one index."""
        indices = batch.tolist() if isinstance(batch, torch.Tensor | np.ndarray) else batch
        indices = indices if isinstance(indices, list) else [indices]
        self._count(len(indices))
        for subset in self._subsets:
            indices = [subset[index] for index in indices]
        keys = list(map(digests.scrambled, indices))
        self._order.extend(keys)
        limit = 2**32 >> self._thinning
        self._indices += [key for key in keys if key < limit]
        while len(self._indices) > MOST_INDICES:
            self._thinning += 1
            self._indices = [key for key in self._indices if key < 2**32 >> self._thinning]

    def _count(self, size: int) -> None:
        self._samples += size
        self._short_batches += size < self._batch_size
        self._batch_size = max(self._batch_size, size)
        self._sizes.append(size)

    def delivered(self, batch: Any) -> None:
        self.batches += 1
        self._pools_each_batch = self._pooling is not None
        self._pooling, self._poolings = None, 0
        studied = self.facts.number < STUDIED and self.batches <= MOST_DIGESTED_BATCHES and len(self._rows) < MOST_ROWS
        if not (studied or self.iterable or self.batches == 1):
            return
        with private_dispatcher.unobserved():
            parts = columns(batch)
            lengths = [len(part) for part in parts]
            size = next((length for length in lengths if length in self._sizes), lengths[0] if lengths else 0)
            if self.iterable:
                self._count(size := lengths[0] if lengths else 0)
            self._numels = {part.numel() for part in parts if isinstance(part, torch.Tensor)}
            if studied:
                self._rows += digests.row_digests(parts, size)

    def fed(self, model: str, shape: Sequence[int]) -> None:
        """A model was trained on an input of this shape, which may be only this rank's slice of the batch."""
        self.loader_pass.trained = True
        world = torch.distributed.get_world_size()
        numel, rows = math.prod(shape), shape[0] if shape else self._batch_size
        if numel in self._numels:
            rows = self._batch_size
        else:
            parts = (part for part in range(2, world + 1) if not world % part and numel * part in self._numels)
            rows = next((self._batch_size // part for part in parts), rows)
        self._fed[model] += rows

    def pooled(self, call: CollectiveCall) -> None:
        """A collective follows this evaluation batch. A summed count shows whether the padding was left out."""
        self._poolings += 1
        if self.facts.number >= STUDIED or self._poolings > MOST_POOLINGS:
            return
        sums = call.operation in ("all_reduce", "reduce")
        self._pooling = self._pooling or Pooling(describe(call), frames.here(), None, False)
        if sums and call.inputs[0].numel() <= 16:
            in_loop = self.is_open and (self._pools_each_batch or not self.loader_pass.used_up)
            whole = self._sizes[-1] if in_loop else self._samples
            with private_dispatcher.unobserved():
                values = call.inputs[0].flatten().tolist()
            gaps = [int(whole - value) for value in values if value in range(whole - self._batch_size, whole + 1)]
            if self._pooling.shortfall is not None:
                gaps.append(self._pooling.shortfall)
            self._pooling = replace(self._pooling, shortfall=min(gaps, default=None))

    def evidence(self) -> Pass:
        loaded = min(self._samples, (self.batches - self._skipped) * self._batch_size)
        return replace(
            self.facts,
            batch_size=self._batch_size,
            batches=self.batches,
            samples=self._samples + self.loader_pass.skipped,
            shuffles=self.loader_pass.shuffled,
            ended=self.loader_pass.used_up or not self.is_open,
            complete=self.loader_pass.used_up and not self._skipped,
            trained=self.trained,
            fed=tuple(model for model, rows in list(self._fed.items()) if rows > 0.7 * loaded),
            thinning=self._thinning,
            indices=pack(self._indices),
            order=pack(list(self._order)),
            rows=pack(self._rows),
            pooling=self._pooling and replace(self._pooling, may_trim=self.trimming is None or self.trimming.seen),
        )


class PassLogs:
    def __init__(self, guarded: Guard) -> None:
        self._follower = Follower(guarded)
        self._trimming: Trimming | None = None
        self._logs: weakref.WeakKeyDictionary[LoaderPass, weakref.ref[PassLog]] = weakref.WeakKeyDictionary()
        self._loaders: dict[str, list[PassLog]] = {}
        self._alike: Counter[str] = Counter()
        self._open: list[PassLog] = []
        self._latest: PassLog | None = None  # of the last batch, until a model is trained
        self._sources = ForwardSources()
        self.overflowed = False

    def began(self, loader_pass: LoaderPass) -> None:
        with private_dispatcher.unobserved():
            log = PassLog(loader_pass, frames.here())
        kind = log.kind
        lasts = (passes[-1] for passes in self._loaders.values())
        name = next((last.facts.loader for last in lasts if last.kind == kind and log.follows(last)), None)
        if name is None:
            name = f"{kind} #{self._alike[kind]}"
            self._alike[kind] += 1
            if len(self._loaders) >= MOST_LOADERS:
                self.overflowed = True
                del self._loaders[list(self._loaders)[MOST_LOADERS // 2]]
        passes = self._loaders.setdefault(name, [])
        log.facts = replace(log.facts, loader=name, number=passes[-1].facts.number + 1 if passes else 0)
        passes.append(log)
        del passes[STUDIED:-LATEST]
        self._open = [one for one in self._open[-MOST_LOADERS:] if one.is_open] + [log]
        self._logs[loader_pass] = weakref.ref(log)

    def _log(self, loader_pass: LoaderPass) -> PassLog | None:
        return self._logs[loader_pass]() if loader_pass in self._logs else None

    def drew(self, loader_pass: LoaderPass, indices: Any) -> None:
        if log := self._log(loader_pass):
            log.drew(indices)

    def delivered(self, loader_pass: LoaderPass, batch: Any) -> None:
        if (log := self._log(loader_pass)) is None:
            return
        log.delivered(batch)
        self._latest = log
        self.release()
        if (lengths := log.padded_lengths()) and Follower.is_harmless():
            log.trimming = self._trimming = Trimming(lengths)
            self._follower.follow(
                [part for part in columns(batch) if private_tensors.has_readable_values(part)], log.trimming.used
            )
        self._sources.delivered(loader_pass, {recent.loader_pass: recent.facts.location for recent in self._open})

    def release(self) -> None:
        if self._trimming:
            self._trimming.seen |= self._follower.gave_up
            self._trimming = None
        self._follower.release()

    def model_ran(self) -> None:
        self._sources.model_ran()

    def feeding(self) -> list[PassLog]:
        """The passes that a forward made now is taken to feed on."""
        return [log for log in map(self._log, self._sources.feeding()) if log]

    def stepped(self) -> None:
        self._sources.stepped()
        self._latest = None
        self.release()

    def pooled(self, call: CollectiveCall) -> None:
        if self._latest and not self._latest.trained and call.inputs and call.operation != "broadcast":
            self._latest.pooled(call)
            if self._trimming and call.operation in ("all_gather", "gather"):
                self._trimming.seen |= (
                    call.is_functional or call.function != call.operation
                )  # the result is another object
                # The outputs may be views of the one tensor that the script goes on with.
                bases = [output._base for output in call.outputs if output._base is not None]
                self._follower.follow([*call.outputs, *bases], self._trimming.used)

    def positions(self) -> tuple[Position, ...]:
        return tuple(Position(one.facts.loader, one.facts.number, one.batches) for one in self._open if one.is_open)

    def evidence(self) -> tuple[Pass, ...]:
        return tuple(log.evidence() for passes in list(self._loaders.values()) for log in list(passes))


class Reader(LoaderListener):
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
