"""Compares one optimizer step, and then gives the reference the ranks' gradients and weights, so that it goes on from
the same point."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.compare.events import weights
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import Pair
from dpaudit.core import numerics, tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class Difference(NamedTuple):
    names: list[str]  # of the tensors that differ, the worst first
    norms: Pair  # of the worst
    gap: float  # of the worst
    whole: float  # the relative difference of all together
    totals: Pair
    factor: float | None


def _flat(values: Tensors, name: str, like: Tensor) -> Tensor:
    tensor = values.get(name)
    if tensor is None or tensor.shape != like.shape:
        tensor = torch.zeros_like(like)
    tensor = weights.on_host(numerics.dense(tensor))
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))


def _finite_norm(tensor: Tensor) -> float:
    norm = numerics.norm([tensor])
    return norm if math.isfinite(norm) else numerics.norm([tensor.nan_to_num(0, 0, 0)])


def difference(many: Tensors, one: Tensors, rounding: float, peak: float = 0.0) -> Difference:
    """A tensor that one side lacks is zero. Next to the largest, or to an earlier ``peak``, small ones are noise."""
    with private_dispatcher.unobserved():
        rows = {}
        for name, like in {**many, **one}.items():
            both = _flat(many, name, like), _flat(one, name, like)
            rows[name] = [numerics.norm([numerics.distance(*both)]), *map(_finite_norm, both)]
    apart_all, *totals = (math.hypot(*(row[at] for row in rows.values())) for at in range(3))
    allowed = tolerances.half_the_digits(rounding)
    floor_share = max(allowed * tolerances.NOISE_FLOOR_SHARE, tolerances.FEW_ROUNDINGS * rounding)
    floor = floor_share * max(totals[1], peak * tolerances.PEAK_SHARE)

    def differs(apart: float, theirs: float, ours: float) -> bool:
        if apart > allowed * ours + floor:
            return True
        is_visible = apart > 2 * allowed * ours > floor * tolerances.FACTOR_BELOW_FLOOR
        return is_visible and _factor(apart, theirs, ours, allowed) is not None

    names = sorted((name for name, row in rows.items() if differs(*row)), key=lambda name: -rows[name][0])
    whole = apart_all / totals[1] if totals[1] else float(apart_all > 0)
    if not names:
        return Difference([], Pair(0, 0), 0.0, whole, Pair(*totals), None)
    apart, theirs, ours = rows[names[0]]
    sides = [math.hypot(*(rows[name][at] for name in names)) for at in range(3)]
    factor = _factor(sides[0], sides[1], sides[2], allowed)
    if factor and math.isclose(_factor(apart_all, totals[0], totals[1], allowed) or 0, factor, rel_tol=allowed / 2):
        # Those that are too small for the factor to show are no exceptions.
        hidden = tolerances.FACTOR_HIDDEN_BY_FLOOR * floor
        names += [name for name in rows if name not in names and rows[name][2] * abs(1 - factor) <= hidden]
    return Difference(names, Pair(theirs, ours), apart / max(ours or theirs, 1e-300), whole, Pair(*totals), factor)


def is_slight(apart: Difference, rounding: float) -> bool:
    """Whether activations that rounding put on the other side of a kink could do as much."""
    kinds = (numerics.FLOAT32, numerics.TEN_BITS, numerics.BFLOAT16)
    allowed = next((kind for kind in kinds if rounding <= kind.rounding), kinds[-1]).gradient_tolerance
    allowed_in_one_tensor = min(tolerances.SLIGHT_TENSOR_FACTOR * allowed, tolerances.SLIGHT_TENSOR_LIMIT)
    return apart.whole < allowed and apart.gap < allowed_in_one_tensor


def _factor(apart: float, theirs: float, ours: float, allowed: float) -> float | None:
    """If one vector is a multiple of the other, by the three sides of their triangle."""
    if not (ours and theirs and math.isfinite(apart)):
        return None
    cosine = (theirs**2 + ours**2 - apart**2) / (2 * theirs * ours)
    most_sine = min(max(allowed, tolerances.PARALLEL_SINE), abs(theirs / ours - 1) / 2)
    return theirs / ours if 1 - cosine**2 <= most_sine**2 and cosine > 0 else None


def is_reordered(theirs: Tensor, ours: Tensor, allowed: float) -> bool:
    """A queue of samples holds the same in another order."""
    with private_dispatcher.unobserved():
        if theirs.shape != ours.shape or theirs.is_complex():
            return False
        left, right = (weights.on_host(one).to_dense().flatten().double().sort().values for one in (theirs, ours))
        return not numerics.gap(left, right, allowed).outliers


def minus(after: Tensors, before: Mapping[str, Any]) -> dict[str, Tensor]:
    with private_dispatcher.unobserved():
        return {name: _flat(after, name, like) - _flat(before, name, like) for name, like in before.items()}
