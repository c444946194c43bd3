"""Records what one pass over a DataLoader loaded, and whether it was trained on or its results were combined."""

import math
import weakref
from collections import Counter, deque
from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from dpaudit.core import frames, tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.distributed import source
from dpaudit.distributed.collective_log import describe
from dpaudit.distributed.evidence import Aggregation, Pass, pack
from dpaudit.distributed.phrases import line
from dpaudit.distributed.trimming import TrimDetector
from dpaudit.observe import creation, digests
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.observe.loaders import LoaderPass, columns, length_of, nested_samplers
from dpaudit.report.records import Location

MAX_INDICES = 1024
MAX_ROWS, MAX_DIGESTED_BATCHES = 1024, 64
ORDER = 64  # indices that stand for a pass's order
INSPECTED_PASSES = 3  # the first passes over each loader, whose batches are looked into
MAX_COLLECTIVES_AFTER_BATCH = 16  # collectives looked at after an evaluation batch

_SHARDING = ("num_replicas", "shuffle", "seed")


def _number(value: Any) -> int | None:
    return value if type(value) is int else None


class PassLog:
    """Gathers the ``Pass`` record of one pass, while it runs."""

    def __init__(self, loader_pass: LoaderPass, location: Location | None) -> None:
        self.loader_pass = loader_pass
        dataset, samplers = loader_pass.dataset, list(nested_samplers(loader_pass.sampler))
        self.iterable = loader_pass.is_stream
        self._subsets: list[Sequence[Any]] = []
        base = dataset
        while type(base) is data.Subset:
            self._subsets.append(base.indices)
            base = base.dataset
        sharder = next((sampler for sampler in samplers if hasattr(sampler, "num_replicas")), None)
        ordering_sampler = sharder if sharder is not None else samplers[-1]
        shuffler = dataset if self.iterable else ordering_sampler
        sized = isinstance(dataset, Sized) and not self.iterable
        self.facts = Pass(
            "",
            0,
            location,
            made_at=next(filter(None, map(creation.created_at, [sharder, *reversed(samplers)])), None),
            divided_at=source.line_dividing_data(location),
            skips_at=source.line_skipping_batches(location),
            sampler="" if self.iterable else type(shuffler).__name__,
            sharding=", ".join(f"{key}={getattr(sharder, key)}" for key in _SHARDING if hasattr(sharder, key)),
            shards=_number(getattr(sharder, "num_replicas", None)),
            shard=_number(getattr(sharder, "rank", None)),
            share=length_of(sharder),
            epoch=_number(getattr(shuffler, "epoch", None)),
            replacement=getattr(shuffler, "replacement", False) is True,
            workers=loader_pass.workers,
            dataset_digest=digests.table_digest(base) if sized else "",
            positions_digest=digests.positions_digest(base) if sized else 0,
            size=len(dataset) if sized else None,
        )
        # A rank may have loaders that the others lack, so they are numbered only among those made and read alike.
        self.kind = f"{self.facts.sampler} from {line(self.facts.made_at)} at {line(location)}"
        self._dataset = weakref.ref(dataset) if hasattr(dataset, "__weakref__") else lambda: None
        self.batches = self._skipped = loader_pass.batches
        self._samples = self._batch_size = self._short_batches = self._thinning = 0
        self._sizes: deque[int] = deque(maxlen=4)  # of the latest batches
        self._indices: list[int] = []
        self._order: deque[int] = deque(maxlen=ORDER)
        self._first_batches: list[list[int]] = []
        self._rows: list[int] = []
        self._numels: set[int] = set()
        self._fed: Counter[str] = Counter()
        self._aggregation: Aggregation | None = None
        self.trimming: TrimDetector | None = None
        self._collectives_seen = 0
        self._aggregates_each_batch = False

    @property
    def is_open(self) -> bool:
        return self.loader_pass.is_open

    @property
    def trained(self) -> bool:
        return self.loader_pass.trained

    def follows(self, earlier: "PassLog") -> bool:
        """Return whether both passes are over one loader, or this one's was made anew in place of the other's."""
        loader = self.loader_pass.loader
        if loader is not None and loader is earlier.loader_pass.loader:
            return True
        same_rows = self.facts.dataset_digest and self.facts.dataset_digest == earlier.facts.dataset_digest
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
        """Return the lengths that per-sample results may have, before and after a gather.

        The set is empty unless this is the last batch of what may be a padded evaluation.
        """
        size, shards = self.facts.size or 0, self.facts.shards or torch.distributed.get_world_size()
        is_last = self.batches == self.loader_pass.length and self.facts.number < INSPECTED_PASSES
        if self.trained or not (is_last and self._samples < size < self._samples * shards):
            return set()
        return {rows * times for rows in (self._samples, self._sizes[-1]) for times in (1, shards)}

    def drew(self, batch: Any) -> None:
        """Record the indices of a batch, or one index, as the sampler gives them."""
        indices = batch.tolist() if isinstance(batch, torch.Tensor | np.ndarray) else batch
        indices = indices if isinstance(indices, list) else [indices]
        self._count(len(indices))
        for subset in self._subsets:
            indices = [subset[index] for index in indices]
        keys = list(map(digests.hash_index, indices))
        self._order.extend(keys)
        if len(self._first_batches) < 2:
            self._first_batches.append(keys[: ORDER // 2])
        limit = 2**32 >> self._thinning
        self._indices += [key for key in keys if key < limit]
        while len(self._indices) > MAX_INDICES:
            self._thinning += 1
            self._indices = [key for key in self._indices if key < 2**32 >> self._thinning]

    def _count(self, size: int) -> None:
        self._samples += size
        self._short_batches += size < self._batch_size
        self._batch_size = max(self._batch_size, size)
        self._sizes.append(size)

    def delivered(self, batch: Any) -> None:
        """Count a batch that the script has received and, early on, take digests of its samples."""
        self.batches += 1
        if self.has_just_begun:
            self.facts = replace(self.facts, is_loop=frames.is_in_for_statement())
        self._aggregates_each_batch = self._aggregation is not None
        self._aggregation, self._collectives_seen = None, 0
        is_inspected = (
            self.facts.number < INSPECTED_PASSES and self.batches <= MAX_DIGESTED_BATCHES and len(self._rows) < MAX_ROWS
        )
        if not (is_inspected or self.iterable or self.batches == 1):
            return
        with private_dispatcher.unobserved():
            parts = columns(batch)
            lengths = [len(part) for part in parts]
            size = next((length for length in lengths if length in self._sizes), lengths[0] if lengths else 0)
            if self.iterable:
                self._count(size := lengths[0] if lengths else 0)
            self._numels = {part.numel() for part in parts if isinstance(part, torch.Tensor)}
            if is_inspected:
                self._rows += digests.row_digests(parts, size)

    def note_others(self, earlier: Sequence["PassLog"], recent: Sequence["PassLog"]) -> None:
        """Note the passes that gave a batch ``earlier`` in this step, and the ``recent`` ones zipped with it."""
        facts = self.facts
        leading = [other for other in earlier if other.facts.is_loop or not facts.is_loop]
        zipped = [other for other in recent if other.facts.loader != facts.loader and facts.is_zipped_with(other.facts)]
        names = (other.facts.loader for other in (*leading, *zipped) if other.is_open)
        self.facts = replace(facts, read_beside=tuple(dict.fromkeys([*facts.read_beside, *names])))

    @property
    def has_just_begun(self) -> bool:
        """Whether it has given two batches at most. A prefetcher asks for the first one itself."""
        return self.batches - self._skipped <= 2

    def fed(self, model: str, shape: Sequence[int]) -> None:
        """Note that a model was trained on an input of this shape, which may be only this rank's slice of the batch."""
        self.loader_pass.trained = True
        world_size = torch.distributed.get_world_size()
        numel, rows = math.prod(shape), shape[0] if shape else self._batch_size
        if numel in self._numels:
            rows = self._batch_size
        else:
            parts = (
                part for part in range(2, world_size + 1) if not world_size % part and numel * part in self._numels
            )
            rows = next((self._batch_size // part for part in parts), rows)
        self._fed[model] += rows

    def aggregated(self, call: CollectiveCall) -> None:
        """Note a collective after this evaluation batch. A summed count shows whether padding was left out."""
        self._collectives_seen += 1
        if self.facts.number >= INSPECTED_PASSES or self._collectives_seen > MAX_COLLECTIVES_AFTER_BATCH:
            return
        sums = call.operation in ("all_reduce", "reduce")
        self._aggregation = self._aggregation or Aggregation(describe(call), frames.here(), None, False)
        if sums and call.inputs[0].numel() <= 16:
            in_loop = self.is_open and (self._aggregates_each_batch or not self.loader_pass.used_up)
            whole = self._sizes[-1] if in_loop else self._samples
            with private_dispatcher.unobserved():
                values = call.inputs[0].flatten().tolist()
            gaps = [int(whole - value) for value in values if value in range(whole - self._batch_size, whole + 1)]
            if self._aggregation.shortfall is not None:
                gaps.append(self._aggregation.shortfall)
            self._aggregation = replace(self._aggregation, shortfall=min(gaps, default=None))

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
            fed=tuple(model for model, rows in list(self._fed.items()) if rows > tolerances.FED_SHARE * loaded),
            thinning=self._thinning,
            indices=pack(self._indices),
            order=pack(list(self._order)),
            head=pack([key for keys in self._first_batches for key in keys] if self.loader_pass.skipped else []),
            rows=pack(self._rows),
            aggregation=self._aggregation
            and replace(self._aggregation, may_drop_padding=self.trimming is None or self.trimming.seen),
        )
