"""Keeps the cuts of the parameters that the script cuts by hand. ``cuts.py`` finds each."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from dpaudit.compare.events import shards, weights
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.reference import cuts, fused_layers
from dpaudit.compare.reference.cuts import Cut
from dpaudit.core import trees
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.distributed.shards import by_kind
from dpaudit.report.records import WHOLE, TensorRecord


class CutParameters:
    """The rows that each rank holds of the models' tensors, by their names."""

    def __init__(self) -> None:
        self.cuts: dict[str, Cut] = {}
        self.repeated: list[str] = []  # the parameters whose parts all start with the same values
        self._blocks: dict[str, tuple[int, ...]] = {}  # of the fused layers whose cuts have yet to be corrected
        self._guessed: set[str] = set()  # the cuts that may turn out to be of such layers

    def add_model(self, values: Mapping[int, Mapping[str, Any]], tensors: Tensors, world: int) -> bool:
        """Find the cuts of a new model's tensors. Return False if the ranks' parts of a parameter make up no whole."""
        first = values.get(0, {}) if world > 1 else {}
        smaller = [
            name
            for name, tensor in tensors.items()
            if isinstance(first.get(name), Tensor) and first[name].numel() < tensor.numel()
        ]
        parameters = [name for name in smaller if isinstance(tensors[name], nn.Parameter)]
        # A buffer may be smaller because a rank's batch is. Weights come first, since biases are cut like them.
        for name in sorted(smaller if parameters else (), key=lambda name: -tensors[name].ndim):
            parts = [shards.plain(values[rank][name]) for rank in values if name in values[rank]]
            cut = self._cut(name, parts, tensors[name]) if len(parts) == world else None
            if cut and (cut.is_by_value or name in parameters):
                self.cuts[name] = cut
                self.repeated += [name] if cuts.is_repeated(cut, parts) else []
                if not cut.is_by_value:
                    self._guessed.add(name)
                    fused_layers.watch(name, tensors[name], cut)
            elif name in parameters:
                return False
        return True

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
