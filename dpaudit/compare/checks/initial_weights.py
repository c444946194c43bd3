"""Whether a model starts as it does on one device. Another draw from the same distribution is as good a start."""

import math

import torch
from torch import Tensor

from dpaudit.compare.checks import differences
from dpaudit.compare.events import weights
from dpaudit.compare.evidence import InitialWeightsGap, Pair
from dpaudit.compare.reference import last_writer
from dpaudit.core import tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class InitialWeightsCheck:
    def __init__(self) -> None:
        self._seeded_alike: bool | None = None

    def compare(self, theirs: weights.Tensors, tensors: weights.Tensors, step: int) -> InitialWeightsGap | None:
        own, differing, small = weights.read(tensors), [], []
        for name in [name for name in own if name in theirs and _is_comparable(theirs[name], own[name])]:
            if (stamp := last_writer.of(tensors[name])) is None or "empty" in stamp.operation:
                continue
            rounding = max(torch.finfo(own[name].dtype).eps, tolerances.FLOAT32.rounding)
            if not differences.difference({name: theirs[name]}, {name: own[name]}, rounding).names:
                if stamp.is_draw and self._seeded_alike is None:
                    self._seeded_alike = True
            elif not _may_be_another_draw(theirs[name], own[name]):
                differing.append(name)
            elif stamp.is_draw or own[name].numel() >= tolerances.ENOUGH_FOR_SPREAD:
                self._seeded_alike = False
            else:
                small.append(name)
        if not (names := differing + (small if self._seeded_alike else [])):
            return None
        norms = weights.norms({"many": theirs[names[0]], "one": own[names[0]]})
        return InitialWeightsGap(step, tuple(names), Pair(**norms), last_writer.place(tensors[names[0]]))


def _is_comparable(theirs: Tensor, own: Tensor) -> bool:
    with private_dispatcher.unobserved():
        return theirs.shape == own.shape and own.is_floating_point() and own.layout == torch.strided


def _may_be_another_draw(theirs: Tensor, own: Tensor) -> bool:
    with private_dispatcher.unobserved():
        both = torch.stack([weights.on_host(one).flatten().float() for one in (theirs, own)])
        if (size := both.shape[1]) < 2:
            return True
        many, one = both.std(1).tolist()
        if not (many and one):
            return False
        if size < tolerances.ENOUGH_FOR_SPREAD:
            return True
        allowed = max(tolerances.SPREAD_ERRORS / math.sqrt(size), tolerances.LEAST_SPREAD_GAP)
        has_its_spread = abs(math.log(many / one)) < allowed
        return has_its_spread and not float(both.corrcoef()[0, 1]) > tolerances.SAME_DRAW_CORRELATION
