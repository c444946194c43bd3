"""Chooses the tensors that a rank puts on the tape. Usually the first rank's copy stands for all.

A rank cannot tell whether its tensor is whole, or a part that the script has cut by hand. So outside DDP it sends its
own until the reference, which has the whole, has said which it needs. That is so by the third step.
"""

from collections.abc import Callable

from dpaudit.compare.events.membership import Membership
from dpaudit.compare.events.weights import Models, Tensors
from dpaudit.compare.folder import KNOWN_TENSORS, Folder, KnownTensors
from dpaudit.core.torch_private import dtensor as private_dtensor


class Copies:
    """One rank's choice. ``is_first`` returns whether it sends the tensors that all ranks have."""

    def __init__(self, folder: Folder, models: Models, membership: Membership, is_first: Callable[[], bool]) -> None:
        self._folder, self._models, self._membership, self._is_first = folder, models, membership, is_first
        self._known = KnownTensors()

    def refresh(self) -> None:
        """Read what the reference has found out so far."""
        self._known = self._folder.get(KNOWN_TENSORS, self._known)

    def parts(self, tensors: Tensors) -> Tensors:
        """Return the tensors of which each rank is known to hold a part."""
        cut = self._known.cut
        return {name: tensor for name, tensor in tensors.items() if name in cut or private_dtensor.is_sharded(tensor)}

    def of_state(self, tensors: Tensors) -> Tensors:
        """Return the weights and buffers that the reference may need from this rank."""
        return self._chosen(tensors, self._known.whole, lambda: self._models.replicated(self._membership()[1]))

    def of_step(self, trained: Tensors) -> Tensors:
        """Return those of an optimizer's parameters that the reference may need from this rank."""

        def replicated() -> set[int]:
            # An optimizer that has only some of DDP's parameters may leave the rest to other ranks.
            ids = self._models.replicated(self._membership()[1], trainable=True)
            return ids if ids <= set(map(id, trained.values())) else set()

        return self._chosen(trained, self._known.trained_by_all, replicated)

    def loose(self, trained: Tensors, tensors: Tensors) -> Tensors:
        """Return an optimizer's parameters that belong to no model, and so may be shards of a flat copy of one."""
        return {
            name: tensor
            for name, tensor in trained.items()
            if not (name in tensors or name in self._known.trained_by_all or private_dtensor.is_sharded(tensor))
        }

    def _chosen(self, tensors: Tensors, known: frozenset[str], replicated: Callable[[], set[int]]) -> Tensors:
        if self._is_first():
            return tensors
        ids = set() if known >= tensors.keys() else replicated()
        return {
            name: tensor
            for name, tensor in tensors.items()
            if private_dtensor.is_sharded(tensor) or not (name in known or id(tensor) in ids)
        }
