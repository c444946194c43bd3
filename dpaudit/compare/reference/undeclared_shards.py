"""Matches the ranks' tensors with the reference's where nothing declares them to be shards.

Those are parameters that the script cuts by hand (``cut_parameters.py``), and an optimizer's shards of a flat copy of
the weights (``flat_copies.py``). Both come out as whole tensors under the parameters' names, so no check needs to know
of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dpaudit.compare.events import shards, weights
from dpaudit.compare.events.shards import Spare
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.tape import Event
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.folder import KNOWN_TENSORS, Folder, KnownTensors
from dpaudit.compare.reference.cut_parameters import CutParameters
from dpaudit.compare.reference.flat_copies import NO_MATCH, FlatCopies
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class UndeclaredShards:
    """Puts the ranks' tensors together, and tells the ranks which of them it needs."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known = KnownTensors()
        self.by_hand = CutParameters()
        self.cuts = self.by_hand.cuts
        self._flat_copies = FlatCopies(self.cuts)
        self._match = NO_MATCH  # of the open step
        self._left_to_others: set[str] = set()  # the parameters that later ranks train in that step, and not rank 0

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
                parts = {rank: shards.plain(values.get(rank, {}).pop(name, None)) for rank in group}
                if all(parts[rank] is not None for rank in holders):
                    pieces = layout.unpacked([parts[rank] for rank in holders])
                    for rank in group:
                        values.get(rank, {}).update(pieces)
            wholes = {}
            for name, cut in {**self.cuts, **self._match.cuts}.items():
                found = [shards.plain(tensors.pop(name)) for tensors in values.values() if name in tensors]
                if len(found) == len(cut.rows) and cut.fits(found):
                    wholes[name] = cut.joined(found)
        counted = (
            {
                name: shards.plain(value)
                for name, value in tensors.items()
                if not isinstance(value, Spare) or name in self._left_to_others
            }
            for tensors in values.values()
        )
        return shards.joined(counted, reference) | wholes

    def initial_weights(self, events: Sequence[Event], tensors: Tensors, world: int) -> dict[str, Tensor] | None:
        """Return the ranks' values of a new model's tensors, or None if their parts do not make up the whole."""
        values = {event.rank: event.value for event in events}
        with private_dispatcher.unobserved():
            if not self.by_hand.add_model(values, tensors, world):
                return None
            self._tell_ranks(cut=self.cuts.keys(), whole=tensors.keys() - self.cuts.keys())
            theirs = self._joined(values, tensors)
            self._flat_copies.keep_initial_weights(tensors, theirs)
        return theirs

    def open_step(
        self, optimizer: Optimizer, trained: Tensors, tensors: Tensors, events: Sequence[Event]
    ) -> Tensors | None:
        """Return the optimizer's parameters with flat copies taken apart, or None if the ranks' cannot be matched.

        ``events`` have the values of the ranks' loose tensors, which the reference's flat copies then take.
        """
        with private_dispatcher.unobserved():
            if (match := self._flat_copies.match(optimizer, trained, tensors, events)) is None:
                return None
            self._match, parameters = match, match.taken_apart(trained)
        if copies := {name: view for name, view in parameters.items() if name not in trained}:
            weights.write(copies, self._joined({event.rank: event.value for event in events}, copies))
        return parameters

    @property
    def has_flat_shards(self) -> bool:
        """Whether the ranks' optimizer of the open step holds shards of a flat copy."""
        return any(len(copy.holders) > 1 for copy in self._match.theirs)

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
        self._match, self._left_to_others = NO_MATCH, set()
