"""Gives the reference's loaders the ranks' batches, joined into global ones."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from dpaudit.compare.events.loader_facts import Datasets, PassFacts, listed
from dpaudit.compare.events.rng import HostRandomness
from dpaudit.compare.events.tape import Event
from dpaudit.compare.evidence import UnreadSamples
from dpaudit.compare.reference import rank_groups, row_order
from dpaudit.compare.reference.joining import merged, moved_to_gpu, rows_in, with_guessed_padding
from dpaudit.compare.reference.replay_state import Feed
from dpaudit.compare.reference.row_order import Rows
from dpaudit.core import numerics
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.observe.loaders import LoaderPass, length_of, nested_samplers

UNJOINABLE = "the ranks' batches have shapes that cannot be joined into one"
_MISFITS = RuntimeError, KeyError, IndexError, ValueError


@dataclass
class ReplayedPass:
    """The ranks' passes that stand for one of the reference's."""

    loader: DataLoader[Any]
    sampler: Any
    facts: dict[int, PassFacts]  # by rank
    own: Iterator[Any]  # the indices that the reference would have read
    ended: set[int] = field(default_factory=set)
    is_cut: bool = False  # a rank left its loop before the end
    samples: int = 0
    whole: list[Any] | None = None  # all of them, in an evaluation
    is_in_order: bool = False
    theirs: set[Any] = field(default_factory=set)  # the indices that the ranks have read
    seen: set[Any] = field(default_factory=set)  # and the reference
    batches: int = 0
    usual: int = 0
    repeatable: bool = True  # loading the same indices again gives the same batch

    @property
    def trained(self) -> bool:
        return any(facts.trained for facts in self.facts.values())

    @property
    def batching(self) -> Any:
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


class Batches:
    def __init__(self, feed: Feed, datasets: Datasets) -> None:
        self._feed, self._datasets = feed, datasets
        self._has_counted = False
        self.unread: UnreadSamples | None = None
        self._passes: weakref.WeakKeyDictionary[LoaderPass, ReplayedPass | None] = weakref.WeakKeyDictionary()
        self._lengths: weakref.WeakKeyDictionary[DataLoader[Any], int | None] = weakref.WeakKeyDictionary()

    def _total(self, passes: Sequence[PassFacts]) -> int | None:
        lengths = [facts.length for facts in passes if facts.length is not None]
        is_dealt = self._feed.deals and any(facts.trained for facts in passes)
        return (sum if is_dealt else max)(lengths) if lengths else None

    def length(self, loader: DataLoader[Any], own: int) -> int:
        """How many global batches the ranks make of this loader's dataset."""
        feed, name = self._feed, self._datasets.name(loader)
        known = self._lengths.get(loader)
        ranks = range(feed.tape.world)
        passes = [[event.facts for events in feed.tape.lasting("pass", rank) for event in events] for rank in ranks]
        asked = [event.facts for events in feed.tape.lasting("length", 0) for event in events]
        for way in (0, 1):
            firsts: list[Any] = [next((one for one in rank if one.dataset[way] == name[way]), None) for rank in passes]
            firsts = list(filter(None, firsts))
            if known is None and firsts and _is_left_alone(loader, firsts):
                return own
            if known is None and (total := self._total(firsts)) is not None:
                if total < own and (share := total * round(own / total) / own - 1) > 0:
                    feed.evidence.loose_length = max(feed.evidence.loose_length, share)
                known = self._lengths[loader] = total
        if known is None:
            return next((length for dataset, length in reversed(asked) if dataset[0] == name[0]), own)
        return known

    def replayed(self, loader_pass: LoaderPass) -> ReplayedPass | None:
        """None where no rank made such a pass."""
        if loader_pass not in self._passes and (loader := loader_pass.loader) is not None:
            self._passes[loader_pass] = None
            tape, name = self._feed.tape, self._datasets.name(loader)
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
        is_dealt = self._feed.deals and replayed.trained
        turn = replayed.batches % len(ranks) if is_dealt else 0
        events: list[Event] = []
        for rank in ranks[turn:] + ranks[:turn]:
            if rank not in replayed.ended and not (is_dealt and events):
                key = "batch", replayed.facts[rank].number
                event = self._feed.tape.find(key, rank, lambda _: True, ahead=True)
                if event is None or event.facts is None:
                    replayed.ended.add(rank)
                    replayed.is_cut |= event is None
                else:
                    events.append(event)
        return events

    def next(self, replayed: ReplayedPass) -> list[Any]:
        """The next global batch in a list, which is empty at the end."""
        feed = self._feed
        if not (events := self._next_events(replayed)):
            return []
        replayed.batches += 1
        feed.is_shortened = events[0].facts.is_shortened
        pieces, indices = [event.value[0] for event in events], [event.facts.indices for event in events]
        with private_dispatcher.unobserved():
            feed.groups = rank_groups.groups_of(events, pieces)
            kept = [at for at, event in enumerate(events) if event.rank in feed.groups]
            pieces, indices = [pieces[at] for at in kept], [indices[at] for at in kept]
            sizes = [len(own) if own else rows_in(piece) for own, piece in zip(indices, pieces, strict=True)]
        known = replayed.shares_dataset and all(indices) and (len(pieces) == 1 or indices[0] != indices[1])
        flat = [index for own in indices for index in own] if known else []
        order = None
        if known and replayed.trained:
            order = row_order.order_of(list(islice(replayed.own, len(flat))), flat) if len(pieces) > 1 else None
        elif known:
            own, order = self._to_evaluate(replayed, flat)
            if not own:
                return self.next(replayed)
            if order is None:
                feed.rows, feed.reads_its_own = Rows((len(own),)), True
                return [replayed.fetch(own)]
            order = None if order == tuple(range(len(flat))) else order
        feed.reads_its_own = feed.reads_its_own and replayed.trained
        feed.rows = Rows(tuple(sizes), order)
        if replayed.trained:
            replayed.usual = max(replayed.usual, sum(sizes))
            feed.is_loaded, feed.is_short = True, feed.is_short or sum(sizes) < replayed.usual
            feed.evidence.enlarged |= 0 < getattr(replayed.batching, "batch_size", 0) < sum(sizes)
            feed.position, feed.moment = replayed.batches, feed.moment + 1
            replayed.samples += sum(sizes)
            feed.epoch, feed.samples = feed.epoch + (replayed.batches == 1), replayed.samples
        batch = moved_to_gpu(self._joined(replayed, pieces, indices if known else None), events[0].facts.on_gpu)
        events[0].facts.randomness.restore()
        feed.token = events[0].facts.randomness.token
        return [batch]

    def count_unread(self, replayed: ReplayedPass, load: Callable[[], Any]) -> None:
        """After the first whole pass to train on: whether one device's own loader has many more samples."""
        feed, total = self._feed, self._total(list(replayed.facts.values()))
        has_stopped = replayed.ended == replayed.facts.keys() and not replayed.is_cut
        is_whole = has_stopped if total is None else replayed.batches == total
        if self._has_counted or not (is_whole and replayed.trained and feed.tape.world > 1):
            return
        self._has_counted, own = True, length_of(getattr(replayed.batching, "sampler", None)) or 0
        if isinstance(replayed.loader.dataset, IterableDataset):
            randomness = HostRandomness()
            with suppress(Exception):  # the script would not have met it
                while own < 2 * feed.tape.world * replayed.samples and (size := rows_in(load())):
                    own += size
            randomness.restore()
        # Whole batches, and equally many for each rank, cost a few.
        if (unread := own - replayed.samples) >= max(replayed.usual, own / 4):
            place: Any = self._datasets.name(replayed.loader)[0]
            self.unread = UnreadSamples(feed.step, unread, own, place[0], of_loader=True)

    def _to_evaluate(self, replayed: ReplayedPass, flat: list[Any]) -> tuple[list[Any], tuple[int, ...] | None]:
        """The indices of the next batch, and their places in the ranks' if all are there.

        One device evaluates each sample once: without those that pad the shards, and with those that no rank read.
        """
        samples = len(replayed.loader.dataset)  # type: ignore[arg-type]
        if replayed.whole is None:
            replayed.whole = list(islice(replayed.own, samples + 1))
            replayed.is_in_order = replayed.whole == list(range(samples))
        new = flat if len(replayed.facts) == 1 else [at for at in dict.fromkeys(flat) if at not in replayed.theirs]
        replayed.theirs.update(flat)
        if replayed.is_in_order and len(replayed.facts) > 1:  # the script may rely on that
            start = len(replayed.seen)
            new = sorted(new) if self._feed.is_shortened else replayed.whole[start : start + len(new)]
        if replayed.batches == self._total(list(replayed.facts.values())) and len(set(replayed.whole)) == samples:
            read = {*replayed.seen, *new}
            new = new + [index for index in replayed.whole if index not in read]
        replayed.seen.update(new)
        places = {index: at for at, index in reversed(list(enumerate(flat)))}
        return new, tuple(places[index] for index in new) if places.keys() >= set(new) else None

    def _joined(self, replayed: ReplayedPass, pieces: list[Any], indices: list[Any] | None) -> Any:
        layout = self._feed.rows
        if len(pieces) == 1 and layout.order is None:
            return pieces[0]
        whole = None
        if indices and replayed.loader.collate_fn is not default_collate:
            # Only the script's own function knows how to pad and to number the samples of a larger batch.
            flat = [index for own in indices for index in own]
            whole = replayed.fetch([flat[at] for at in layout.order or range(len(flat))])
            replayed.repeatable = replayed.repeatable and all(
                numerics.same_values(replayed.fetch(own), piece, 0) for own, piece in zip(indices, pieces, strict=True)
            )
            if replayed.repeatable:
                return whole
        with private_dispatcher.unobserved():
            with suppress(*_MISFITS):
                return merged(pieces, whole, layout)
            self._feed.unequal = UNJOINABLE  # the step then counts only if it agrees
            self._feed.evaluates_by_chance |= not replayed.trained
            with suppress(*_MISFITS):
                return merged(pieces, with_guessed_padding(pieces), layout)
        self._feed.rows = Rows()
        return pieces[0] if whole is None else whole
