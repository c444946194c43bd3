"""Saves the Python state that a forward can reach, lists what a run changed in it, and restores it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from types import CellType
from typing import Any, NamedTuple

from torch import nn

from dpaudit.core import trees
from dpaudit.core.batch import is_array
from dpaudit.sandbox.holders import Holder, ItemsHolder, IteratorNeeded, Rewindable, Slots, SlotsHolder, identical
from dpaudit.sandbox.reach import Reach

_GROUP_SIZE = 32


@dataclass(frozen=True)
class Change:
    """A slot that a run changed, with its new value."""

    holder: Holder
    key: Any
    value: Any

    @property
    def is_bookkeeping(self) -> bool:
        """Whether the change is only a count or a log outside the model, or per thread. Stored tensors are results."""
        is_result = not self.holder.outside or any(is_array(node) for _, node in trees.inside(self.value))
        return self.holder.per_thread or not is_result


class State(NamedTuple):
    """The slots of all holders at one moment."""

    slots: list[Slots]  # for each holder
    contents: list[list[Any]]  # for each group


class _Group:
    """Some dicts, classes and closures, in which finding no change needs no loop in Python."""

    def __init__(self) -> None:
        self.indices: list[int] = []  # of their holders
        self._views: list[Iterable[Any]] = []
        self._cells: list[CellType] = []

    def take(self, index: int, holder: Holder) -> bool:
        """Add a holder if it is of such a kind, and return whether it is."""
        if views := holder.live_views():
            self._views += views
        elif type(holder.target) is CellType and holder.read():
            self._cells.append(holder.target)
        else:
            return False
        self.indices.append(index)
        return True

    def contents(self) -> list[Any]:
        """Return all their keys and values."""
        try:
            return [*chain.from_iterable(self._views), *map(attrgetter("cell_contents"), self._cells)]
        except ValueError:  # a closure's variable was deleted
            return [object()]


class Snapshot:
    """The saved Python state of a model, and of the named values in ``others``."""

    def __init__(self, model: nn.Module, others: Iterable[tuple[str, Any]]) -> None:
        self._modules = dict(model.named_modules())
        self.reach = Reach(self._modules, others)
        self._holders, self._empty = self.reach.holders, self.reach.empty
        self._checked_singly: list[int] = []  # the indices of the holders that are in no group
        self._groups: list[_Group] = []
        for index, holder in enumerate(self._holders):
            if not self._groups or len(self._groups[-1].indices) == _GROUP_SIZE:
                self._groups.append(_Group())
            if not self._groups[-1].take(index, holder):
                self._checked_singly.append(index)
        self._iterators: dict[int, Holder] = {}
        self._original = self._start = self._read()

    def _read(self) -> State:
        return State([holder.read() for holder in self._holders], [group.contents() for group in self._groups])

    def _hold(self, holder: Holder) -> Holder:
        self._checked_singly.append(len(self._holders))
        self._holders.append(holder)
        return holder

    def start_here(self, spare_iterators: bool = False) -> None:
        """Make the present state the one that ``restore`` returns to, and make iterators rewindable.

        With ``spare_iterators``, one that cannot be copied raises ``IteratorNeeded`` and is not advanced.
        """
        for holder, key in self.reach.iterators:
            slots = holder.read()
            if id(iterator := slots[key]) not in self._iterators:
                name = holder.slot_name(key)
                rewindable = Rewindable(iterator, IteratorNeeded(name) if spare_iterators else None)
                cursor = SlotsHolder(name, rewindable, only={"position"})
                self._iterators[id(iterator)] = self._hold(cursor)
            holder.write(slots | {key: self._iterators[id(iterator)].target})
        self._start = self._read()

    @property
    def unrestored(self) -> list[str]:
        """The names of the iterators and arrays that a run changed for good."""
        used = [holder.name for holder in self._iterators.values() if holder.target.used_original]
        return used + [holder.name for holder in self._holders if holder.unrestored]

    def _changed(self, since: State) -> Iterator[tuple[Holder, Slots, list[Any]]]:
        """Yield each changed holder, with its saved slots and its changed keys."""
        if any(self._empty):
            self._hold_filled()
        suspects = list(self._checked_singly)
        for group, contents in zip(self._groups, since.contents, strict=True):
            if not identical(group.contents(), contents):
                suspects += group.indices
        for index in sorted(suspects):
            holder, saved = self._holders[index], since.slots[index] if index < len(since.slots) else {}
            if keys := holder.changed_keys(saved):
                yield holder, saved, keys

    def _hold_filled(self) -> None:
        """Give a holder to each hook registry that was empty and no longer is."""
        filled = {id(registry) for registry in self._empty if registry}
        for name, module in self._modules.items():
            for key, value in vars(module).items():
                if id(value) in filled:
                    self._hold((Holder if isinstance(value, dict) else ItemsHolder)(f"{name}.{key}".lstrip("."), value))
        self._empty = [registry for registry in self._empty if not registry]

    def changes(self) -> dict[str, Change]:
        """Return the changes since ``start_here``, by slot name."""
        return dict(chain.from_iterable(_described(holder, keys) for holder, _, keys in self._changed(self._start)))

    def restore(self, per_replica_only: bool = False) -> dict[str, Change]:
        """Undo the changes since ``start_here``, and return them."""
        undone: dict[str, Change] = {}
        for holder, saved, keys in self._changed(self._start):
            if holder.per_replica or not per_replica_only:
                undone.update(_described(holder, keys))
                holder.write(saved)
        return undone

    def restore_original(self) -> None:
        """Undo all changes since the snapshot was made, the audit's own preparation included."""
        for holder, saved, _ in self._changed(self._original):
            holder.write(saved)


def _described(holder: Holder, keys: list[Any]) -> Iterator[tuple[str, Change]]:
    now = holder.read()
    for key in keys:
        if not (isinstance(key, str) and key == "__slotnames__"):  # copy and pickle cache this on a class
            yield holder.slot_name(key), Change(holder, key, now.get(key))
