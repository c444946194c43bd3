"""The gradients that an audit sends back through the outputs."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from dpaudit.core.paths import KeyPath
from dpaudit.dp.emulator.runs import Forward, Run

Seed = Callable[[KeyPath, Tensor, Forward], Tensor | None]


class Seeds:
    """A random gradient for each output, and each replica's share of it.

    The shares must be known before the outputs are compared, so they follow from shapes: a slice, or for an output of
    the one-device shape a weight. Whether that was right is decided afterwards.
    """

    def __init__(
        self, skipped: Collection[KeyPath] = (), summed: Collection[KeyPath] = (), is_first: bool = False
    ) -> None:
        self.skipped, self.summed, self._is_first = skipped, summed, is_first
        # Nothing was sent: with batch norm, that is of use only once the statistics are held fixed.
        self.put_off = False
        self.whole: dict[KeyPath, Tensor] = {}

    def for_whole(self, path: KeyPath, output: Tensor, forward: Forward) -> Tensor | None:
        if path in self.skipped or output.layout != torch.strided or output.is_nested:
            return None
        generator = torch.Generator(output.device).manual_seed(zlib.crc32(str(path).encode()))
        self.whole[path] = (
            torch.empty_like(output).normal_(generator=generator) if output.dim() else torch.ones_like(output)
        )
        self.put_off = self._is_first and bool(forward.norms)
        return None if self.put_off else self.whole[path]

    def for_replicas(self, weights: Callable[[Forward], float]) -> Seed:
        offsets: Counter[KeyPath] = Counter()

        def share(path: KeyPath, output: Tensor, forward: Forward) -> Tensor | None:
            seed = self.whole.get(path)
            if seed is None or self.put_off or seed.dim() != output.dim():
                return None
            differing = [axis for axis in range(seed.dim()) if seed.shape[axis] != output.shape[axis]]
            if not differing:
                return (seed * (1 if path in self.summed else weights(forward))).to(output)
            axis, start = differing[0], offsets[path]
            offsets[path] += output.shape[axis]
            if len(differing) > 1 or offsets[path] > seed.shape[axis]:
                return None
            return seed.narrow(axis, start, output.shape[axis]).to(output)

        return share


class Sent(NamedTuple):
    """Two runs whose backward passes got the same seeds."""

    seeds: Seeds
    reference: Run
    replicas: Run
