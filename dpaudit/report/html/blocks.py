"""Flattens a tensor and its chunks to rectangles, and works out from their shapes which samples each one holds.

The axis that is cut or joined runs down. The batch axis, if it is another one, runs across.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from dpaudit.report.records import Shape, TensorRecord


@dataclass(frozen=True)
class Block:
    """A tensor or a chunk as a rectangle. It is ``dropped`` if no replica got these rows."""

    rows: int
    columns: int
    samples: range | None = None  # positions on the whole tensor's batch axis, where they are known
    dropped: bool = False


Stack = tuple[Block, ...]  # one tensor, top to bottom


@dataclass(frozen=True)
class Figure:
    """The blocks of one tensor: whole, as each replica's chunk, and as one device returns it."""

    cut_axis: int | None
    batch_axis: int | None
    batch_size: int
    whole: Stack  # an input before the cut, or an output after the join
    chunks: tuple[Block | None, ...]
    one_device: Stack

    @property
    def samples_run_across(self) -> bool:
        return self.batch_axis not in (None, self.cut_axis or 0)

    @property
    def blocks(self) -> list[Block]:
        return [*self.whole, *filter(None, self.chunks), *self.one_device]


def of_input(record: TensorRecord, dim: int) -> Figure:
    """Return the figure of an input that is scattered along ``dim``."""
    plane = _Plane(record, record.shape, dim)
    chunks = plane.chunks()
    whole = plane.block(record.shape)
    pieces = tuple(filter(None, chunks))
    if whole is None:
        return plane.layout((), chunks)
    lost = whole.rows - sum(piece.rows for piece in pieces)
    if not pieces or not whole.rows or lost < 0 or any(piece.columns != whole.columns for piece in pieces):
        return plane.layout((whole,), chunks)
    rest = whole.samples[-lost:] if whole.samples and plane.batch == plane.down else whole.samples
    return plane.layout((*pieces, Block(lost, whole.columns, rest, dropped=True)) if lost else pieces, chunks)


def of_output(record: TensorRecord, dim: int, batch_size: int) -> Figure:
    """Return the figure of an output that is gathered along ``dim``.

    ``batch_size`` is the inputs', and serves where the one-device shape is not known.
    """
    plane = _Plane(record, record.one_device_shape, dim, batch_size)
    chunks = plane.chunks()
    whole, single = plane.block(record.shape), plane.block(record.one_device_shape)
    pieces = tuple(filter(None, chunks))
    is_joined = whole is not None and pieces and sum(piece.rows for piece in pieces) == whole.rows
    return plane.layout(pieces if is_joined else (whole,) if whole else (), chunks, (single,) if single else ())


class _Plane:
    """The two axes of a tensor that are drawn, and the projection of shapes onto them."""

    def __init__(self, record: TensorRecord, unsplit: Shape | None, dim: int, batch_size: int = 0) -> None:
        self._chunks = record.chunks
        shapes = [shape for shape in (unsplit, record.shape, *record.chunks) if shape is not None]
        self._ndim = len(shapes[0]) if shapes else 0
        self.batch = _axis(record.batch_dim, self._ndim)
        self._size = unsplit[self.batch] if unsplit and self.batch is not None else batch_size
        # A subclass may cut or join elsewhere than at dim, and then the shapes say where.
        changed = self._varying([record.shape, *record.chunks])
        self.cut = _axis(dim, self._ndim)
        if changed and self.cut not in changed and record.shape is not None:
            self.cut = changed[0]
        self.down = self.cut or 0
        across = [self.batch, *self._varying(shapes), *range(self._ndim)]
        self._across = next((axis for axis in across if axis not in (None, self.down)), None)

    def _varying(self, shapes: Sequence[Shape | None]) -> list[int]:
        alike = [shape for shape in shapes if shape is not None and len(shape) == self._ndim]
        return [axis for axis, sizes in enumerate(zip(*alike, strict=True)) if len(set(sizes)) > 1]

    def _sample_count(self, shape: Shape | None) -> int | None:
        return shape[self.batch] if shape and len(shape) == self._ndim and self.batch is not None else None

    def block(self, shape: Shape | None) -> Block | None:
        if shape is None:
            return None
        rows, columns = (
            max(shape[axis], 0) if axis is not None and axis < len(shape) else 1 for axis in (self.down, self._across)
        )
        return Block(rows, columns, range(self._size) if self._sample_count(shape) == self._size else None)

    def chunks(self) -> tuple[Block | None, ...]:
        """Return the chunks' blocks. They hold consecutive samples if their lengths add up to at most the batch's."""
        blocks = tuple(map(self.block, self._chunks))
        counts = [self._sample_count(shape) if shape is not None else 0 for shape in self._chunks]
        known = [count for count in counts if count is not None and count >= 0]
        if len(known) < len(counts) or sum(known) > self._size:
            return blocks
        return tuple(
            block and replace(block, samples=range(stop - count, stop))
            for block, count, stop in zip(blocks, known, accumulate(known), strict=True)
        )

    def layout(self, whole: Stack, chunks: tuple[Block | None, ...], one_device: Stack = ()) -> Figure:
        return Figure(self.cut, self.batch, self._size, whole, chunks, one_device)


def _axis(axis: int | None, ndim: int) -> int | None:
    return axis % ndim if axis is not None and -ndim <= axis < ndim else None
