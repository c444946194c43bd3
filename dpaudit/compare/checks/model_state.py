"""Compares the buffers and weights that the script has changed outside the optimizer, such as an EMA or a queue."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpaudit.compare.checks import differences
from dpaudit.compare.checks.rounding import is_half_precision, of_dtype
from dpaudit.compare.events import weights
from dpaudit.compare.events.weights import Sketch, Tensors
from dpaudit.compare.evidence import Pair, StateGap
from dpaudit.compare.reference import last_writer
from dpaudit.core import numerics, tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class RankState(NamedTuple):
    """What the ranks have told of their tensors."""

    sent: Tensors  # the values of those that changed in this window
    sent_before: Tensors  # the same for the window before
    sketches: Mapping[str, Sketch]  # of all that are not sharded
    orders: Sequence[Sequence[int]]  # where the reference's samples are among theirs, in the latest batches


def compare(tensors: Tensors, ranks: RankState, rounding: float, step: int, synchronised_at: int) -> StateGap | None:
    """Return the gap between the reference's ``tensors`` and the ranks', if there is one.

    ``synchronised_at`` is the first moment since the reference last took the ranks' values.
    """
    values, allowed = weights.read(tensors), tolerances.half_the_digits(rounding)
    sketches = weights.sketches({name: value for name, value in values.items() if name not in ranks.sent})

    def differs(name: str) -> bool:
        write = last_writer.of(tensors[name])
        if write and write.is_draw and write.moment >= synchronised_at > 0:
            return False  # it has been initialised anew, as for another fold
        # A buffer may have forward's rounding in it. An average of the weights has only that of its own dtype.
        least = of_dtype(values[name].dtype) if isinstance(tensors[name], nn.Parameter) else rounding
        if name in ranks.sent:
            return _differs(ranks.sent[name], values[name], ranks.sent_before.get(name), rounding, least)
        most = tolerances.half_the_digits(least) * sketches[name][1]
        return name in ranks.sketches and math.dist(ranks.sketches[name], sketches[name]) > most

    with private_dispatcher.unobserved():
        names = list(filter(differs, values))
        moved = {
            name: moved_rows(ranks.sent[name], values[name], allowed, ranks.orders)
            for name in names
            if name in ranks.sent
        }
        # A queue of labels is in the order of the queue of features beside it.
        has_queue = any(rows and rows.are_distinct for rows in moved.values())
        names = [name for name in names if not ((rows := moved.get(name)) and (has_queue or rows.are_a_batch))]
        if not names:
            return None
        first = names[0]
        norm, place = weights.norms({first: values[first]})[first], last_writer.place(tensors[first])
        if (theirs := ranks.sent.get(first)) is None:
            return StateGap(step, tuple(names), Pair(ranks.sketches[first][1], norm), place)
        outliers = numerics.gap(theirs, values[first], allowed).outliers if theirs.shape == values[first].shape else 0
        norms = Pair(weights.norms({first: theirs})[first], norm)
        return StateGap(step, tuple(names), norms, place, outliers, theirs.numel())


def _differs(theirs: Tensor, ours: Tensor, before: Tensor | None, rounding: float, least: float) -> bool:
    """Return whether two tensors differ as a whole, in what has changed since ``before``, or in one element.

    ``least`` is the rounding that the tensor has however little it changes.
    """
    if (difference := differences.difference({"": theirs}, {"": ours}, rounding)).names:
        return True
    if theirs.shape != ours.shape or not difference.whole:
        return False
    allowed = differences.precision_of(rounding).gradient_tolerance
    if before is not None and before.shape == ours.shape:  # a slow average hardly moves in one step
        change = numerics.norm(differences.minus({"": theirs}, {"": before}).values())
        norm = difference.totals.one_device
        if difference.whole * norm > allowed * change + tolerances.FEW_ROUNDINGS * least * norm:
            return True
    # In half precision an argmax tips over now and then, and with it a single count or centroid.
    is_fine = not is_half_precision(rounding) and numerics.is_inexact(ours)
    return is_fine and numerics.gap(theirs, ours, allowed).outliers > 0


class MovedRows(NamedTuple):
    """Rows that both runs have, but in other places."""

    are_a_batch: bool  # they are one stretch, in the order of the samples of a batch
    are_distinct: bool  # so many values cannot be the same by chance, as those of two masks can


def moved_rows(theirs: Tensor, ours: Tensor, allowed: float, orders: Sequence[Sequence[int]]) -> MovedRows | None:
    """Return the rows along some axis that were only moved, as a queue's samples may be, or None if more differs."""
    if theirs.shape != ours.shape or theirs.is_complex():
        return None
    left, right = (weights.on_host(tensor).to_dense().double() for tensor in (theirs, ours))
    for axis in range(left.ndim):
        rows = [tensor.movedim(axis, 0).reshape(left.shape[axis], -1) for tensor in (left, right)]
        distances, sizes = (rows[0] - rows[1]).norm(dim=1), rows[1].norm(dim=1)
        places = (distances > allowed * sizes).nonzero().flatten()
        if not len(places):
            continue
        # The elements, and the rows' projections on a fixed direction, must be the same in any order.
        direction = torch.arange(rows[0].shape[1], dtype=torch.float64, device="cpu").square().cos()
        elements = [side[places].flatten().sort().values for side in rows]
        projections = [(side[places] @ direction).sort().values for side in rows]
        is_same_rows = (projections[0] - projections[1]).norm() <= allowed * sizes[places].norm()
        if is_same_rows and not numerics.gap(elements[0], elements[1], allowed).outliers:
            are_a_batch = any(_is_batch(rows[0], rows[1], places, order, allowed) for order in orders)
            return MovedRows(are_a_batch, len(elements[1].unique()) > max(2, len(places) / 2))
    return None


def _is_batch(theirs: Tensor, ours: Tensor, places: Tensor, order: Sequence[int], allowed: float) -> bool:
    """Return whether the rows at ``places`` lie in a stretch that ``order`` maps from one run to the other.

    The stretch may wrap around the end.
    """
    if len(order) > len(ours):
        return False
    offsets = torch.arange(len(order), device="cpu")
    for start in places[0] - offsets:
        stretch = (start + offsets) % len(ours)
        is_inside = bool(((places - start) % len(ours) < len(order)).all())
        if is_inside and not numerics.gap(theirs[stretch[list(order)]], ours[stretch], allowed).outliers:
            return True
    return False
