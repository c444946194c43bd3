"""The gradients that an audit sends back through the outputs: ``grad_outputs``, in the words of autograd."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from dpaudit.core.paths import KeyPath
from dpaudit.dp.emulator.runs import Forward, Run

GradOutputFunction = Callable[[KeyPath, Tensor, Forward], Tensor | None]


class GradOutputs:
    """A random gradient for each output, and each replica's share of it.

    The shares must be known before the outputs are compared, so they follow from shapes: a slice, or for an output of
    the one-device shape a weight. Whether that was right is decided afterwards.
    """

    def __init__(
        self, skipped: Collection[KeyPath] = (), summed: Collection[KeyPath] = (), is_first: bool = False
    ) -> None:
        """``skipped`` outputs get no gradient. Each replica gets the whole gradient of a ``summed`` one."""
        self.skipped, self.summed, self._is_first = skipped, summed, is_first
        # Nothing was sent: with batch norm, that is of use only once the statistics are held fixed.
        self.deferred = False
        self.whole: dict[KeyPath, Tensor] = {}

    def for_whole(self, path: KeyPath, output: Tensor, forward: Forward) -> Tensor | None:
        """Draw, keep and return the gradient for a one-device output. None if nothing is to be sent."""
        if path in self.skipped or output.layout != torch.strided or output.is_nested:
            return None
        generator = torch.Generator(output.device).manual_seed(zlib.crc32(str(path).encode()))
        self.whole[path] = (
            torch.empty_like(output).normal_(generator=generator) if output.dim() else torch.ones_like(output)
        )
        self.deferred = self._is_first and bool(forward.norms)
        return None if self.deferred else self.whole[path]

    def for_replicas(self, weights: Callable[[Forward], float]) -> GradOutputFunction:
        """Return a function that gives each replica its share of an output's gradient."""
        offsets: Counter[KeyPath] = Counter()

        def share(path: KeyPath, output: Tensor, forward: Forward) -> Tensor | None:
            gradient = self.whole.get(path)
            if gradient is None or self.deferred or gradient.dim() != output.dim():
                return None
            differing = [axis for axis in range(gradient.dim()) if gradient.shape[axis] != output.shape[axis]]
            if not differing:
                return (gradient * (1 if path in self.summed else weights(forward))).to(output)
            axis, start = differing[0], offsets[path]
            offsets[path] += output.shape[axis]
            if len(differing) > 1 or offsets[path] > gradient.shape[axis]:
                return None
            return gradient.narrow(axis, start, output.shape[axis]).to(output)

        return share


class BackwardRuns(NamedTuple):
    """The one-device run and the split run whose backward passes got the same output gradients."""

    grad_outputs: GradOutputs
    reference: Run
    replicas: Run
