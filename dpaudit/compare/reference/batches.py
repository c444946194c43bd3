"""Gives the reference's loaders the ranks' batches, joined into global ones."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from dpaudit.compare.events.loader_facts import BatchFacts, DatasetKey, Datasets, PassFacts, index_list
from dpaudit.compare.events.rng import HostRngState
from dpaudit.compare.events.samples import Samples, has_custom_collate
from dpaudit.compare.events.tape import Event
from dpaudit.compare.evidence import UnreadSamples
from dpaudit.compare.reference import collating, rank_groups, row_order
from dpaudit.compare.reference.joining import Joined, concatenated, is_padded, moved_to_gpu, rows_in
from dpaudit.compare.reference.replay_state import BatchState, ReplayState
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.core import tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.observe.loaders import LoaderPass, length_of, nested_samplers
from dpaudit.processes import pacing
from dpaudit.processes.quick.counters import CountingLoops

_SHAPE_ERRORS = RuntimeError, LookupError, ValueError


@dataclass
class ReplayedPass:
    """One of the reference's passes over a DataLoader, with the ranks' passes that feed it."""

    loader: DataLoader[Any]
    sampler: Any
    facts: dict[int, PassFacts]  # by rank
    own_indices: Iterator[Any]  # the indices that the reference would have read
    keeps_own_batches: bool = False
    ended: set[int] = field(default_factory=set)  # the ranks that have no more batches
    is_side: bool = False  # all ranks add its same batches to different ones
    is_cut: bool = False  # a rank left its loop before the end
    samples: int = 0
    all_own_indices: list[Any] | None = None  # in an evaluation
    is_in_order: bool = False  # those are 0, 1, 2, ...
    read_by_ranks: set[Any] = field(default_factory=set)  # indices
    read_by_reference: set[Any] = field(default_factory=set)
    batches: int = 0
    skipped: int = 0  # batches, by --quick
    counting_loops: CountingLoops = field(default_factory=CountingLoops)
    usual_size: int = 0  # of a global batch

    @property
    def trained(self) -> bool:
        """Whether a rank trains on this pass."""
        return any(facts.trained for facts in self.facts.values())

    @property
    def batch_sampler(self) -> Any:
        """The sampler that cuts the batches, if one has a ``batch_size``."""
        return next((sampler for sampler in nested_samplers(self.sampler) if getattr(sampler, "batch_size", 0)), None)

    @property
    def shares_dataset(self) -> bool:
        """Whether every rank's dataset is as long as the reference's, so that an index means the same sample."""
        length = length_of(self.loader.dataset)
        return length is not None and all(facts.samples == length for facts in self.facts.values())

    @property
    def is_left_alone(self) -> bool:
        """Whether the reference reads this pass from its own loader."""
        return self.keeps_own_batches or _is_left_alone(self.loader, list(self.facts.values()))

    def keep_count(self, skipped: int) -> None:
        """Move on a loop that counts this evaluation's batches, if the ranks have just skipped some."""
        if skipped > self.skipped:
            self.counting_loops.skip_to_last(skipped - self.skipped)
        elif pacing.is_quick:
            self.counting_loops.note_batch()
        self.skipped = skipped

    def fetch(self, indices: list[Any]) -> Any:
        """Load and collate these samples from the reference's dataset."""
        dataset: Any = self.loader.dataset
        if self.loader.batch_sampler is None:  # the dataset makes whole batches
            return self.loader.collate_fn(dataset[indices])
        get_many = getattr(dataset, "__getitems__", None)
        return self.loader.collate_fn(get_many(indices) if get_many else [dataset[index] for index in indices])


def _is_left_alone(loader: DataLoader[Any], passes: Sequence[PassFacts]) -> bool:
    """Return whether this is an evaluation for which each rank has a dataset of its own.

    Only the script then knows the order of the whole.
    """
    length = length_of(loader.dataset)
    return not any(facts.trained for facts in passes) and any(facts.samples != length for facts in passes)


def _reads_dataset(name: DatasetKey, key_part: int, facts: PassFacts) -> bool:
    return facts.dataset[key_part] == name[key_part]


class GlobalBatch(NamedTuple):
    """A batch for the reference, and what there is to know of it."""

    value: Any
    state: BatchState
    is_exact: bool = True  # False if it is not provably the ranks' work


class Batches:
    """Makes the reference's DataLoader batches from the ranks'."""

    def __init__(self, state: ReplayState, datasets: Datasets) -> None:
        self._state, self._datasets = state, datasets
        self._has_counted = False
        self._main: tuple[ReplayedPass | None, int, int] = None, 0, 0  # of the latest training batch, and its moment
        self.loose_length = 0.0  # the largest share by which a loader's length was rounded up
        self.unread: UnreadSamples | None = None
        self._passes: weakref.WeakKeyDictionary[LoaderPass, ReplayedPass | None] = weakref.WeakKeyDictionary()
        self._lengths: weakref.WeakKeyDictionary[DataLoader[Any], int | None] = weakref.WeakKeyDictionary()

    def _total(self, passes: Sequence[PassFacts]) -> int | None:
        """Return the number of batches that the reference gets from these passes, or None if it is not known."""
        lengths = [facts.length for facts in passes if facts.length is not None]
        is_in_turn = self._state.accumulates and any(facts.trained for facts in passes)
        return (sum if is_in_turn else max)(lengths) if lengths else None

    def length(self, loader: DataLoader[Any], own_length: int) -> int:
        """Return the number of global batches that the ranks make of this loader's dataset, or else ``own_length``."""
        state, name = self._state, self._datasets.name(loader)
        if state.leaves_alone(name):
            return own_length
        known = self._lengths.get(loader)
        ranks = range(state.tape.world)
        passes = [[event.facts for events in state.tape.lasting("pass", rank) for event in events] for rank in ranks]
        asked = [event.facts for events in state.tape.lasting("length", 0) for event in events]
        for key_part in (0, 1):  # by the line, then by the class
            firsts: list[Any] = [
                next((facts for facts in rank if facts.dataset[key_part] == name[key_part]), None) for rank in passes
            ]
            firsts = list(filter(None, firsts))
            if known is None and firsts and _is_left_alone(loader, firsts):
                return own_length
            if known is None and (total := self._total(firsts)) is not None:
                if total < own_length and (share := total * round(own_length / total) / own_length - 1) > 0:
                    self.loose_length = max(self.loose_length, share)
                known = self._lengths[loader] = total
        if known is None:
            return next((length for dataset, length in reversed(asked) if dataset[0] == name[0]), own_length)
        return known

    def replayed(self, loader_pass: LoaderPass) -> ReplayedPass | None:
        """Return this pass paired with the ranks' passes over the same dataset, or None if no rank made one."""
        if loader_pass not in self._passes and (loader := loader_pass.loader) is not None:
            self._passes[loader_pass] = None
            tape, name = self._state.tape, self._datasets.name(loader)
            for key_part in (0, 1):  # by the line, then by the class
                fits = partial(_reads_dataset, name, key_part)
                events = [tape.find("pass", rank, fits) for rank in range(tape.world)]
                if facts := {event.rank: event.facts for event in events if event}:
                    own_indices = (index for batch in loader_pass.sampler for index in index_list(batch) or ())
                    replayed = ReplayedPass(
                        loader, loader_pass.sampler, facts, own_indices, self._state.leaves_alone(name)
                    )
                    self._passes[loader_pass] = replayed
                    own_length = loader_pass.length
                    self._lengths[loader] = own_length if replayed.is_left_alone else self._total(list(facts.values()))
                    break
        return self._passes.get(loader_pass)

    def _next_events(self, replayed: ReplayedPass) -> list[Event]:
        """Take the next batch of each rank that has one; when accumulating, only of the rank whose turn it is."""
        ranks = sorted(replayed.facts)
        is_in_turn = self._state.accumulates and replayed.trained
        turn = replayed.batches % len(ranks) if is_in_turn else 0
        events: list[Event] = []
        for rank in ranks[turn:] + ranks[:turn]:
            if rank not in replayed.ended and not (is_in_turn and events):
                key = "batch", replayed.facts[rank].number
                event = self._state.tape.find(key, rank, lambda _: True, ahead=True)
                if event is None or event.facts is None:
                    replayed.ended.add(rank)
                    replayed.is_cut |= event is None
                else:
                    events.append(event)
        return events

    def next(self, replayed: ReplayedPass) -> GlobalBatch | None:
        """Return the next global batch, or None at the end of the pass. It also restores rank 0's RNG state."""
        if not (events := self._next_events(replayed)):
            return None
        replayed.batches += 1
        first_facts: BatchFacts = events[0].facts
        if not replayed.trained:
            replayed.keep_count(first_facts.skipped)
        pieces, samples = map(list, zip(*(event.value for event in events), strict=True))
        indices = [event.facts.indices for event in events]
        with private_dispatcher.unobserved():
            groups = rank_groups.groups_of(events, pieces)
        if replayed.trained and len(groups) == 1 < len(self._state.batch.groups) and self._is_beside_main(replayed):
            return self._side_batch(replayed, events)
        if replayed.trained:
            self._main = replayed, self._state.step, self._state.backwards
        with private_dispatcher.unobserved():
            distinct = [position for position, event in enumerate(events) if event.rank in groups]
            pieces, indices, samples = ([values[i] for i in distinct] for values in (pieces, indices, samples))
            sizes = list(map(_size, pieces, indices, samples))
        batch = replace(self._state.batch, groups=groups, is_shortened=bool(first_facts.skipped))

        has_indices = replayed.shares_dataset and all(indices) and (len(pieces) == 1 or indices[0] != indices[1])
        all_indices = list(chain.from_iterable(indices)) if has_indices else []
        order = None
        if has_indices and replayed.trained:
            if len(pieces) > 1:
                order = row_order.order_of(list(islice(replayed.own_indices, len(all_indices))), all_indices)
        elif has_indices:
            wanted, order = self._to_evaluate(replayed, all_indices, batch.is_shortened)
            if not wanted:
                return self.next(replayed)
            if order is None:
                batch = replace(batch, layout=BatchLayout((len(wanted),)), reads_own_samples=True)
                return GlobalBatch(replayed.fetch(wanted), batch)
            if order == tuple(range(len(all_indices))):
                order = None

        batch = replace(batch, layout=BatchLayout(tuple(sizes), order), rng_digest=first_facts.rng_state.digest)
        batch = _counted_for_training(replayed, batch) if replayed.trained else replace(batch, reads_own_samples=False)
        if (joined := _joined(replayed, pieces, samples, all_indices, batch.layout)) is None:
            joined, batch = Joined(pieces[0], is_exact=False), replace(batch, layout=BatchLayout())
        with private_dispatcher.unobserved():
            batch = replace(batch, layout=joined.layout or batch.layout, is_padded=is_padded(pieces, joined.value))
        value = moved_to_gpu(joined.value, first_facts.on_gpu)
        first_facts.rng_state.restore()
        return GlobalBatch(value, batch, joined.is_exact)

    def _is_beside_main(self, replayed: ReplayedPass) -> bool:
        """Return whether another loader has given a batch to the coming backward pass."""
        main, *moment = self._main
        return main is not None and main is not replayed and moment == [self._state.step, self._state.backwards]

    def _side_batch(self, replayed: ReplayedPass, events: list[Event]) -> GlobalBatch:
        """Return a batch that all ranks add to their different ones, such as noise or a memory bank.

        If it is as large as each rank's own and grows with that, it is repeated, so that each sample meets the row that
        it met on its rank. The layout stays the main batch's.
        """
        batch, facts, (piece, samples) = self._state.batch, events[0].facts, events[0].value
        sizes, size = batch.layout.sizes, _size(piece, facts.indices, samples)
        asked = getattr(replayed.batch_sampler, "batch_size", size)
        joined = None
        if set(sizes) == {size} and (asked > size or batch.is_enlarged):
            indices = (facts.indices or []) * len(sizes) if replayed.shares_dataset else []
            joined = _joined(replayed, [piece] * len(sizes), [samples] * len(sizes), indices, batch.layout)
        # A script that is not given the global batch size does not show whether this batch would grow with it.
        is_exact = (joined.is_exact if joined else asked == size) and not (batch.is_enlarged and asked == size)
        value = moved_to_gpu(joined.value if joined else piece, facts.on_gpu)
        facts.rng_state.restore()
        replayed.is_side = True
        return GlobalBatch(
            value, replace(batch, rng_digest=facts.rng_state.digest, position=replayed.batches), is_exact
        )

    def count_unread(self, replayed: ReplayedPass, load: Callable[[], Any]) -> None:
        """Set ``unread`` if, after the first whole training pass, one device's loader has many more samples than the
        ranks read.
        """
        state, total = self._state, self._total(list(replayed.facts.values()))
        has_stopped = replayed.ended == replayed.facts.keys() and not replayed.is_cut
        is_whole = has_stopped if total is None else replayed.batches == total
        if self._has_counted or replayed.is_side or not (is_whole and replayed.trained and state.tape.world > 1):
            return
        self._has_counted, available = True, length_of(getattr(replayed.batch_sampler, "sampler", None)) or 0
        if isinstance(replayed.loader.dataset, IterableDataset):
            rng_state = HostRngState()
            with suppress(Exception):  # the script would not have met it
                while available < 2 * state.tape.world * replayed.samples and (size := rows_in(load())):
                    available += size
            rng_state.restore()
        # Whole batches, and equally many for each rank, cost a few.
        if (unread := available - replayed.samples) >= max(replayed.usual_size, tolerances.UNREAD_SHARE * available):
            place: Any = self._datasets.name(replayed.loader)[0]
            self.unread = UnreadSamples(state.step, unread, available, place[0], of_loader=True)

    def _to_evaluate(
        self, replayed: ReplayedPass, rank_indices: list[Any], is_shortened: bool
    ) -> tuple[list[Any], tuple[int, ...] | None]:
        """Return the indices of the next batch to evaluate, and their places among the ranks' if all are there.

        One device evaluates each sample once: without those that pad the shards, and with those that no rank read.
        """
        samples = len(replayed.loader.dataset)  # type: ignore[arg-type]
        is_endless = length_of(replayed.sampler) is None  # one iterator then serves each evaluation
        if is_endless and replayed.read_by_ranks.issuperset(rank_indices):
            replayed.read_by_ranks, replayed.read_by_reference = set(), set()
        if replayed.all_own_indices is None:
            replayed.all_own_indices = list(islice(replayed.own_indices, samples if is_endless else samples + 1))
            replayed.is_in_order = replayed.all_own_indices == list(range(samples))
        new = (
            rank_indices
            if len(replayed.facts) == 1
            else [index for index in dict.fromkeys(rank_indices) if index not in replayed.read_by_ranks]
        )
        replayed.read_by_ranks.update(rank_indices)
        if replayed.is_in_order and len(replayed.facts) > 1:  # the script may rely on that
            start = len(replayed.read_by_reference)
            new = sorted(new) if is_shortened else replayed.all_own_indices[start : start + len(new)]
        if (
            replayed.batches == self._total(list(replayed.facts.values()))
            and len(set(replayed.all_own_indices)) == samples
        ):
            read = {*replayed.read_by_reference, *new}
            new = new + [index for index in replayed.all_own_indices if index not in read]
        replayed.read_by_reference.update(new)
        places = {index: place for place, index in reversed(list(enumerate(rank_indices)))}
        return new, (tuple(places[index] for index in new) if places.keys() >= set(new) else None)


def _size(piece: Any, indices: list[Any] | None, samples: Samples | None) -> int:
    """Return the number of samples in a rank's batch."""
    return samples.size if samples else len(indices) if indices else rows_in(piece)


def _joined(
    replayed: ReplayedPass, pieces: list[Any], samples: list[Any], indices: list[Any], layout: BatchLayout
) -> Joined | None:
    """Return one batch of the ranks', or None if their shapes do not fit together.

    It is collated from their ``samples``, or failing those from the samples at their ``indices``. What torch has
    stacked is concatenated.
    """
    if len(pieces) == 1 and layout.order is None:
        return Joined(pieces[0])
    is_custom = has_custom_collate(replayed.loader)
    with suppress(Exception):  # of the script's function, which may insist on a batch size
        if is_custom and all(samples):
            return collating.collated(collating.from_samples(replayed.loader.collate_fn, samples), pieces, layout)
        if is_custom and indices:
            return collating.collated(lambda rows: replayed.fetch([indices[row] for row in rows]), pieces, layout)
    with suppress(*_SHAPE_ERRORS), private_dispatcher.unobserved():
        whole = concatenated(pieces, layout)
        return whole._replace(is_exact=False) if is_custom and replayed.loader.batch_sampler is not None else whole
    return None


def _counted_for_training(replayed: ReplayedPass, batch: BatchState) -> BatchState:
    """Count this batch in its pass, and return its state with the progress through the epoch."""
    size = sum(batch.layout.sizes)
    replayed.usual_size = max(replayed.usual_size, size)
    replayed.samples += size
    return replace(
        batch,
        from_loader=True,
        is_short=batch.is_short or size < replayed.usual_size,
        is_enlarged=batch.is_enlarged or 0 < getattr(replayed.batch_sampler, "batch_size", 0) < size,
        position=replayed.batches,
        samples=replayed.samples,
        epoch=batch.epoch + 1 if replayed.batches == 1 else batch.epoch,
    )
