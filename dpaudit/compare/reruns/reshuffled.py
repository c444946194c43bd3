"""The reshuffle's later runs. Each rank follows the original's tape with other samples, and compares its results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpaudit.compare.checks import differences
from dpaudit.compare.events import weights
from dpaudit.compare.events.batch_data import data_key
from dpaudit.compare.events.callbacks import MODEL
from dpaudit.compare.events.tape import Event, Reader, TapeEnded
from dpaudit.compare.folder import Folder
from dpaudit.compare.reference import last_writer, rank_groups, row_order
from dpaudit.compare.reference.joining import moved_to_gpu, rows_in
from dpaudit.compare.reference.manual_batches import overwrite
from dpaudit.compare.rerun_evidence import Division, RerunStep
from dpaudit.compare.reruns import dealing
from dpaudit.compare.reruns.rerun import Rerun
from dpaudit.core import trees
from dpaudit.core.imports import patched_on_import
from dpaudit.core.paths import root
from dpaudit.core.session import Session
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.observe.loaders import LoaderPass

__tracebackhide__ = True


class _Deal(NamedTuple):
    """How one global batch is divided anew. Ranks that share a batch are one group, which its first rank stands for."""

    firsts: list[int]
    sizes: list[int]
    group: int  # this rank's
    hands: dealing.Hands


class Reshuffled(Rerun):
    """Repeats the original's steps from its weights, with the samples in other places."""

    def __init__(self, folder: Folder, division: Division, is_pipelined: bool, session: Session) -> None:
        super().__init__(folder, division, session)
        self._tape, self._is_pipelined = Reader(folder, keeps_files=True), is_pipelined
        self._trained: weights.Tensors = {}
        self._open_step: RerunStep | None = None
        self._usual_size = 0  # of a global batch
        self._by_hand: _Deal | None = None  # of the batch that has entered a model since the last backward
        self._is_new_batch = True

        # Of the current window.
        self._backwards = 0
        self._dropped = 0  # of those, the ones that an overflow has made void
        self._moved: list[int] = []  # the sizes of the global batches that were divided anew
        self._is_exact = True
        self._prefetched: list[int] = []  # the same for the window before, whose last batch may be used only now
        self._was_exact = True

    def on_error(self, error: Exception) -> None:
        if isinstance(error, TapeEnded):
            self.save()
        else:
            super().on_error(error)

    def _of_this_rank(self, events: Sequence[Event]) -> Event | None:
        return next((event for event in events if event.rank == self.membership()[0]), None)

    def _take_value(self, key: Any) -> Any:
        """Use up this rank's next event of this key, and return its value, or None."""
        event = self._of_this_rank(self._tape.take(key))
        return event and event.value

    def on_model_found(self, name: str) -> None:
        weights.write(weights.read(self.models.tensors(name)), self._take_value(("model", name)) or {})

    # Batches.

    def _deal(self, events: Sequence[Event], pieces: Sequence[Any], sizes: Sequence[int]) -> _Deal | None:
        """Return how to divide these ranks' batches anew, or None if that would show nothing."""
        with private_dispatcher.unobserved():
            groups = rank_groups.groups_of(events, pieces)
        rank, world_size = self.membership()
        if len(groups) == 1 and world_size > 1 and not self._is_pipelined:
            return None
        sizes = [size for event, size in zip(events, sizes, strict=True) if event.rank in groups]
        if not all(sizes) or (hands := dealing.hands(sizes, self.division)) is None:
            return None
        return _Deal(list(groups), sizes, [rank in ranks for ranks in groups.values()].index(True), hands)

    def batch_to_use(self, loader_pass: LoaderPass, loader: DataLoader[Any], loaded: Any) -> Any:
        """Return this rank's new part of the original's global batch."""
        events = self._tape.take(("batch", self.datasets.name(loader)))
        if (event := self._of_this_rank(events)) is None:
            self._is_exact = False
            return loaded
        original, _, gpu_paths = event.value
        dealt = self._dealt(loader, events) if event.facts.trained else None
        return moved_to_gpu(dealt.batch if dealt else original, gpu_paths)

    def _dealt(self, loader: DataLoader[Any], events: Sequence[Event]) -> dealing.Dealt | None:
        """Return this rank's new batch: collated from the samples if that is repeatable, and else of moved rows."""
        pieces, samples, _ = zip(*(event.value for event in events), strict=True)
        sizes = [kept.size if kept else rows_in(piece) for piece, kept in zip(pieces, samples, strict=True)]
        if (deal := self._deal(events, pieces, sizes)) is None:
            return None
        distinct = [position for position, event in enumerate(events) if event.rank in deal.firsts]
        group_pieces, group_samples = [pieces[i] for i in distinct], [samples[i] for i in distinct]
        dealt: dealing.Dealt | None
        if all(samples) and (
            batches := dealing.collated_anew(loader.collate_fn, group_samples, group_pieces, deal.hands)
        ):
            dealt = dealing.Dealt(batches[deal.group])
        else:
            with private_dispatcher.unobserved():
                dealt = dealing.with_moved_rows(group_pieces, deal.sizes, deal.group, deal.hands[deal.group])
        if dealt:
            self._moved.append(sum(deal.sizes))
            self._is_exact &= dealt.is_exact
        return dealt

    def on_data_used(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        """Move the rows of data that no DataLoader gave, as it enters a model or meets its output."""
        if not self.feeds_by_hand or not self._of_this_rank(events := self._tape.take(data_key(operation, data))):
            return
        recorded = {event.rank: event.value for event in events}
        if self._is_new_batch and operation == MODEL:
            pieces = list(recorded.values())
            self._is_new_batch, self._by_hand = False, self._deal(events, pieces, [len(piece[0]) for piece in pieces])
        deal = self._by_hand if self._by_hand and recorded.keys() >= set(self._by_hand.firsts) else None
        has_moved = False
        for position, tensor in enumerate(data):
            value = recorded[self.membership()[0]][position]
            if deal:
                with private_dispatcher.unobserved():
                    parts = [recorded[first][position] for first in deal.firsts]
                    is_table = len(parts) > 1 and row_order.all_equal(parts)
                    rows = None if is_table else dealing.moved_rows(parts, deal.sizes, deal.hands[deal.group])
                value, has_moved = (value, has_moved) if rows is None else (rows, True)
            overwrite(tensor, value)
        if deal and has_moved and len(self._moved) == self._backwards:
            self._moved.append(sum(deal.sizes))
            self._is_exact &= len(deal.firsts) == 1  # a rank may have counted or gathered something from its old rows

    def _dealing_to_pipeline(self, original: Any) -> Any:
        """Wrap a pipeline schedule's ``step``, so that a batch made by hand is cut into other micro-batches."""

        def step(schedule: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.has_loader and self.start():
                with self.working():
                    size = rows_in([args, kwargs])
                    if size and (hands := dealing.hands([size], self.division)):
                        args, kwargs = trees.mapped((args, kwargs), root(), lambda _, node: _rows(node, hands[0]))
                        self._moved.append(size)
            return original(schedule, *args, **kwargs)

        return step

    # Steps.

    def on_operation(self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any) -> None:
        if written:
            last_writer.written(written[0], operation, self.step)

    def after_backward(self) -> None:
        super().after_backward()
        self._backwards += 1
        self._is_new_batch, self._by_hand = True, None

    def before_unscale(self, gradients: weights.Tensors) -> None:
        super().before_unscale(gradients)
        if self.has_overflowed:
            self._dropped = self._backwards

    def before_step(self, optimizer: Optimizer) -> None:
        self._trained, buffers = self.models.trained(optimizer, self.models.tensors()), self.buffers()
        if (recorded := self._take_value("step")) is None:
            raise TapeEnded
        gradient = differences.difference(recorded[0], weights.gradients(self._trained), self.rounding)
        values = weights.read(buffers)
        changes = {
            name: differences.difference({name: recorded[1][name]}, {name: value}, self.rounding)
            for name, value in values.items()
            if name in recorded[1]
        }
        changed = tuple(name for name, change in changes.items() if change.names)
        weights.write(values, recorded[1])

        moved = self._moved or self._prefetched[-1:]
        self._usual_size = max([self._usual_size, *moved])
        window = next(window for window in self._tape.windows if window.rank == self.membership()[0])
        self._open_step = RerunStep(
            loss=self.facts.loss,
            gradient_norm=gradient.totals.one_device,
            samples=sum(moved[: max(self._backwards, 1)][self._dropped - self._backwards :]),
            parameters=tuple(self._trained),
            backward_at=self.facts.backward_at,
            results=self.take_results(),
            is_moved=bool(moved),
            is_exact=self._is_exact and self._was_exact and window.backwards == self._backwards,
            is_short=any(size < self._usual_size for size in moved),
            gradients=tuple(gradient.names),
            norms=gradient.norms,
            gradient_gap=gradient.whole,
            is_slight=differences.is_slight(gradient, self.rounding),
            buffers=changed,
            buffer_gap=max((change.whole for change in changes.values()), default=0.0),
            buffer_at=last_writer.place(buffers[changed[0]]) if changed else None,
        )

    def after_step(self, optimizer: Optimizer) -> None:
        assert self._open_step is not None
        weights.write(weights.read(self._trained), self._take_value("weights"))
        if self.facts.reduction_in_step and self._open_step.gradients:  # they were this rank's own, and had to differ
            self._open_step = replace(self._open_step, is_exact=False)
        self.steps.append(self._open_step)
        self._prefetched, self._was_exact = self._moved, self._is_exact
        self._trained, self._backwards, self._dropped, self._moved, self._is_exact = {}, 0, 0, [], True
        self._tape.advance()
        self.save()

    @contextmanager
    def running(self) -> Iterator[None]:
        schedules = "PipelineScheduleSingle", "PipelineScheduleMulti"
        rows = (
            ("torch.distributed.pipelining.schedules", f"{name}.step", self._dealing_to_pipeline) for name in schedules
        )
        with super().running(), patched_on_import(rows):
            yield


def _rows(node: Any, hand: Sequence[int]) -> Any:
    """Return these rows of a tensor that has one for each sample, and anything else as it is."""
    return node[list(hand)] if isinstance(node, Tensor) and node.shape[:1] == (len(hand),) else node
