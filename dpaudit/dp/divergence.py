"""Finds where a replica's trace departs from the whole batch's.

The search goes backwards from a wrong output, through wrong values only. So a stretch that differs and then heals, as
sorting by length or routing to experts does, is never blamed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from dpaudit.dp.emulator.trace import WEIGHTS, Node, Sketch, Trace

_MOST_CANDIDATES = 64


class Grade(IntEnum):
    EXACT = 0  # the replica's share of the whole batch's value
    MOVED = 1  # rows of the whole batch's value, but other ones
    UNKNOWN = 2
    SCALED = 3  # the right share times a factor
    DIFFERENT = 4


def grade(part: Sketch, whole: Sketch, rows: Sequence[int], size: int, tolerance: float) -> Grade:
    if len(part.shape) != len(whole.shape):
        return Grade.DIFFERENT
    differing = [axis for axis, (a, b) in enumerate(zip(part.shape, whole.shape, strict=True)) if a != b]
    proportional = [axis for axis in differing if part.shape[axis] * size == whole.shape[axis] * len(rows)]
    if len(differing) > 1:
        return Grade.DIFFERENT if len(proportional) > 1 else Grade.UNKNOWN
    axis = differing[0] if differing else 0
    own, full = part.profiles[axis], whole.profiles[axis].to(part.profiles[axis].device)
    slice_length = torch.Size(whole.shape).numel() / len(full)
    allowed = 2 * tolerance * whole.rms * slice_length**0.5

    def close(values: Tensor, expected: Tensor) -> bool:
        return bool(((values - expected).abs() <= allowed).all())

    if not differing:
        return Grade.EXACT if close(own, full) else Grade.DIFFERENT
    if not proportional or len(full) % size:
        return Grade.EXACT if rows_among(own, full, allowed).all() else Grade.DIFFERENT
    shares = [full.view(size, -1)[list(rows)].flatten(), full.view(-1, size)[:, list(rows)].flatten()]
    if any(close(own, share) for share in shares):
        return Grade.EXACT
    if rows_among(own, full, allowed).all():
        return Grade.MOVED
    scaled = len(own) > 1 and any(close(own * (share.norm() / own.norm()), share) for share in shares)
    return Grade.SCALED if scaled else Grade.DIFFERENT


def rows_among(rows: Tensor, among: Tensor, allowed: float) -> Tensor:
    """For each number in one vector, whether it is, within ``allowed``, in the other."""
    ordered = among.sort().values
    at = torch.searchsorted(ordered, rows.contiguous()).clamp(max=len(ordered) - 1)
    nearest = torch.minimum((ordered[at] - rows).abs(), (ordered[(at - 1).clamp(min=0)] - rows).abs())
    return nearest <= allowed


class Alignment:
    """One replica's trace beside the whole batch's."""

    def __init__(self, trace: Trace, whole: Trace, rows: Sequence[int], size: int, tolerance: float) -> None:
        self.trace = trace
        self._rows, self._size, self._tolerance = rows, size, tolerance
        self._whole, self._own = _by_key(whole.nodes), _by_key(trace.nodes)
        self._visits = {node: visit for nodes in self._own.values() for visit, node in enumerate(nodes)}
        self._grades: dict[Node, Grade] = {}

    def counterparts(self, node: Node) -> list[Node]:
        """The whole batch's results of the same operation at the same line, the likeliest first."""
        theirs, ours = self._whole[node.key], self._own[node.key]
        visit = self._visits.get(node, len(ours))
        if len(theirs) == len(ours):
            return theirs[visit : visit + 1]
        # A loop over samples or experts runs another number of times.
        return (theirs[visit:] + theirs[:visit])[:_MOST_CANDIDATES]

    def grade(self, node: Node) -> Grade:
        if node not in self._grades:
            sketches = (other.sketch for other in self.counterparts(node) if other.sketch and node.sketch)
            grades = (grade(node.sketch, s, self._rows, self._size, self._tolerance) for s in sketches if node.sketch)
            self._grades[node] = min(grades, default=Grade.UNKNOWN)
        return self._grades[node]

    def shapes(self, node: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        other = next(iter(self.counterparts(node)), None)
        return (node.sketch.shape, other.sketch.shape) if node.sketch and other and other.sketch else None

    def _wrong_before(self, start: Node) -> list[Node]:
        """``start`` and the results that it depends on through a chain of wrong ones, in order."""
        # In a wrong output the fault may be too small to show, as in a small column beside a large one.
        found, stack = set(), [start, *(start.parents if self.grade(start) == Grade.EXACT else ())]
        while stack:
            node = stack.pop()
            if node not in found and self.grade(node) > Grade.MOVED:
                found.add(node)
                stack += node.parents
        return sorted((node for node in found if self.grade(node) > Grade.UNKNOWN), key=lambda node: node.number)

    def root(self, start: Node) -> Node:
        """The first operation that went wrong on the way to ``start``."""
        node = next(iter(self._wrong_before(start)), start)
        # Rows that were moved do no harm until they meet rows that were not, or are returned.
        parents = _from_inputs(node.parents)
        moved = [parent for parent in parents if self.grade(parent) == Grade.MOVED]
        meets_unmoved = len(moved) < len(parents) or node.sources - {WEIGHTS}.union(*(p.sources for p in moved))
        while moved and (meets_unmoved or self.grade(node) == Grade.MOVED):
            node, meets_unmoved = moved[0], True
            moved = [p for p in _from_inputs(node.parents) if self.grade(p) not in (Grade.EXACT, Grade.UNKNOWN)]
        return node

    def mixing(self, start: Node) -> Node | None:
        """For a reduction over the batch: the first operation that made a per-sample value wrong on the way to it."""
        for node in self._wrong_before(start):
            shapes = self.shapes(node)
            if self.grade(node) == Grade.DIFFERENT and shapes and shapes[0] != shapes[1]:
                return self.root(node)
        return None

    def first_wrong_per_sample(self, start: Node) -> tuple[Node, int] | None:
        """On the way to ``start``, the first wrong value that has a batch axis on one device, and that axis."""
        for node in (*self._wrong_before(start), start):
            whole = next(
                (other.sketch.shape for other in self.counterparts(node) if other.sketch and other.is_float), ()
            )
            if len(self._whole[node.key]) < len(self._own[node.key]) or self._whole[(*node.key[:3], 1)]:
                continue  # a correction is one tensor for each visit
            axes = [axis for axis, length in enumerate(whole) if length == self._size]
            if node.sketch and len(own := node.sketch.shape) == len(whole) and (own == whole or len(axes) != 1):
                axes = [axis for axis, length in enumerate(whole) if own[axis] * self._size == length * len(self._rows)]
            if len(axes) == 1:
                return node, axes[0]
        return None

    def numbers_rows(self, node: Node) -> bool:
        """Whether it is, or takes, whole numbers that start as the whole batch's do wherever the chunk lies."""
        for one in (node, *node.parents):
            other = next(iter(self.counterparts(one)), None)
            if one.sketch and other and other.sketch and not (one.is_float or one.sources):
                own, whole = one.sketch.profiles[0], other.sketch.profiles[0]
                if len(own) < len(whole) and torch.equal(own, whole[: len(own)]):
                    return True
        return False

    def lost_axis(self) -> Node | None:
        """The first result with another number of axes than on one device."""
        nodes = (node for node in self.trace.nodes if (s := self.shapes(node)) and len(s[0]) != len(s[1]))
        return next(nodes, None)

    def laid_out(self, start: Node, axis: int) -> Node:
        """The operation that gave an output its axes up to ``axis``."""
        node = start
        while node.sketch and node.parents and (parent := node.parents[0]).sketch and parent.sources - {WEIGHTS}:
            if parent.sketch.shape[: axis + 1] != node.sketch.shape[: axis + 1]:
                break
            node = parent
        return node


def _by_key(nodes: Iterable[Node]) -> dict[Any, list[Node]]:
    grouped = defaultdict(list)
    for node in nodes:
        grouped[node.key].append(node)
    return grouped


def _from_inputs(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.sources - {WEIGHTS}]
