"""Describes a call by its structure and shapes alone. Real and emulated calls both come through here."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpaudit.core import trees
from dpaudit.core.batch import Batch, shape_of
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.dp.evidence import Output, Part, ValueKind
from dpaudit.report.records import AxisSource, Shape, TensorRecord

MISSING: Any = object()

_KINDS: tuple[tuple[Any, ValueKind], ...] = (
    (Tensor, "tensor"),
    (type(None), "none"),
    (PackedSequence, "object"),  # a tuple, but its parts mean nothing once joined
    (dict, "dict"),
    (tuple | list, "sequence"),
    (str, "text"),
    (Iterable, "iterable"),
    (object, "object"),
)


@dataclass(frozen=True)
class Slot:
    """One path in the output: its record, and the values of the replicas, of one device and of gather."""

    output: Output
    pieces: Sequence[Any]
    whole: Any
    gathered: Any


def part_of(value: Any, on_host: bool = False) -> Part | None:
    """Return the type and shape of a value, or None if it is ``MISSING``."""
    if value is MISSING:
        return None
    kind = next(kind for types, kind in _KINDS if isinstance(value, types))
    if kind == "tensor":
        return Part(kind, "Tensor", shape_of(value), on_host=on_host, dtype=trees.dtype_name(value))
    return Part(kind, type(value).__name__, length=len(value) if kind in ("dict", "sequence") else None)


def slots(
    pieces: Sequence[Any], on_host: Sequence[Collection[KeyPath]], whole: Any, gathered: Any, path: KeyPath = OUTPUT
) -> Iterator[Slot]:
    """Yield a slot for each path in an output, parents first, down to where the replicas' structures disagree."""
    parts = tuple(part_of(piece, path in host) for piece, host in zip(pieces, on_host, strict=True))
    yield Slot(Output(path, parts, part_of(whole)), pieces, whole, gathered)
    known = [part for part in (*parts, part_of(whole)) if part]
    kinds = {(part.kind, part.length if part.kind == "sequence" else None) for part in known}
    if len(kinds) != 1 or None in parts or known[0].type_name == PackedSequence.__name__:
        return
    children: list[Mapping[KeyPath, Any]]
    if known[0].kind in ("dict", "sequence"):
        children = [
            {path / key: child for key, child in trees.children(container)} for container in (whole, gathered, *pieces)
        ]
    elif known[0].kind in ("iterable", "object"):  # gather does not see its fields, so only tensors matter
        children = [trees.tensors(value, path) for value in (whole, gathered, *pieces)]
    else:
        return
    for child in {child: None for by_path in (children[0], *children[2:]) for child in by_path}:
        single, joined, *values = (by_path.get(child, MISSING) for by_path in children)
        yield from slots(values, on_host, single, joined, child)


def input_records(
    batch: Batch, chunks: Sequence[Mapping[KeyPath, Shape]], axes: Mapping[KeyPath, tuple[int | None, AxisSource]]
) -> tuple[TensorRecord, ...]:
    """Return the report's record of each input tensor, with its chunks' shapes and its batch axis."""
    return tuple(
        TensorRecord(
            str(path),
            shape_of(tensor),
            trees.dtype_name(tensor),
            tuple(chunk.get(path) for chunk in chunks),
            *axes.get(path, (None, "unknown")),
        )
        for path, tensor in batch.tensors().items()
    )


def output_records(
    output_slots: Iterable[Slot], axes: Mapping[KeyPath, tuple[int | None, AxisSource]]
) -> tuple[TensorRecord, ...]:
    """Return the report's record of each output tensor."""
    records = []
    for slot in output_slots:
        output = slot.output
        if isinstance(slot.whole, list | tuple) and any(
            part and part.length != len(slot.whole) for part in output.parts
        ):
            whole, gathered = (trees.tensors(value, output.path) for value in (slot.whole, slot.gathered))
            records += [_record(path, (), tensor, gathered.get(path), axes) for path, tensor in whole.items()]
        elif any(isinstance(value, Tensor) for value in (slot.whole, *slot.pieces)):
            records.append(_record(output.path, slot.pieces, slot.whole, slot.gathered, axes))
    return tuple(records)


def _record(
    path: KeyPath, pieces: Sequence[Any], whole: Any, gathered: Any, axes: Mapping[KeyPath, Any]
) -> TensorRecord:
    def shape(value: Any) -> Shape | None:
        return shape_of(value) if isinstance(value, Tensor) else None

    tensor = next(value for value in (gathered, *pieces, whole) if isinstance(value, Tensor))
    axis, source = axes.get(path, (None, "unknown"))
    chunks = tuple(map(shape, pieces))
    return TensorRecord(str(path), shape(gathered), trees.dtype_name(tensor), chunks, axis, source, shape(whole))
