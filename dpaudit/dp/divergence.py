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

from dpaudit.core import tolerances
from dpaudit.dp.emulator.trace import WEIGHTS, Node, Sketch, Trace

_MAX_CANDIDATES = 64


class Grade(IntEnum):
    """How one result in a replica compares with the same result on the whole batch, from best to worst."""

    EXACT = 0  # the replica's share of the whole batch's value
    MOVED = 1  # rows of the whole batch's value, but other ones
    UNKNOWN = 2
    SCALED = 3  # the right share times a factor
    DIFFERENT = 4


def grade(part: Sketch, whole: Sketch, rows: Sequence[int], size: int, tolerance: float) -> Grade:
    """Return how a replica's result compares with the whole batch's. The replica has ``rows`` of ``size`` samples."""
    if len(part.shape) != len(whole.shape):
        return Grade.DIFFERENT
    differing = [axis for axis, (a, b) in enumerate(zip(part.shape, whole.shape, strict=True)) if a != b]
    proportional = [axis for axis in differing if part.shape[axis] * size == whole.shape[axis] * len(rows)]
    if len(differing) > 1:
        return Grade.DIFFERENT if len(proportional) > 1 else Grade.UNKNOWN
    axis = differing[0] if differing else 0
    profile, whole_profile = part.profiles[axis], whole.profiles[axis].to(part.profiles[axis].device)
    slice_length = torch.Size(whole.shape).numel() / len(whole_profile)
    allowed = tolerances.DP_SKETCH_TOLERANCE_FACTOR * tolerance * whole.rms * slice_length**0.5

    def close(values: Tensor, expected: Tensor) -> bool:
        return bool(((values - expected).abs() <= allowed).all())

    if not differing:
        return Grade.EXACT if close(profile, whole_profile) else Grade.DIFFERENT
    if not proportional or len(whole_profile) % size:
        return Grade.EXACT if rows_among(profile, whole_profile, allowed).all() else Grade.DIFFERENT
    shares = [whole_profile.view(size, -1)[list(rows)].flatten(), whole_profile.view(-1, size)[:, list(rows)].flatten()]
    if any(close(profile, share) for share in shares):
        return Grade.EXACT
    if rows_among(profile, whole_profile, allowed).all():
        return Grade.MOVED
    scaled = len(profile) > 1 and any(close(profile * (share.norm() / profile.norm()), share) for share in shares)
    return Grade.SCALED if scaled else Grade.DIFFERENT


def rows_among(rows: Tensor, among: Tensor, allowed: float) -> Tensor:
    """Return, for each number in ``rows``, whether ``among`` has one within ``allowed`` of it."""
    ordered = among.sort().values
    position = torch.searchsorted(ordered, rows.contiguous()).clamp(max=len(ordered) - 1)
    nearest = torch.minimum((ordered[position] - rows).abs(), (ordered[(position - 1).clamp(min=0)] - rows).abs())
    return nearest <= allowed


class Alignment:
    """One replica's trace, matched operation by operation with the whole batch's."""

    def __init__(self, trace: Trace, whole: Trace, rows: Sequence[int], size: int, tolerance: float) -> None:
        self.trace = trace
        self._rows, self._size, self._tolerance = rows, size, tolerance
        self._whole, self._replica = _by_key(whole.nodes), _by_key(trace.nodes)
        self._visits = {node: visit for nodes in self._replica.values() for visit, node in enumerate(nodes)}
        self._grades: dict[Node, Grade] = {}

    def counterparts(self, node: Node) -> list[Node]:
        """Return the whole batch's results of the same operation at the same line, the likeliest first."""
        theirs, ours = self._whole[node.key], self._replica[node.key]
        visit = self._visits.get(node, len(ours))
        if len(theirs) == len(ours):
            return theirs[visit : visit + 1]
        # A loop over samples or experts runs another number of times.
        return (theirs[visit:] + theirs[:visit])[:_MAX_CANDIDATES]

    def grade(self, node: Node) -> Grade:
        """Return the best grade that a result gets against any of its counterparts."""
        if node not in self._grades:
            sketches = (other.sketch for other in self.counterparts(node) if other.sketch and node.sketch)
            grades = (
                grade(node.sketch, whole, self._rows, self._size, self._tolerance) for whole in sketches if node.sketch
            )
            self._grades[node] = min(grades, default=Grade.UNKNOWN)
        return self._grades[node]

    def shapes(self, node: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Return a result's shape in the replica and on one device, or None if either is unknown."""
        other = next(iter(self.counterparts(node)), None)
        return (node.sketch.shape, other.sketch.shape) if node.sketch and other and other.sketch else None

    def _wrong_before(self, start: Node) -> list[Node]:
        """Return ``start`` and the results that it depends on through a chain of wrong ones, in execution order."""
        # In a wrong output the fault may be too small to show, as in a small column beside a large one.
        wrong, stack = set(), [start, *(start.parents if self.grade(start) == Grade.EXACT else ())]
        while stack:
            node = stack.pop()
            if node not in wrong and self.grade(node) > Grade.MOVED:
                wrong.add(node)
                stack += node.parents
        return sorted((node for node in wrong if self.grade(node) > Grade.UNKNOWN), key=lambda node: node.number)

    def root(self, start: Node) -> Node:
        """Return the first operation that went wrong on the way to ``start``."""
        node = next(iter(self._wrong_before(start)), start)
        # Rows that were moved do no harm until they meet rows that were not, or are returned.
        parents = _from_inputs(node.parents)
        moved = [parent for parent in parents if self.grade(parent) == Grade.MOVED]
        meets_unmoved = len(moved) < len(parents) or node.sources - {WEIGHTS}.union(
            *(parent.sources for parent in moved)
        )
        while moved and (meets_unmoved or self.grade(node) == Grade.MOVED):
            node, meets_unmoved = moved[0], True
            moved = [
                parent
                for parent in _from_inputs(node.parents)
                if self.grade(parent) not in (Grade.EXACT, Grade.UNKNOWN)
            ]
        return node

    def mixing(self, start: Node) -> Node | None:
        """Return the first operation that made a per-sample value wrong on the way to a reduction, or None."""
        for node in self._wrong_before(start):
            shapes = self.shapes(node)
            if self.grade(node) == Grade.DIFFERENT and shapes and shapes[0] != shapes[1]:
                return self.root(node)
        return None

    def first_wrong_per_sample(self, start: Node) -> tuple[Node, int] | None:
        """Return the first wrong value on the way to ``start`` that has a batch axis, and that axis."""
        for node in (*self._wrong_before(start), start):
            whole = next(
                (other.sketch.shape for other in self.counterparts(node) if other.sketch and other.is_float), ()
            )
            if len(self._whole[node.key]) < len(self._replica[node.key]) or self._whole[(*node.key[:3], 1)]:
                continue  # a correction is one tensor for each visit
            axes = [axis for axis, length in enumerate(whole) if length == self._size]
            if node.sketch and len(shape := node.sketch.shape) == len(whole) and (shape == whole or len(axes) != 1):
                axes = [
                    axis for axis, length in enumerate(whole) if shape[axis] * self._size == length * len(self._rows)
                ]
            if len(axes) == 1:
                return node, axes[0]
        return None

    def numbers_rows(self, node: Node) -> bool:
        """Return whether an operation makes or takes row numbers, as ``arange(len(x))`` gives.

        Those are integers that start as the whole batch's do, wherever the chunk lies.
        """
        for candidate in (node, *node.parents):
            other = next(iter(self.counterparts(candidate)), None)
            if candidate.sketch and other and other.sketch and not (candidate.is_float or candidate.sources):
                profile, whole = candidate.sketch.profiles[0], other.sketch.profiles[0]
                if len(profile) < len(whole) and torch.equal(profile, whole[: len(profile)]):
                    return True
        return False

    def lost_axis(self) -> Node | None:
        """Return the first result with another number of axes than on one device, or None."""
        nodes = (
            node for node in self.trace.nodes if (shapes := self.shapes(node)) and len(shapes[0]) != len(shapes[1])
        )
        return next(nodes, None)

    def laid_out(self, start: Node, axis: int) -> Node:
        """Return the operation that gave an output its axes up to ``axis``."""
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
    """Return the results that depend on an input, and not on weights alone."""
    return [node for node in nodes if node.sources - {WEIGHTS}]
