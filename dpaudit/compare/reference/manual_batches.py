"""Gives the reference the ranks' batches where no DataLoader made them: as they enter a model, and their targets in the
loss.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from dpaudit.compare.events.batch_data import data_key, sample_digests
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.rng import HostRngState
from dpaudit.compare.events.tape import Event
from dpaudit.compare.evidence import UnreadSamples
from dpaudit.compare.reference import rank_groups, row_order
from dpaudit.compare.reference.replay_state import BatchState, ReplayState
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.report.records import Location

MOST_SAMPLES = 100_000  # that are remembered, to tell which of them no rank read


class Replacement(NamedTuple):
    """What ``ManualBatches.replace`` did."""

    state: BatchState
    is_replaced: bool = False
    is_exact: bool = True  # False if a tensor kept its values because the ranks' shapes did not fit together


class ManualBatches:
    """Overwrites the data that the script has drawn by hand, and counts the samples that no rank reads."""

    def __init__(self, state: ReplayState) -> None:
        self._state = state
        self._replacing: bool | None = None  # decided by the first use of each batch
        self._has_the_samples = False  # known, though what enters the model is not what enters the ranks'
        self._agreed = False  # the script drew the first batch alike in both runs
        self._unread: dict[int, int] = {}  # samples that the reference drew and no rank yet, each with its step
        self._read_by_ranks: set[int] = set()
        self._drawn = 0
        self._place: Location | None = None

    def backward(self) -> None:
        """Note that the next data belongs to a new batch."""
        self._replacing = None

    def replace(self, operation: str, data: Sequence[Tensor], beside: Tensor | None) -> Replacement:
        """Overwrite ``data`` with the ranks' concatenated tensors, unless the reference has the same samples already.

        ``beside`` is the result that the data is combined with, as a target is; it is None for a model's input.
        """
        batch = self._state.batch
        if not (events := self._state.take(data_key(operation, data))):
            return Replacement(batch)
        is_new_batch = not batch.from_loader and self._replacing is None
        with private_dispatcher.unobserved():
            if is_new_batch:
                batch = replace(batch, groups=rank_groups.groups_of(events, [event.value for event in events]))
            if len(batch.groups) > 1 or self._state.is_same_batch:
                copies = {rank for ranks in batch.groups.values() for rank in ranks[1:]}
                events = [event for event in events if event.rank not in copies] or events
            if not any(wanted := self._wanted(data, events)):
                return Replacement(batch)
            pieces = list(zip(*(event.value for event in events), strict=True))
            if is_new_batch:
                layout = self._layout_if_same(data, pieces)
                has_one_ranks_size = layout is None and len(pieces[0]) > 1 and data[0].shape == pieces[0][0].shape
                batch = replace(
                    batch, layout=layout or _rank_by_rank(pieces), is_enlarged=batch.is_enlarged or has_one_ranks_size
                )
                self._replacing = layout is None and not self._has_the_samples
                if not self._replacing:
                    return Replacement(batch)
            values = [
                (tensor, _joined(tensor, parts, beside, batch.layout))
                for tensor, parts in compress(zip(data, pieces, strict=True), wanted)
            ]
        for tensor, value in values:
            if value is not None and value is not tensor:
                overwrite(tensor, value)
        return Replacement(batch, is_replaced=True, is_exact=all(value is not None for _, value in values))

    def keep_own_samples(self) -> None:
        """Replace no more batches: the reference has been shown to read the ranks' samples by itself."""
        self._has_the_samples = True

    def _wanted(self, data: Sequence[Tensor], events: Sequence[Event]) -> list[bool]:
        """Return, for each tensor, whether it may be replaced."""
        batch = self._state.batch
        if not batch.from_loader:
            return [self._replacing is not False for _ in data]
        if any(event.facts.rng_digest not in (None, HostRngState().digest) for event in events):
            return [True for _ in data]  # the ranks have changed the loader's batch by other random numbers
        # Otherwise only what the script made with the batch size of one rank.
        lengths = [tuple(event.facts.shapes[position][0] for event in events) for position in range(len(data))]
        return [
            len(tensor) == sizes[0] < sum(sizes) and sizes == batch.layout.sizes
            for tensor, sizes in zip(data, lengths, strict=True)
        ]

    def _layout_if_same(self, data: Sequence[Tensor], pieces: Sequence[Sequence[Tensor]]) -> BatchLayout | None:
        """Return the order of the rows if the reference drew the ranks' samples by itself, or else None."""
        orders: list[BatchLayout | None] = []
        for tensor, parts in zip(data, pieces, strict=True):
            if row_order.all_equal([tensor.cpu(), *parts]):
                ours = theirs = sample_digests(tensor)
                orders.append(BatchLayout())
            else:
                axis = row_order.batch_axis([part.shape for part in parts], tensor.shape, BatchLayout()) or 0
                ours, theirs = (
                    sample_digests(tensor, axis),
                    [sample for part in parts for sample in sample_digests(part, axis)],
                )
                order = row_order.order_of(ours, theirs)
                orders.append(None if order is None else BatchLayout(tuple(part.shape[axis] for part in parts), order))
            if tensor is data[0]:
                self._count(ours, theirs, is_equal=orders[0] is not None)
        if None in orders:
            return None
        return next((layout for layout in orders if layout and layout.sizes), _rank_by_rank(pieces))

    def _count(self, ours: list[int], theirs: list[int], is_equal: bool) -> None:
        """Note which samples the reference and the ranks have read, as long as they began with the same ones."""
        if self._state.step == 1:
            self._agreed = is_equal and (self._agreed or not self._drawn)
        if self._drawn < MOST_SAMPLES and (self._agreed or self._state.step == 1):
            self._drawn += len(ours)
            self._place = self._place or here()
            self._read_by_ranks.update(theirs)
            for sample in theirs:
                self._unread.pop(sample, None)
            self._unread |= {
                s: self._state.step for s in ours if s not in self._read_by_ranks and s not in self._unread
            }

    def unread(self) -> UnreadSamples | None:
        """Return the samples that only the reference read, if the runs began alike.

        Those of the last two steps are left out, since a rank might still have read them.
        """
        steps = [step for step in self._unread.values() if step < self._state.step - 2]
        return UnreadSamples(min(steps), len(steps), self._drawn, self._place) if self._agreed and steps else None


def _rank_by_rank(pieces: Sequence[Sequence[Tensor]]) -> BatchLayout:
    return BatchLayout(tuple(map(len, pieces[0])))


def _joined(tensor: Tensor, parts: Sequence[Tensor], beside: Tensor | None, layout: BatchLayout) -> Tensor | None:
    """Return the ranks' parts as one tensor; ``tensor`` itself if it is no batch; None if the parts do not fit."""
    shapes = [part.shape for part in parts]
    if len(parts) == 1:
        return parts[0]
    if (axis := row_order.batch_axis(shapes, tensor.shape, layout)) is None:
        has_room = beside is None or beside.shape[:1] == (sum(map(len, parts)),)
        # Equal on all ranks, it is a target only if it could not be a weight for each class.
        is_table = beside is None or (tensor.is_floating_point() and tensor.shape == beside.shape[1:])
        if not has_room or (is_table and row_order.all_equal(parts)):
            return tensor
        if len({shape[1:] for shape in shapes}) > 1:
            return None
    places = row_order.best_positions([shape[axis or 0] for shape in shapes], layout, (), None)
    return row_order.joined(parts, axis or 0, places, None if axis is None else tensor)


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Give the script's own tensor object this value, so that all later uses see it.

    What it was a view of stays as it is.
    """
    fresh = tensor.new_empty(value.shape)  # in sight of virtual GPUs
    with private_dispatcher.unobserved():
        fresh.copy_(value)
    tensor.data = fresh
