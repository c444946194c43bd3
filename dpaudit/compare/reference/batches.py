"""Gives the reference's loaders the ranks' batches, joined into global ones."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from dpaudit.compare.events.loader_facts import BatchFacts, Datasets, PassFacts, listed
from dpaudit.compare.events.rng import HostRngState
from dpaudit.compare.events.tape import Event
from dpaudit.compare.evidence import UnreadSamples
from dpaudit.compare.reference import rank_groups, row_order
from dpaudit.compare.reference.joining import merged, moved_to_gpu, rows_in, with_guessed_padding
from dpaudit.compare.reference.replay_state import BatchState, ReplayState
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.core import numerics, tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.observe.loaders import LoaderPass, length_of, nested_samplers

_SHAPE_ERRORS = RuntimeError, KeyError, IndexError, ValueError


@dataclass
class ReplayedPass:
    """The ranks' passes that stand for one of the reference's."""

    loader: DataLoader[Any]
    sampler: Any
    facts: dict[int, PassFacts]  # by rank
    own_indices: Iterator[Any]  # the indices that the reference would have read
    ended: set[int] = field(default_factory=set)  # the ranks that have no more batches
    is_cut: bool = False  # a rank left its loop before the end
    samples: int = 0
    all_own_indices: list[Any] | None = None  # in an evaluation
    is_in_order: bool = False  # those are 0, 1, 2, ...
    read_by_ranks: set[Any] = field(default_factory=set)  # indices
    read_by_reference: set[Any] = field(default_factory=set)
    batches: int = 0
    usual_size: int = 0  # of a global batch
    repeatable: bool = True  # loading the same indices again gives the same batch

    @property
    def trained(self) -> bool:
        return any(facts.trained for facts in self.facts.values())

    @property
    def batch_sampler(self) -> Any:
        """The sampler that cuts the batches, if one says to what size."""
        return next((one for one in nested_samplers(self.sampler) if getattr(one, "batch_size", 0)), None)

    @property
    def shares_dataset(self) -> bool:
        own = length_of(self.loader.dataset)
        return own is not None and all(facts.samples == own for facts in self.facts.values())

    @property
    def is_left_alone(self) -> bool:
        return _is_left_alone(self.loader, list(self.facts.values()))

    def fetch(self, indices: list[Any]) -> Any:
        dataset: Any = self.loader.dataset
        many = getattr(dataset, "__getitems__", None)
        return self.loader.collate_fn(many(indices) if many else [dataset[index] for index in indices])


def _is_left_alone(loader: DataLoader[Any], passes: Sequence[PassFacts]) -> bool:
    """An evaluation for which each rank has a dataset of its own: only the script knows the order of the whole."""
    own = length_of(loader.dataset)
    return not any(facts.trained for facts in passes) and any(facts.samples != own for facts in passes)


class GlobalBatch(NamedTuple):
    """A batch for the reference, and what there is to know of it."""

    value: Any
    state: BatchState
    is_exact: bool = True  # False if the ranks' shapes did not fit together


class Batches:
    def __init__(self, state: ReplayState, datasets: Datasets) -> None:
        self._state, self._datasets = state, datasets
        self._has_counted = False
        self.loose_length = 0.0  # the largest share by which a loader's length was rounded up
        self.unread: UnreadSamples | None = None
        self._passes: weakref.WeakKeyDictionary[LoaderPass, ReplayedPass | None] = weakref.WeakKeyDictionary()
        self._lengths: weakref.WeakKeyDictionary[DataLoader[Any], int | None] = weakref.WeakKeyDictionary()

    def _total(self, passes: Sequence[PassFacts]) -> int | None:
        lengths = [facts.length for facts in passes if facts.length is not None]
        is_in_turn = self._state.accumulates and any(facts.trained for facts in passes)
        return (sum if is_in_turn else max)(lengths) if lengths else None

    def length(self, loader: DataLoader[Any], own: int) -> int:
        """How many global batches the ranks make of this loader's dataset."""
        state, name = self._state, self._datasets.name(loader)
        known = self._lengths.get(loader)
        ranks = range(state.tape.world)
        passes = [[event.facts for events in state.tape.lasting("pass", rank) for event in events] for rank in ranks]
        asked = [event.facts for events in state.tape.lasting("length", 0) for event in events]
        for way in (0, 1):
            firsts: list[Any] = [next((one for one in rank if one.dataset[way] == name[way]), None) for rank in passes]
            firsts = list(filter(None, firsts))
            if known is None and firsts and _is_left_alone(loader, firsts):
                return own
            if known is None and (total := self._total(firsts)) is not None:
                if total < own and (share := total * round(own / total) / own - 1) > 0:
                    self.loose_length = max(self.loose_length, share)
                known = self._lengths[loader] = total
        if known is None:
            return next((length for dataset, length in reversed(asked) if dataset[0] == name[0]), own)
        return known

    def replayed(self, loader_pass: LoaderPass) -> ReplayedPass | None:
        """None where no rank made such a pass."""
        if loader_pass not in self._passes and (loader := loader_pass.loader) is not None:
            self._passes[loader_pass] = None
            tape, name = self._state.tape, self._datasets.name(loader)
            for way in (0, 1):
                found = [tape.find("pass", r, lambda p: p.dataset[way] == name[way]) for r in range(tape.world)]  # noqa: B023
                if facts := {event.rank: event.facts for event in found if event}:
                    own = (index for batch in loader_pass.sampler for index in listed(batch) or ())
                    replayed = self._passes[loader_pass] = ReplayedPass(loader, loader_pass.sampler, facts, own)
                    own_length = loader_pass.length
                    self._lengths[loader] = own_length if replayed.is_left_alone else self._total(list(facts.values()))
                    break
        return self._passes.get(loader_pass)

    def _next_events(self, replayed: ReplayedPass) -> list[Event]:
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
        pieces, indices = [event.value[0] for event in events], [event.facts.indices for event in events]
        with private_dispatcher.unobserved():
            groups = rank_groups.groups_of(events, pieces)
            distinct = [position for position, event in enumerate(events) if event.rank in groups]
            pieces, indices = [pieces[i] for i in distinct], [indices[i] for i in distinct]
            sizes = [len(read) if read else rows_in(piece) for read, piece in zip(indices, pieces, strict=True)]
        batch = replace(self._state.batch, groups=groups, is_shortened=first_facts.is_shortened)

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
        joined = self._joined(replayed, pieces, indices if has_indices else None, batch)
        value = moved_to_gpu(joined.value, first_facts.on_gpu)
        first_facts.rng_state.restore()
        return joined._replace(value=value)

    def count_unread(self, replayed: ReplayedPass, load: Callable[[], Any]) -> None:
        """After the first whole pass to train on: whether one device's own loader has many more samples."""
        state, total = self._state, self._total(list(replayed.facts.values()))
        has_stopped = replayed.ended == replayed.facts.keys() and not replayed.is_cut
        is_whole = has_stopped if total is None else replayed.batches == total
        if self._has_counted or not (is_whole and replayed.trained and state.tape.world > 1):
            return
        self._has_counted, own = True, length_of(getattr(replayed.batch_sampler, "sampler", None)) or 0
        if isinstance(replayed.loader.dataset, IterableDataset):
            randomness = HostRngState()
            with suppress(Exception):  # the script would not have met it
                while own < 2 * state.tape.world * replayed.samples and (size := rows_in(load())):
                    own += size
            randomness.restore()
        # Whole batches, and equally many for each rank, cost a few.
        if (unread := own - replayed.samples) >= max(replayed.usual_size, tolerances.UNREAD_SHARE * own):
            place: Any = self._datasets.name(replayed.loader)[0]
            self.unread = UnreadSamples(state.step, unread, own, place[0], of_loader=True)

    def _to_evaluate(
        self, replayed: ReplayedPass, flat: list[Any], is_shortened: bool
    ) -> tuple[list[Any], tuple[int, ...] | None]:
        """The indices of the next batch, and their places in the ranks' if all are there.

        One device evaluates each sample once: without those that pad the shards, and with those that no rank read.
        """
        samples = len(replayed.loader.dataset)  # type: ignore[arg-type]
        if replayed.all_own_indices is None:
            replayed.all_own_indices = list(islice(replayed.own_indices, samples + 1))
            replayed.is_in_order = replayed.all_own_indices == list(range(samples))
        new = (
            flat if len(replayed.facts) == 1 else [at for at in dict.fromkeys(flat) if at not in replayed.read_by_ranks]
        )
        replayed.read_by_ranks.update(flat)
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
        places = {index: at for at, index in reversed(list(enumerate(flat)))}
        return new, tuple(places[index] for index in new) if places.keys() >= set(new) else None

    def _joined(
        self, replayed: ReplayedPass, pieces: list[Any], indices: list[Any] | None, batch: BatchState
    ) -> GlobalBatch:
        """Make one batch of the ranks': collate their samples again if that is repeatable, and else concatenate."""
        layout = batch.layout
        if len(pieces) == 1 and layout.order is None:
            return GlobalBatch(pieces[0], batch)
        collated = None
        if indices and replayed.loader.collate_fn is not default_collate:
            # Only the script's own function knows how to pad and to number the samples of a larger batch.
            all_indices = list(chain.from_iterable(indices))
            collated = replayed.fetch([all_indices[row] for row in layout.order or range(len(all_indices))])
            replayed.repeatable = replayed.repeatable and all(
                numerics.same_values(replayed.fetch(read), piece, 0)
                for read, piece in zip(indices, pieces, strict=True)
            )
            if replayed.repeatable:
                return GlobalBatch(collated, batch)
        with private_dispatcher.unobserved():
            with suppress(*_SHAPE_ERRORS):
                return GlobalBatch(merged(pieces, collated, layout), batch)
            with suppress(*_SHAPE_ERRORS):  # the step then counts only if it agrees
                return GlobalBatch(merged(pieces, with_guessed_padding(pieces), layout), batch, is_exact=False)
        value = pieces[0] if collated is None else collated
        return GlobalBatch(value, replace(batch, layout=BatchLayout()), is_exact=False)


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
