"""What a forward changed in the Python state that it can reach, and how to put that back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from torch import nn

from dpaudit.core import trees
from dpaudit.core.batch import is_array
from dpaudit.sandbox.holders import Holder, ItemsHolder, Rewindable, Slots, SlotsHolder, identical
from dpaudit.sandbox.reach import Reach


@dataclass(frozen=True)
class Change:
    holder: Holder
    key: Any
    value: Any

    @property
    def is_bookkeeping(self) -> bool:
        """Outside the model only stored tensors are its results. A count or a log matters only if forward reads it."""
        is_result = not self.holder.outside or any(is_array(node) for _, node in trees.inside(self.value))
        return self.holder.per_thread or not is_result


class State(NamedTuple):
    slots: list[Slots]  # for each holder
    contents: list[Any]


class Snapshot:
    def __init__(self, model: nn.Module, others: Iterable[tuple[str, Any]]) -> None:
        self._modules = dict(model.named_modules())
        self.reach = Reach(self._modules, others)
        self._holders, self._empty = self.reach.holders, self.reach.empty
        is_whole_dict = [type(holder) is Holder and holder.only is None for holder in self._holders]
        self._dicts = [holder.target for holder, is_dict in zip(self._holders, is_whole_dict, strict=True) if is_dict]
        self._others = [at for at, is_dict in enumerate(is_whole_dict) if not is_dict]
        self._iterators: dict[int, Holder] = {}
        self._original = self._start = self._read()

    def _read(self) -> State:
        return State([holder.read() for holder in self._holders], self._contents())

    def _contents(self) -> list[Any]:
        """All keys and values in one list, so that the usual case of no change is told without a loop in Python."""
        return [*chain.from_iterable(self._dicts), *chain.from_iterable(map(dict.values, self._dicts))]

    def _hold(self, holder: Holder) -> Holder:
        self._others.append(len(self._holders))
        self._holders.append(holder)
        return holder

    def start_here(self) -> None:
        """The model is prepared: every run starts from the present state."""
        for holder, key in self.reach.iterators:
            slots = holder.read()
            if id(iterator := slots[key]) not in self._iterators:
                cursor = SlotsHolder(holder.slot_name(key), Rewindable(iterator), only={"position"})
                self._iterators[id(iterator)] = self._hold(cursor)
            holder.write(slots | {key: self._iterators[id(iterator)].target})
        self._start = self._read()

    @property
    def unrestored(self) -> list[str]:
        used = [holder.name for holder in self._iterators.values() if holder.target.used_original]
        return used + [holder.name for holder in self._holders if holder.unrestored]

    def _changed(self, since: State) -> Iterator[tuple[Holder, Slots, list[Any]]]:
        if any(self._empty):
            self._hold_filled()
        dicts_are_intact = identical(self._contents(), since.contents)
        for at in self._others if dicts_are_intact else range(len(self._holders)):
            holder, saved = self._holders[at], since.slots[at] if at < len(since.slots) else {}
            if keys := holder.changed_keys(saved):
                yield holder, saved, keys

    def _hold_filled(self) -> None:
        filled = {id(registry) for registry in self._empty if registry}
        for name, module in self._modules.items():
            for key, value in vars(module).items():
                if id(value) in filled:
                    self._hold((Holder if isinstance(value, dict) else ItemsHolder)(f"{name}.{key}".lstrip("."), value))
        self._empty = [registry for registry in self._empty if not registry]

    def changes(self) -> dict[str, Change]:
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
        for holder, saved, _ in self._changed(self._original):
            holder.write(saved)


def _described(holder: Holder, keys: list[Any]) -> Iterator[tuple[str, Change]]:
    now = holder.read()
    for key in keys:
        yield holder.slot_name(key), Change(holder, key, now.get(key))
