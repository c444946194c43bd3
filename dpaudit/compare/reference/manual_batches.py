"""Batches that no loader gave: they are replaced where they meet the model, and so are their targets."""

from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from dpaudit.compare.events.batch_data import data_key, sample_digests
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.rng import HostRandomness
from dpaudit.compare.evidence import UnreadSamples
from dpaudit.compare.reference import rank_groups, row_order
from dpaudit.compare.reference.replay_state import Feed
from dpaudit.compare.reference.row_order import Rows
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.report.records import Location

MOST_SAMPLES = 100_000  # that are remembered, to tell which of them no rank read
OTHER_SAMPLES = "the ranks' samples could not be given to one device"


class Entries:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._replacing: bool | None = None  # decided by the first entry of each batch
        self.has_the_samples = False  # known, though what enters the model is not what enters the ranks'
        self._agreed = False  # the script drew the first batch alike in both runs
        self._own: dict[int, int] = {}  # samples that the reference drew and no rank yet, each with its step
        self._theirs: set[int] = set()
        self._drawn = 0
        self._place: Location | None = None

    def backward(self) -> None:
        self._replacing = None

    def replace(self, operation: str, data: Sequence[Tensor], beside: Tensor | None) -> bool:
        """Give ``data``, which meet ``beside`` or else enter a model, the ranks' values, unless our own will do."""
        feed = self._feed
        if not (events := feed.take(data_key(operation, data))):
            return False
        with private_dispatcher.unobserved():
            if not feed.is_loaded and self._replacing is None:
                feed.groups = rank_groups.groups_of(events, [event.value for event in events])
            if len(feed.groups) > 1:
                copies = {rank for ranks in feed.groups.values() for rank in ranks[1:]}
                events = [event for event in events if event.rank not in copies] or events
            wanted = [True] * len(data)
            if not feed.is_loaded:
                if self._replacing is False:
                    return False
            elif not any(event.facts.token not in (None, HostRandomness().token) for event in events):
                # Only what the script made by the batch size of one rank.
                lengths = [tuple(event.facts.shapes[at][0] for event in events) for at in range(len(data))]
                wanted = [len(t) == n[0] < sum(n) and n == feed.rows.sizes for t, n in zip(data, lengths, strict=True)]
                if not any(wanted):
                    return False
            pieces = list(zip(*(event.value for event in events), strict=True))
            if not feed.is_loaded and self._replacing is None:
                self._replacing = not (self._are_the_same(data, pieces) or self.has_the_samples)
                if not self._replacing:
                    return False
            values = [
                (t, self._joined(t, parts, beside)) for t, parts in compress(zip(data, pieces, strict=True), wanted)
            ]
        for tensor, value in values:
            if value is not tensor:
                _become(tensor, value)
        return True

    def _are_the_same(self, data: Sequence[Tensor], pieces: Sequence[Sequence[Tensor]]) -> bool:
        """Whether the script drew the ranks' samples by itself. It notes their order."""
        feed = self._feed
        orders: list[Rows | None] = []
        feed.rows = Rows(tuple(map(len, pieces[0])))
        for tensor, parts in zip(data, pieces, strict=True):
            if row_order.all_equal([tensor.cpu(), *parts]):
                own = theirs = sample_digests(tensor)
                orders.append(Rows())
            else:
                axis = row_order.batch_axis([part.shape for part in parts], tensor.shape, Rows()) or 0
                own, theirs = (
                    sample_digests(tensor, axis),
                    [sample for part in parts for sample in sample_digests(part, axis)],
                )
                order = row_order.order_of(own, theirs)
                orders.append(None if order is None else Rows(tuple(part.shape[axis] for part in parts), order))
            if tensor is data[0]:
                self._count(own, theirs, is_equal=orders[0] is not None)
        if None in orders:
            feed.evidence.enlarged |= len(pieces[0]) > 1 and data[0].shape == pieces[0][0].shape
            return False
        feed.rows = next((layout for layout in orders if layout and layout.sizes), feed.rows)
        return True

    def _count(self, own: list[int], theirs: list[int], is_equal: bool) -> None:
        if self._feed.step == 1:
            self._agreed = is_equal and (self._agreed or not self._drawn)
        if self._drawn < MOST_SAMPLES and (self._agreed or self._feed.step == 1):
            self._drawn += len(own)
            self._place = self._place or here()
            self._theirs.update(theirs)
            for sample in theirs:
                self._own.pop(sample, None)
            self._own |= {s: self._feed.step for s in own if s not in self._theirs and s not in self._own}

    def unread(self) -> UnreadSamples | None:
        """Readers that started alike and then parted. The last steps' samples might still have come."""
        steps = [step for step in self._own.values() if step < self._feed.step - 2]
        return UnreadSamples(min(steps), len(steps), self._drawn, self._place) if self._agreed and steps else None

    def _joined(self, tensor: Tensor, parts: Sequence[Tensor], beside: Tensor | None) -> Tensor:
        feed, shapes = self._feed, [part.shape for part in parts]
        if len(parts) == 1:
            return parts[0]
        if (axis := row_order.batch_axis(shapes, tensor.shape, feed.rows)) is None:
            has_room = beside is None or beside.shape[:1] == (sum(map(len, parts)),)
            # Equal on all ranks, it is a target only if it could not be a weight for each class.
            is_table = beside is None or (tensor.is_floating_point() and tensor.shape == beside.shape[1:])
            if not has_room or (is_table and row_order.all_equal(parts)):
                return tensor
            if len({shape[1:] for shape in shapes}) > 1:
                feed.unequal = OTHER_SAMPLES
                return tensor
        places = row_order.best_positions([shape[axis or 0] for shape in shapes], feed.rows, (), None)
        return row_order.joined(parts, axis or 0, places, None if axis is None else tensor)


def _become(tensor: Tensor, value: Tensor) -> None:
    """The script's own object gets the value, so that all later uses see it; what it was a view of stays as it is."""
    fresh = tensor.new_empty(value.shape)  # in sight of virtual GPUs
    with private_dispatcher.unobserved():
        fresh.copy_(value)
    tensor.data = fresh
