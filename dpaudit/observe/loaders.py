"""What each pass over a DataLoader loaded, and what became of it."""

import math
import sys
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from dpaudit.core import frames, trees
from dpaudit.core.paths import root
from dpaudit.core.torch_private import distributed as private
from dpaudit.core.torch_private import ops
from dpaudit.distributed import source
from dpaudit.distributed.evidence import Pass, Pooling, Position, line, pack
from dpaudit.observe import creation, digests
from dpaudit.observe.collectives import Request

MOST_INDICES = 1024
MOST_ROWS, MOST_DIGESTED_BATCHES = 1024, 64
ORDER = 64  # indices that stand for a pass's order
STUDIED = 3  # the first passes of each loop, whose batches are looked into
LATEST = 3  # further passes kept of each loop
MOST_LOOPS = 16
MOST_POOLINGS = 16  # collectives looked at after an evaluation batch

_SHARDING = ("num_replicas", "shuffle", "seed")
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def columns(batch: Any) -> list[Any]:
    """The parts of a batch that may have a row for each sample."""
    return [
        node
        for _, node in islice(trees.walk(batch, root()), 4096)
        if (private.is_plain(node) and node.ndim and node.numel())
        or (isinstance(node, np.ndarray) and node.ndim)
        or (isinstance(node, list | tuple) and node and isinstance(node[0], str))
    ]


def _nested(sampler: Any) -> Iterator[Any]:
    """A batch sampler and the samplers inside it."""
    for _ in range(8):
        yield sampler
        inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        if (sampler := next((one for one in inner if one is not None), None)) is None:
            return


def _shuffles(loader_part: Any) -> bool:
    """Whether a sampler or a stream was asked to shuffle: by its class, by a switch, or by the code that iterates."""
    switches = [v for name, v in getattr(loader_part, "__dict__", {}).items() if "shuffle" in name and type(v) is bool]
    if switches or isinstance(loader_part, _RANDOM_SAMPLERS):
        return all(switches)

    def names_in(method: str) -> tuple[str, ...]:
        return getattr(getattr(getattr(type(loader_part), method, None), "__code__", None), "co_names", ())

    names = {*names_in("__iter__"), *(name for helper in names_in("__iter__") for name in names_in(helper))}
    return not names.isdisjoint(("shuffle", "randperm", "permutation"))


def _number(value: Any) -> int | None:
    return value if type(value) is int else None


class LoaderPass:
    """One pass, while it runs."""

    def __init__(self, iterator: Any, loop: frames.Site, number: int) -> None:
        dataset, index_sampler, workers, delivered = private.loader_parts(iterator)
        samplers = list(_nested(index_sampler))
        self.iterator = weakref.ref(iterator)
        self.iterable = isinstance(dataset, data.IterableDataset)
        self._subsets: list[Sequence[Any]] = []
        base = dataset
        while type(base) is data.Subset:
            self._subsets.append(base.indices)
            base = base.dataset
        sharder = next((one for one in samplers if hasattr(one, "num_replicas")), None)
        shuffler = dataset if self.iterable else sharder if sharder is not None else samplers[-1]
        sized = isinstance(dataset, Sized) and not self.iterable
        location = frames.location(loop)
        self.facts = Pass(
            line(location),
            number,
            location,
            origin=next(filter(None, map(creation.created_at, [sharder, *reversed(samplers)])), None),
            division=source.division_of(location),
            shortcut=source.shortcut_in(location),
            sampler="" if self.iterable else type(shuffler).__name__,
            sharding=", ".join(f"{key}={getattr(sharder, key)}" for key in _SHARDING if hasattr(sharder, key)),
            shard=_number(getattr(sharder, "rank", None)),
            epoch=_number(getattr(shuffler, "epoch", None)),
            shuffles=_shuffles(shuffler),
            replacement=getattr(shuffler, "replacement", False) is True,
            workers=workers,
            table=digests.table_digest(base) if sized else "",
            size=len(dataset) if sized else None,
        )
        self.facts = replace(self.facts, dataset=self.facts.table or str(id(dataset)))
        self._from_start = delivered == 0
        self.batches = self._skipped = delivered
        self._samples = self._batch_size = self._short_batches = self._thinning = 0
        self._sizes: deque[int] = deque(maxlen=4)  # of the latest batches
        self._indices: list[int] = []
        self._order: deque[int] = deque(maxlen=ORDER)
        self._rows: list[int] = []
        self._numels: set[int] = set()
        self._fed: Counter[str] = Counter()
        self.exhausted = self.ended = self.trained = False
        self._pooling: Pooling | None = None
        self._poolings = 0

    @property
    def is_open(self) -> bool:
        return not self.ended and self.iterator() is not None

    @property
    def short_batch(self) -> bool:
        """Whether all batches were full but the latest, which may have been read ahead and not be in use yet."""
        return self._short_batches == 1 and self._sizes[-1] < self._batch_size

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
        self._pooling, self._poolings = None, 0
        studied = self.facts.number < STUDIED and self.batches <= MOST_DIGESTED_BATCHES and len(self._rows) < MOST_ROWS
        if not (studied or self.iterable or self.batches == 1):
            return
        with ops.unobserved():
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
        self.trained = True
        numel, rows = math.prod(shape), shape[0] if shape else self._batch_size
        if numel in self._numels:
            rows = self._batch_size
        elif numel * torch.distributed.get_world_size() in self._numels:
            rows = self._batch_size // torch.distributed.get_world_size()
        self._fed[model] += rows

    def pooled(self, request: Request) -> None:
        """A collective follows this evaluation batch. A summed count shows whether the padding was left out."""
        self._poolings += 1
        if self.facts.number >= STUDIED or self._poolings > MOST_POOLINGS:
            return
        sums = request.operation in ("all_reduce", "reduce")
        stack = frames.sites(sys._getframe(), frames.LIBRARY)
        users = [at for at, (code, _) in enumerate(stack) if frames.code_owner(code.co_filename) == frames.USER]
        nearby = frames.locations(stack[: users[:2][-1] + 1] if users else stack)
        self._pooling = self._pooling or Pooling(request.text, frames.here(), None, False)
        if (self._poolings == 1 or not sums) and source.may_trim(nearby, self.facts.location, afterwards=not sums):
            self._pooling = replace(self._pooling, may_trim=True)
        if sums and request.inputs[0].numel() <= 16:
            whole = self._samples if self.exhausted else self._sizes[-1]
            with ops.unobserved():
                values = request.inputs[0].flatten().tolist()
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
            samples=self._samples,
            ended=not self.is_open,
            complete=self.exhausted and self._from_start,
            trained=self.trained,
            fed=tuple(model for model, rows in list(self._fed.items()) if rows > 0.7 * loaded),
            thinning=self._thinning,
            indices=pack(self._indices),
            order=pack(list(self._order)),
            rows=pack(self._rows),
            pooling=self._pooling,
        )


class Loaders:
    def __init__(self) -> None:
        self._passes: weakref.WeakKeyDictionary[Any, LoaderPass | None] = weakref.WeakKeyDictionary()
        self._loops: dict[tuple[str, int], list[LoaderPass]] = {}
        self._open: list[LoaderPass] = []
        self._latest: LoaderPass | None = None  # of the last batch, until a model is trained
        self._sources: list[LoaderPass] = []
        self.overflowed = False

    def __contains__(self, iterator: Any) -> bool:
        return iterator in self._passes

    def loader_pass(self, iterator: Any) -> LoaderPass | None:
        if iterator not in self._passes:
            self._passes[iterator] = None
            site = frames.current_site()
            key = (site[0].co_filename, site[1])
            if key not in self._loops and len(self._loops) >= MOST_LOOPS:
                self.overflowed = True
                return None
            passes = self._loops.setdefault(key, [])
            with ops.unobserved():
                loader_pass = LoaderPass(iterator, site, passes[-1].facts.number + 1 if passes else 0)
            passes.append(loader_pass)
            del passes[STUDIED:-LATEST]
            self._open = [one for one in self._open[-MOST_LOOPS:] if one.is_open] + [loader_pass]
            self._passes[iterator] = loader_pass
        return self._passes[iterator]

    def restarted(self, iterator: Any, *_: Any, **__: Any) -> None:
        """Persistent workers keep one iterator for every epoch."""
        if loader_pass := self._passes.pop(iterator, None):
            loader_pass.ended = True

    def drew(self, indices: Any, iterator: Any) -> None:
        if (loader_pass := self.loader_pass(iterator)) and not loader_pass.iterable:
            loader_pass.drew(indices)

    def delivered(self, batch: Any, iterator: Any) -> None:
        if loader_pass := self.loader_pass(iterator):
            loader_pass.delivered(batch)
            self._latest = loader_pass
            # Loaders that are zipped share their line.
            zipped = [one for one in self._open if one.facts.loop == loader_pass.facts.loop and one.is_open]
            self._sources = zipped if torch.is_grad_enabled() else []

    def exhausted(self, iterator: Any) -> None:
        if loader_pass := self._passes.get(iterator):
            loader_pass.exhausted = loader_pass.ended = True

    def feeding(self) -> list[LoaderPass]:
        """The passes that a forward made now is taken to feed on."""
        return [loader_pass for loader_pass in self._sources if loader_pass.is_open or loader_pass.trained]

    def stepped(self) -> None:
        for loader_pass in self.feeding():
            loader_pass.trained = True
        self._latest = None

    def pooled(self, request: Request) -> None:
        if self._latest and not self._latest.trained and request.inputs and request.operation != "broadcast":
            self._latest.pooled(request)

    def positions(self) -> tuple[Position, ...]:
        return tuple(Position(one.facts.loop, one.facts.number, one.batches) for one in self._open if one.is_open)

    def evidence(self) -> tuple[Pass, ...]:
        return tuple(loader_pass.evidence() for passes in list(self._loops.values()) for loader_pass in list(passes))
