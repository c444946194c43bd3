"""Compares a model's initial weights in the two runs. Another draw from the same distribution is as good a start."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dpaudit.compare.checks import differences
from dpaudit.compare.events import weights
from dpaudit.compare.evidence import InitialWeightsGap, Pair
from dpaudit.compare.reference import last_writer
from dpaudit.core import tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class InitialWeightsCheck:
    """Compares each new model, and learns from its large tensors whether the runs were seeded alike."""

    def __init__(self) -> None:
        self._seeded_alike: bool | None = None

    def repeated(
        self, names: Sequence[str], theirs: weights.Tensors, tensors: weights.Tensors, step: int
    ) -> InitialWeightsGap | None:
        """Return the gap for those of the model's tensors for whose parts all ranks have drawn the same values."""
        if not (names := [name for name in names if name in tensors]):
            return None
        norms = weights.norms({"many": theirs[names[0]], "one_device": tensors[names[0]]})
        return InitialWeightsGap(step, tuple(names), Pair(**norms), last_writer.place(tensors[names[0]]), True)

    def compare(self, theirs: weights.Tensors, tensors: weights.Tensors, step: int) -> InitialWeightsGap | None:
        """Return the tensors whose start no other seed explains, or None.

        Those too small to tell count only if the runs were seeded alike.
        """
        ours, differing, small = weights.read(tensors), [], []
        for name in [name for name in ours if name in theirs and _is_comparable(theirs[name], ours[name])]:
            if (write := last_writer.of(tensors[name])) is None or "empty" in write.operation:
                continue
            rounding = max(torch.finfo(ours[name].dtype).eps, tolerances.FLOAT32.rounding)
            if not differences.difference({name: theirs[name]}, {name: ours[name]}, rounding).names:
                if write.is_draw and self._seeded_alike is None:
                    self._seeded_alike = True
            elif not _may_be_another_draw(theirs[name], ours[name]):
                differing.append(name)
            elif write.is_draw or ours[name].numel() >= tolerances.ENOUGH_FOR_SPREAD:
                self._seeded_alike = False
            else:
                small.append(name)
        if not (names := differing + (small if self._seeded_alike else [])):
            return None
        norms = weights.norms({"many": theirs[names[0]], "one_device": ours[names[0]]})
        return InitialWeightsGap(step, tuple(names), Pair(**norms), last_writer.place(tensors[names[0]]))


def _is_comparable(theirs: Tensor, ours: Tensor) -> bool:
    with private_dispatcher.unobserved():
        return theirs.shape == ours.shape and ours.is_floating_point() and ours.layout == torch.strided


def _may_be_another_draw(theirs: Tensor, ours: Tensor) -> bool:
    """Return whether the tensors have the same spread and are not the same draw, or are too small to tell."""
    with private_dispatcher.unobserved():
        both = torch.stack([weights.on_host(tensor).flatten().float() for tensor in (theirs, ours)])
        if (size := both.shape[1]) < 2:
            return True
        their_spread, our_spread = both.std(1).tolist()
        if not (their_spread and our_spread):
            return False
        if size < tolerances.ENOUGH_FOR_SPREAD:
            return True
        allowed = max(tolerances.SPREAD_ERRORS / math.sqrt(size), tolerances.LEAST_SPREAD_GAP)
        has_its_spread = abs(math.log(their_spread / our_spread)) < allowed
        return has_its_spread and not float(both.corrcoef()[0, 1]) > tolerances.SAME_DRAW_CORRELATION
