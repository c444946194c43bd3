"""Finds where the ranks' parts of a tensor lie in the whole, if the script cuts it by hand as Megatron-LM does.

A *cut* gives each rank some rows of the whole along one dimension. Where the ranks slice the weights that one device
has, the rows are found by their values, in any order. Where each rank draws its own, the parts follow each other in the
order of the ranks. A bias is cut as its layer's weight is.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

Span = tuple[int | None, int]  # a start in the whole, or None for padding, and a number of rows
Rows = tuple[Span, ...]  # of one rank


class Cut(NamedTuple):
    """The rows that each rank holds of a tensor."""

    dim: int
    length: int  # of the whole
    rows: tuple[Rows, ...]
    is_by_value: bool = True  # False: only the order of the ranks speaks for it

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """Return this rank's part of the whole, with zeros for padding."""
        shape = whole.shape[: self.dim], whole.shape[self.dim + 1 :]
        spans = [
            whole.new_zeros((*shape[0], size, *shape[1])) if start is None else whole.narrow(self.dim, start, size)
            for start, size in self.rows[rank]
        ]
        return torch.cat(spans, self.dim) if spans else whole.narrow(self.dim, 0, 0)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the whole that the ranks' parts make up. Of several copies of a row, the first rank's counts."""
        parts = [part.to_dense() for part in parts]
        whole = parts[0].new_zeros((*parts[0].shape[: self.dim], self.length, *parts[0].shape[self.dim + 1 :]))
        for part, rows in reversed(list(zip(parts, self.rows, strict=True))):
            for (start, size), values in zip(rows, part.split([size for _, size in rows], self.dim), strict=True):
                if start is not None:
                    whole.narrow(self.dim, start, size).copy_(values)
        return whole

    def fits(self, parts: Sequence[Tensor]) -> bool:
        """Return whether these parts have the sizes that it gives the ranks."""
        return [part.shape[self.dim] for part in parts] == [sum(size for _, size in rows) for rows in self.rows]


def find(parts: Sequence[Tensor], whole: Tensor, known: Iterable[Cut] = ()) -> Cut | None:
    """Return the cut by which the ranks have these parts of the whole, or None if they make up no such tensor.

    ``known`` are the cuts of other tensors, the likeliest first. They decide where the values do not.
    """
    if any(part.ndim != whole.ndim for part in parts):
        return None
    dims = [dim for dim in range(whole.ndim) if any(part.shape[dim] != whole.shape[dim] for part in parts)]
    if len(dims) != 1:
        return None
    dim, length = dims[0], whole.shape[dims[0]]
    borrowed = [cut for other in known if other.length == length and (cut := other._replace(dim=dim)).fits(parts)]
    guesses = [*borrowed, *_in_order(parts, dim, length)]
    if (first := whole.reshape(-1)[:1]).numel() and not (whole == first).all():
        for cut in guesses:
            if _has_the_values(cut, parts, whole):
                return cut._replace(is_by_value=True)
        if cut_by_value := _by_value(parts, whole, dim):
            return cut_by_value
    elif borrowed:
        return borrowed[0]
    return next((cut._replace(is_by_value=False) for cut in guesses if _has_equal_copies(cut, parts)), None) or next(
        (cut._replace(is_by_value=False) for cut in guesses), None
    )


def is_repeated(cut: Cut, parts: Sequence[Tensor]) -> bool:
    """Return whether ranks with different rows have all drawn the same values for them, as from one seed."""
    is_constant = bool((parts[0] == parts[0].reshape(-1)[:1]).all())
    return not (cut.is_by_value or is_constant) and all(torch.equal(parts[0], part) for part in parts[1:])


def _in_order(parts: Sequence[Tensor], dim: int, length: int) -> Iterator[Cut]:
    """Yield the cuts in which the parts follow each other, with neighbouring ranks in different parts or in one."""
    ranks = len(parts)
    for count in (count for count in range(1, ranks + 1) if not ranks % count):
        for places in ([rank % count for rank in range(ranks)], [rank // (ranks // count) for rank in range(ranks)]):
            sizes = [parts[places.index(place)].shape[dim] for place in range(count)]
            starts = [0, *accumulate(sizes)]
            if starts[-1] >= length and (starts[-1] - length < count or starts[-2] < length):
                rows = tuple(_rows_from(starts[place], sizes[place], length) for place in places)
                if (cut := Cut(dim, length, rows)).fits(parts):
                    yield cut


def _rows_from(start: int, size: int, length: int) -> Rows:
    inside = max(min(size, length - start), 0)
    return tuple(span for span in ((start, inside), (None, size - inside)) if span[1])


def _has_the_values(cut: Cut, parts: Sequence[Tensor], whole: Tensor) -> bool:
    return torch.equal(cut.joined(parts).to(whole.dtype), whole) and _has_equal_copies(cut, parts)


def _has_equal_copies(cut: Cut, parts: Sequence[Tensor]) -> bool:
    return all(torch.equal(part, parts[cut.rows.index(rows)]) for part, rows in zip(parts, cut.rows, strict=True))


def _by_value(parts: Sequence[Tensor], whole: Tensor, dim: int) -> Cut | None:
    """Return the cut that looks up each row of the parts in the whole, or None if a row of the whole is in no part."""
    length = whole.shape[dim]
    rows = torch.cat([tensor.to(whole.dtype).movedim(dim, 0) for tensor in (whole, *parts)]).reshape(
        -1, whole.numel() // length
    )
    labels = (rows.unique(dim=0, return_inverse=True) if rows.shape[1] > 1 else rows[:, 0].unique(return_inverse=True))[
        1
    ]
    in_whole, *in_parts = (part.tolist() for part in labels.split([length, *(part.shape[dim] for part in parts)]))
    places: dict[int, list[int]] = {}
    for place, label in enumerate(in_whole):
        places.setdefault(label, []).append(place)
    found = [_places_of(part, in_whole, places) for part in in_parts]
    if len({place for part in found for place in part} - {None}) < length:
        return None
    return Cut(dim, length, tuple(map(_spans, found)))


def _places_of(part: Sequence[int], whole: Sequence[int], places: Mapping[int, list[int]]) -> list[int | None]:
    """Return the place of each of a part's labels. One that the whole has several times goes next to its neighbours."""
    found: list[int | None] = [same[0] if len(same := places.get(label, [])) == 1 else None for label in part]
    for step, rows in ((1, range(1, len(part))), (-1, range(len(part) - 2, -1, -1))):
        for row in rows:
            neighbour = found[row - step]
            if found[row] is None and neighbour is not None and 0 <= neighbour + step < len(whole):
                found[row] = neighbour + step if whole[neighbour + step] == part[row] else None
    return found


def _spans(places: Sequence[int | None]) -> Rows:
    """Return the places as runs of consecutive rows."""
    spans: list[Span] = []
    for place in places:
        start, size = spans[-1] if spans else (-1, 0)
        if place == (None if start is None else start + size):
            spans[-1] = start, size + 1
        else:
            spans.append((place, 1))
    return tuple(spans)


def in_blocks(cut: Cut, sizes: Sequence[int]) -> Cut | None:
    """Return the cut that gives each rank its share of every block, or None if the blocks do not divide so."""
    parts = sorted(set(cut.rows), key=lambda rows: rows[0][0] or 0)
    if any(size % len(parts) for size in sizes) or {rows[0][1] * len(parts) for rows in parts} != {cut.length}:
        return None
    blocks = [(start, size // len(parts)) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]
    rows = tuple(tuple((start + parts.index(held) * size, size) for start, size in blocks) for held in cut.rows)
    return cut._replace(rows=rows)
