"""Matches the ranks' tensors with the reference's where nothing declares them to be shards.

Those are parameters that the script cuts by hand (``cuts.py``), and an optimizer's shards of a flat copy of the weights
(``flat_shards.py``). Both come out as whole tensors under the parameters' names, so no check needs to know of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpaudit.compare.events import shards, weights
from dpaudit.compare.events.shards import SharedStorage, Spare
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.tape import Event
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.folder import KNOWN_TENSORS, Folder, KnownTensors
from dpaudit.compare.reference import cuts, flat_shards, fused_layers
from dpaudit.compare.reference.cuts import Cut
from dpaudit.compare.reference.flat_shards import FlatLayout
from dpaudit.core import trees
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.distributed.shards import by_kind
from dpaudit.report.records import WHOLE, TensorRecord


class _FlatCopy(NamedTuple):
    """One of an optimizer's tensors, on a group of ranks that have the same part of the model."""

    name: str
    group: Sequence[int]
    holders: Sequence[int]  # of its shards, in their order; the other ranks have copies of those
    layout: FlatLayout


class _Match(NamedTuple):
    """What an optimizer's loose tensors are in both runs, by their names."""

    ours: Mapping[str, FlatLayout]
    theirs: Sequence[_FlatCopy]
    cuts: Mapping[str, Cut]  # of those that are no copies of a model's weights


_NO_MATCH = _Match({}, (), {})


class UndeclaredShards:
    """Knows how each rank's tensors lie in the whole ones, and tells the ranks which of them it needs."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known = KnownTensors()
        self.cuts: dict[str, Cut] = {}
        self.repeated: list[str] = []  # the parameters whose parts all start with the same values
        self._blocks: dict[str, tuple[int, ...]] = {}  # of the fused layers whose cuts have yet to be corrected
        self._guessed: set[str] = set()  # the cuts that may turn out to be of such layers
        self._overwritten: dict[str, Tensor] = {}  # our initial weights, which a flat copy of them still has
        self._matches: WeakKeyDictionary[Optimizer, dict[tuple[int, ...], _Match]] = WeakKeyDictionary()
        self._match = _NO_MATCH  # of the open step
        self._left_to_others: set[str] = (
            set()
        )  # the parameters that later ranks train in that step, and rank 0 does not

    def _tell_ranks(self, **names: Any) -> None:
        known = self._known._replace(**{kind: getattr(self._known, kind) | new for kind, new in names.items()})
        if known != self._known:
            self._known = known
            self._folder.put(KNOWN_TENSORS, known)

    def joined(self, events: Sequence[Event], reference: Tensors) -> dict[str, Tensor]:
        """Return the ranks' tensors by name, each put together. One is left out if a rank's part of it is missing."""
        values: dict[int, dict[str, Any]] = {}
        for event in events:  # a rank may hold several stages of a pipeline
            values.setdefault(event.rank, {}).update(event.value)
        return self._joined(values, reference)

    def _joined(self, values: Mapping[int, dict[str, Any]], reference: Tensors) -> dict[str, Tensor]:
        with private_dispatcher.unobserved():
            for name, group, holders, layout in self._match.theirs:
                parts = {rank: _plain(values.get(rank, {}).pop(name, None)) for rank in group}
                if all(parts[rank] is not None for rank in holders):
                    pieces = layout.unpacked([parts[rank] for rank in holders])
                    for rank in group:
                        values.get(rank, {}).update(pieces)
            wholes = {}
            for name, cut in {**self.cuts, **self._match.cuts}.items():
                found = [_plain(tensors.pop(name)) for tensors in values.values() if name in tensors]
                if len(found) == len(cut.rows) and cut.fits(found):
                    wholes[name] = cut.joined(found)
        counted = (
            {
                name: _plain(value)
                for name, value in tensors.items()
                if not isinstance(value, Spare) or name in self._left_to_others
            }
            for tensors in values.values()
        )
        return shards.joined(counted, reference) | wholes

    # Parameters that are cut by hand.

    def initial_weights(self, events: Sequence[Event], tensors: Tensors, world: int) -> dict[str, Tensor] | None:
        """Return the ranks' values of a new model's tensors, or None if their parts do not make up the whole."""
        values = {event.rank: event.value for event in events}
        with private_dispatcher.unobserved():
            first = values.get(0, {}) if world > 1 else {}
            smaller = [
                name
                for name, tensor in tensors.items()
                if isinstance(first.get(name), Tensor) and first[name].numel() < tensor.numel()
            ]
            parameters = [name for name in smaller if isinstance(tensors[name], nn.Parameter)]
            # A buffer may be smaller because a rank's batch is. Weights come first, since biases are cut like them.
            for name in sorted(smaller if parameters else (), key=lambda name: -tensors[name].ndim):
                parts = [_plain(values[rank][name]) for rank in values if name in values[rank]]
                cut = self._cut(name, parts, tensors[name]) if len(parts) == world else None
                if cut and (cut.is_by_value or name in parameters):
                    self.cuts[name] = cut
                    self.repeated += [name] if cuts.is_repeated(cut, parts) else []
                    if not cut.is_by_value:
                        self._guessed.add(name)
                        fused_layers.watch(name, tensors[name], cut)
                elif name in parameters:
                    return None
            self._tell_ranks(cut=self.cuts.keys(), whole=tensors.keys() - self.cuts.keys())
            theirs = self._joined(values, tensors)
            for name, ours in _on_host(_trainable(tensors)).items():
                if name in theirs and ours.layout == torch.strided and not _are_equal(theirs[name], ours):
                    self._overwritten[name] = ours.clone()
        return theirs

    def _cut(self, name: str, parts: Sequence[Tensor], whole: Tensor) -> Cut | None:
        layer = name.rpartition(".")[0]
        known = sorted(self.cuts, key=lambda other: other.rpartition(".")[0] != layer)
        return cuts.find(parts, weights.on_host(whole), dict.fromkeys(self.cuts[other] for other in known))

    def finds_fused_layer(self, operands: Sequence[Tensor], result: Any) -> bool:
        """Return whether this operation shows a cut to be wrong, which ``correct_cuts`` will then put right."""
        found = fused_layers.blocks_in(operands, result) if self._guessed else {}
        new = {name: sizes for name, sizes in found.items() if name in self._guessed}
        new = {name: sizes for name, sizes in new.items() if cuts.in_blocks(self.cuts[name], sizes)}
        self._blocks = new | self._blocks
        return bool(new)

    def correct_cuts(self, tensors: Tensors) -> None:
        """Put the rows of the fused layers in their right order. Call it once no backward needs the old one."""
        for name, sizes in self._blocks.items():
            old = self.cuts[name]
            if name in tensors and (new := cuts.in_blocks(old, sizes)):
                self.cuts[name] = new
                with private_dispatcher.unobserved():
                    whole = new.joined([old.part(tensors[name], rank) for rank in range(len(old.rows))])
                weights.write(tensors, {name: whole})
        self._blocks, self._guessed = {}, set()

    def records(self, tensors: Tensors) -> tuple[TensorRecord, ...]:
        """Return the report's records of a model's parameters, or () if none is cut by hand."""
        parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        if not (some := next((self.cuts[name] for name in parameters if name in self.cuts), None)):
            return ()
        with private_dispatcher.unobserved():
            records = [
                _record(name, tensor, self.cuts.get(name), len(some.rows)) for name, tensor in parameters.items()
            ]
        return by_kind((record, None) for record in records)

    # An optimizer's flat shards.

    def open_step(
        self, optimizer: Optimizer, trained: Tensors, tensors: Tensors, events: Sequence[Event]
    ) -> Tensors | None:
        """Return the optimizer's parameters with flat copies taken apart, or None if the ranks' cannot be matched.

        ``events`` have the values of the ranks' loose tensors, which the reference's flat copies then take.
        """
        self._match, values = _NO_MATCH, {event.rank: event.value for event in events}
        with private_dispatcher.unobserved():
            first = values.get(0, {})
            if all(name in trained and trained[name].numel() == first[name].numel() for name in first):
                self._overwritten = {name: value for name, value in self._overwritten.items() if name not in trained}
                return trained
            matches, key = self._matches.setdefault(optimizer, {}), tuple(map(id, trained.values()))
            if key not in matches:
                taken = {
                    piece.name for match in matches.values() for copy in match.theirs for piece in copy.layout.pieces
                }
                free = {name: tensor for name, tensor in _trainable(tensors).items() if name not in taken}
                storages = {event.rank: event.facts for event in events}
                if (match := self._new_match(trained, tensors, free, values, storages)) is None:
                    return None
                matches[key] = match
            self._match = matches[key]
            parameters: dict[str, Tensor] = {}
            for name, tensor in trained.items():
                parameters |= _views(tensor, self._match.ours[name]) if name in self._match.ours else {name: tensor}
        copies = {name: view for name, view in parameters.items() if name not in trained}
        weights.write(copies, self._joined(values, copies))
        return parameters

    def _new_match(
        self,
        trained: Tensors,
        tensors: Tensors,
        free: Tensors,
        values: Mapping[int, Tensors],
        storages: Mapping[int, Sequence[SharedStorage]],
    ) -> _Match | None:
        """Return what each of the ranks' loose tensors is, given the parameters that are ``free`` to be in them."""
        ours: dict[str, FlatLayout] = {}
        theirs: list[_FlatCopy] = []
        loose_cuts: dict[str, Cut] = {}
        our_storages, candidates = shards.shared_storages(free), _on_host(free)
        is_each_cut = any(map(private_dtensor.is_sharded, free.values()))
        for name in values[0]:
            parts = {rank: loose[name] for rank, loose in values.items() if name in loose}
            our_copy = weights.on_host(trained[name]) if name in trained and name not in tensors else None
            if len(parts) < len(values):
                return None
            layout = None if our_copy is None else self._our_layout(our_copy, candidates, our_storages)
            wholes = {piece.name: candidates[piece.name] for piece in layout.pieces} if layout else candidates
            copies = self._their_copies(name, parts, wholes, storages, layout is not None, is_each_cut)
            if copies and (layout or our_copy is None):
                ours |= {name: layout} if layout else {}
                theirs += copies
                for piece in copies[0].layout.pieces:
                    del candidates[piece.name]
                    self._overwritten.pop(piece.name, None)
            elif our_copy is None:
                return None
            elif our_copy.shape != parts[0].shape:
                if not ((cut := cuts.find(list(parts.values()), our_copy)) and cut.is_by_value):
                    return None
                loose_cuts[name] = cut
        return _Match(ours, theirs, loose_cuts)

    def _our_layout(self, flat: Tensor, candidates: Tensors, storages: Sequence[SharedStorage]) -> FlatLayout | None:
        if not flat.is_contiguous():
            return None
        initial = {name: self._overwritten.get(name, value) for name, value in candidates.items()}
        return flat_shards.find([flat], initial, storages) or flat_shards.find([flat], candidates, storages)

    def _their_copies(
        self,
        name: str,
        parts: Mapping[int, Tensor],
        wholes: Tensors,
        storages: Mapping[int, Sequence[SharedStorage]],
        needs_all: bool,
        is_each_cut: bool,
    ) -> list[_FlatCopy]:
        """Return the layout of these shards in each group of ranks with the same part of the model; [] if one fails."""
        groups: dict[Any, list[int]] = {}
        for rank in parts:
            groups.setdefault(tuple(cut.rows[rank] for cut in self.cuts.values()), []).append(rank)
        copies = []
        for group in groups.values():
            local = {
                key: self.cuts[key].part(whole, group[0]) if key in self.cuts else whole
                for key, whole in wholes.items()
            }
            for holders in _possible_holders(group):
                layout = flat_shards.find(
                    [parts[rank] for rank in holders],
                    local,
                    storages[group[0]],
                    needs_all=needs_all,
                    may_be_in_sequence=not is_each_cut,
                )
                if layout:
                    copies.append(_FlatCopy(name, group, holders, layout))
                    break
            else:
                return []
        return copies

    @property
    def has_flat_shards(self) -> bool:
        """Whether the ranks' optimizer of the open step holds shards of a flat copy."""
        return bool(self._match.theirs)

    def as_whole(self, ranks: Sequence[StepFacts]) -> list[StepFacts]:
        """Return the ranks' facts of the open step, with the names of whole tensors."""
        pieces = {copy.name: [piece.name for piece in copy.layout.pieces] for copy in self._match.theirs}
        in_all = set(ranks[0].trained).intersection(*(facts.trained for facts in ranks))
        if not ranks[0].reduction_in_step:  # or else each rank's gradient is needed
            self._tell_ranks(trained_by_all=in_all.difference(pieces, self.cuts, self._match.cuts))
        self._left_to_others = {name for facts in ranks for name in facts.trained}.difference(ranks[0].trained)
        if not (pieces or self.cuts):
            return list(ranks)
        return [
            replace(
                facts,
                trained=tuple(whole for name in facts.trained for whole in pieces.get(name, [name])),
                norms={name: norm for name, norm in facts.norms.items() if name not in self.cuts},
                is_sharded=facts.is_sharded or bool(self.cuts),
            )
            for facts in ranks
        ]

    def close_step(self) -> None:
        """Forget the open step's optimizer, whose tensors' names the next may have too."""
        self._match, self._left_to_others = _NO_MATCH, set()


def _plain(value: Any) -> Any:
    return value.values if isinstance(value, Spare) else value


def _trainable(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}


def _on_host(tensors: Tensors) -> dict[str, Tensor]:
    return {name: weights.on_host(value) for name, value in weights.read(tensors).items()}


def _are_equal(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.dtype == ours.dtype and torch.equal(theirs, ours)


def _possible_holders(group: Sequence[int]) -> Iterator[Sequence[int]]:
    """Yield the ranks that may hold one copy of each shard: all, and then ever fewer, as under hybrid sharding."""
    for count in (count for count in range(len(group), 0, -1) if not len(group) % count):
        yield group[:count]
        if 1 < count < len(group):
            yield group[:: len(group) // count]


def _views(flat: Tensor, layout: FlatLayout) -> dict[str, Tensor]:
    """Return a view of the flat copy for each parameter in it, with a view of its gradient."""
    views = layout.unpacked([flat.detach()])
    if flat.grad is not None:
        for name, gradient in layout.unpacked([flat.grad]).items():
            views[name].grad = gradient
    return views


def _record(name: str, whole: Tensor, cut: Cut | None, ranks: int) -> TensorRecord:
    shape, dtype = tuple(whole.shape), trees.dtype_name(whole)
    if cut is None:
        return TensorRecord(name, shape, dtype, (shape,) * ranks, placement=WHOLE, offsets=((0,) * len(shape),) * ranks)

    def along_cut(value: int, others: tuple[int, ...]) -> tuple[int, ...]:
        return (*others[: cut.dim], value, *others[cut.dim + 1 :])

    chunks = tuple(along_cut(sum(size for _, size in rows), shape) for rows in cut.rows)
    blocks = max(sum(start is not None for start, _ in rows) for rows in cut.rows)
    placement = f"shard({cut.dim})" if blocks == 1 else f"shard({cut.dim}) in {blocks} blocks"
    starts = [next((start for start, _ in rows), None) if blocks == 1 else None for rows in cut.rows]
    offsets = tuple(None if start is None else along_cut(start, (0,) * len(shape)) for start in starts)
    return TensorRecord(name, shape, dtype, chunks, placement=placement, offsets=offsets)
