"""Matches an optimizer's loose tensors, which belong to no model, with the parameters that they are copies of.

``flat_shards.py`` finds the layout of each.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpaudit.compare.events import shards, weights
from dpaudit.compare.events.shards import SharedStorage
from dpaudit.compare.events.tape import Event
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.reference import cuts, flat_shards
from dpaudit.compare.reference.cuts import Cut
from dpaudit.compare.reference.flat_shards import FlatLayout
from dpaudit.core.torch_private import dtensor as private_dtensor


class FlatCopy(NamedTuple):
    """One of an optimizer's tensors, on a group of ranks that have the same part of the model."""

    name: str
    group: Sequence[int]
    holders: Sequence[int]  # of its shards, in their order; the other ranks have copies of those
    layout: FlatLayout


class Match(NamedTuple):
    """What an optimizer's loose tensors are in both runs, by their names."""

    ours: Mapping[str, FlatLayout]
    theirs: Sequence[FlatCopy]
    cuts: Mapping[str, Cut]  # of those that are no copies of a model's weights

    def taken_apart(self, trained: Tensors) -> dict[str, Tensor]:
        """Return the reference's trained tensors, with a view for each parameter in place of a flat copy."""
        parameters: dict[str, Tensor] = {}
        for name, tensor in trained.items():
            parameters |= _views(tensor, self.ours[name]) if name in self.ours else {name: tensor}
        return parameters


NO_MATCH = Match({}, (), {})


class FlatCopies:
    """Finds and keeps each optimizer's match. ``model_cuts`` are those of the parameters that are cut by hand."""

    def __init__(self, model_cuts: Mapping[str, Cut]) -> None:
        self._cuts = model_cuts
        self._overwritten: dict[str, Tensor] = {}  # our initial weights, which a flat copy of them still has
        self._matches: WeakKeyDictionary[Optimizer, dict[tuple[int, ...], Match]] = WeakKeyDictionary()

    def keep_initial_weights(self, tensors: Tensors, theirs: Tensors) -> None:
        """Keep those of a new model's weights that the ranks' are about to overwrite."""
        for name, ours in _on_host(_trainable(tensors)).items():
            if name in theirs and ours.layout == torch.strided and not _are_equal(theirs[name], ours):
                self._overwritten[name] = ours.clone()

    def match(self, optimizer: Optimizer, trained: Tensors, tensors: Tensors, events: Sequence[Event]) -> Match | None:
        """Return what the ranks' loose tensors in ``events`` are, or None if they cannot be matched."""
        values = {event.rank: event.value for event in events}
        loose = values.get(0, {})
        is_whole = all(name in trained and trained[name].numel() == value.numel() for name, value in loose.items())
        may_be_flat = len(loose) == len(trained) > 0 and all(value.ndim == 1 for value in loose.values())
        if is_whole and not may_be_flat:
            self._overwritten = {name: value for name, value in self._overwritten.items() if name not in trained}
            return NO_MATCH
        matches, key = self._matches.setdefault(optimizer, {}), tuple(map(id, trained.values()))
        if key not in matches:
            taken = {piece.name for match in matches.values() for copy in match.theirs for piece in copy.layout.pieces}
            free = {name: tensor for name, tensor in _trainable(tensors).items() if name not in taken}
            storages = {event.rank: event.facts for event in events}
            match = self._new_match(trained, tensors, free, values, storages)
            # A whole copy, as under ZeRO's stage 0, is taken apart only if it has several parameters in it.
            if is_whole and not (match and any(len(layout.pieces) > 1 for layout in match.ours.values())):
                match = NO_MATCH
            if match is None:
                return None
            matches[key] = match
        return matches[key]

    def _new_match(
        self,
        trained: Tensors,
        tensors: Tensors,
        free: Tensors,
        values: Mapping[int, Tensors],
        storages: Mapping[int, Sequence[SharedStorage]],
    ) -> Match | None:
        """Return what each of the ranks' loose tensors is, given the parameters that are ``free`` to be in them."""
        ours: dict[str, FlatLayout] = {}
        theirs: list[FlatCopy] = []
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
        return Match(ours, theirs, loose_cuts)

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
    ) -> list[FlatCopy]:
        """Return the layout of these shards in each group of ranks with the same part of the model; [] if one fails."""
        groups: dict[Any, list[int]] = {}
        for rank in parts:
            groups.setdefault(tuple(cut.rows[rank] for cut in self._cuts.values()), []).append(rank)
        copies = []
        for group in groups.values():
            local = {
                key: self._cuts[key].part(whole, group[0]) if key in self._cuts else whole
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
                    copies.append(FlatCopy(name, group, holders, layout))
                    break
            else:
                return []
        return copies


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
