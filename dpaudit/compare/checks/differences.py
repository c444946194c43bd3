"""Measures how two sets of named tensors differ: in which tensors, by how much, and whether by a constant factor."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.compare.checks.rounding import Tolerance
from dpaudit.compare.events import weights
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import Pair
from dpaudit.core import numerics, tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher

_BLOCK = 2**18  # elements that are subtracted at a time, so that the result stays in the processor's cache
_PLAIN_NORMS = 1e-8, 1e15  # between these, no element is infinite and no square that matters leaves float32's range


class Difference(NamedTuple):
    """How the ranks' tensors differ from the reference's. ``totals`` are the norms of all tensors together."""

    names: list[str]  # of the tensors that differ, the worst first
    norms: Pair  # of the worst
    gap: float  # of the worst
    whole: float  # the relative difference of all together
    totals: Pair
    factor: float | None
    standout: float = 0.0  # if none differs: the largest relative difference of one, with a floor under its norm


def _flat(values: Tensors, name: str, like: Tensor) -> Tensor:
    """Return the named tensor as a real vector on the CPU, or zeros if it is missing or has another shape."""
    tensor = values.get(name)
    if tensor is None or tensor.shape != like.shape:
        tensor = torch.zeros_like(like)
    tensor = weights.on_host(numerics.dense(tensor))
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))


def _finite_norm(tensor: Tensor) -> float:
    norm = numerics.norm([tensor])
    return norm if math.isfinite(norm) else numerics.norm([tensor.nan_to_num(0, 0, 0)])


def _distance_and_norms(theirs: Tensor, ours: Tensor) -> list[float]:
    """Return the norm of two vectors' difference, and the norms of their finite elements."""
    blocks = zip(theirs.split(_BLOCK), ours.split(_BLOCK), strict=True) if len(ours) > _BLOCK else [(theirs, ours)]
    by_block = [[float(torch.linalg.vector_norm(part)) for part in (a - b, a, b)] for a, b in blocks]
    distance, *norms = (math.hypot(*column) for column in zip(*by_block, strict=True))
    if all(_PLAIN_NORMS[0] < norm < _PLAIN_NORMS[1] for norm in norms):
        return [distance, *norms]
    return [numerics.norm([numerics.distance(theirs, ours)]), _finite_norm(theirs), _finite_norm(ours)]


def difference(
    many: Tensors, one_device: Tensors, rounding: float, peak: float = 0.0, measured: Tolerance | None = None
) -> Difference:
    """Return how ``many`` differs from ``one_device`` beyond rounding.

    A tensor that one side lacks is zero. Next to the largest tensors, or to an earlier ``peak`` norm, small ones are
    noise. A ``measured`` tolerance takes the place of the one that ``rounding`` gives.
    """
    with private_dispatcher.unobserved():
        sizes = {
            name: _distance_and_norms(_flat(many, name, like), _flat(one_device, name, like))
            for name, like in {**many, **one_device}.items()
        }
    total_distance, *totals = (math.hypot(*(triple[side] for triple in sizes.values())) for side in range(3))
    allowed = tolerances.half_the_digits(rounding)
    floor_share = max(allowed * tolerances.NOISE_FLOOR_SHARE, tolerances.FEW_ROUNDINGS * rounding)
    floor = floor_share * max(totals[1], peak * tolerances.PEAK_SHARE)

    if measured:
        allowed = min(allowed, tolerances.GRADIENT_NOISE_FACTOR * measured.whole + measured.kinks)
        floor = measured.whole * totals[1]

    def differs(name: str, distance: float, theirs: float, ours: float) -> bool:
        if measured:
            return distance > measured.shares.get(name, math.inf) * totals[1] + measured.kinks * ours
        if distance > allowed * ours + floor:
            return True
        is_visible = distance > 2 * allowed * ours > floor * tolerances.FACTOR_BELOW_FLOOR
        return is_visible and _factor(distance, theirs, ours, allowed) is not None

    names = sorted((name for name, triple in sizes.items() if differs(name, *triple)), key=lambda name: -sizes[name][0])
    whole = total_distance / totals[1] if totals[1] else float(total_distance > 0)
    if not names:
        least = tolerances.DOUBTFUL_FLOOR * totals[1]
        standout = max((distance / (ours + least) for distance, _, ours in sizes.values() if least), default=0.0)
        return Difference([], Pair(0, 0), 0.0, whole, Pair(*totals), None, standout)
    distance, theirs, ours = sizes[names[0]]
    sides = [math.hypot(*(sizes[name][side] for name in names)) for side in range(3)]
    factor = _factor(sides[0], sides[1], sides[2], allowed)
    if factor and math.isclose(
        _factor(total_distance, totals[0], totals[1], allowed) or 0, factor, rel_tol=allowed / 2
    ):
        # Those that are too small for the factor to show are no exceptions.
        hidden = tolerances.FACTOR_HIDDEN_BY_FLOOR * floor
        names += [name for name in sizes if name not in names and sizes[name][2] * abs(1 - factor) <= hidden]
    return Difference(names, Pair(theirs, ours), distance / max(ours or theirs, 1e-300), whole, Pair(*totals), factor)


def precision_of(rounding: float) -> tolerances.Precision:
    """Return the finest format that rounds at least this much."""
    precisions = (tolerances.FLOAT32, tolerances.TEN_BITS, tolerances.BFLOAT16)
    return next((precision for precision in precisions if rounding <= precision.rounding), precisions[-1])


def is_slight(difference: Difference, rounding: float, kinks: float = math.inf) -> bool:
    """Return whether activations that rounding put on the other side of a kink, such as ReLU's, could do as much.

    ``kinks`` is the share of the gradient that they are measured to change in a usual step.
    """
    allowed = min(precision_of(rounding).gradient_tolerance, kinks)
    allowed_in_one_tensor = min(tolerances.SLIGHT_TENSOR_FACTOR * allowed, tolerances.SLIGHT_TENSOR_LIMIT)
    return difference.whole < allowed and difference.gap < allowed_in_one_tensor


def is_scaled(difference: Difference, rounding: float, peak: float) -> bool:
    """Return whether all tensors together differ by a factor, which rounding does not cause however large it is.

    Only the few roundings that all elements share do, such as that of a mean's divisor.
    """
    theirs, ours = difference.totals
    least = max(tolerances.FRESH_ROUNDINGS * rounding, tolerances.EXACT_FACTOR)
    is_far = abs(theirs - ours) > least * max(ours, peak * tolerances.PEAK_SHARE)
    return is_far and _factor(difference.whole * ours, theirs, ours, math.inf) is not None


def _factor(distance: float, theirs: float, ours: float, allowed: float) -> float | None:
    """Return the factor if one vector is a multiple of the other, or else None, from their distance and their norms."""
    if not (ours and theirs and math.isfinite(distance)):
        return None
    cosine = (theirs**2 + ours**2 - distance**2) / (2 * theirs * ours)
    most_sine = min(max(allowed, tolerances.PARALLEL_SINE), abs(theirs / ours - 1) / 2)
    return theirs / ours if 1 - cosine**2 <= most_sine**2 and cosine > 0 else None


def minus(after: Tensors, before: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return ``after - before`` for each name, as flat vectors."""
    with private_dispatcher.unobserved():
        return {name: _flat(after, name, like) - _flat(before, name, like) for name, like in before.items()}
