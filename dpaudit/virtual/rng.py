"""The RNG state of virtual GPUs that the CPU backs."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Generator, default_generator

from dpaudit.core.torch_private.modes import no_function_modes


class GpuRng:
    """The GPUs' RNG state. They share the host's generator, as a CPU run does, until they are seeded separately.

    So ``torch.cuda.manual_seed`` makes dropout repeat, and leaves the order of a shuffled loader alone.
    """

    def __init__(self) -> None:
        self.separate: Generator | None = None

    @property
    def generator(self) -> Generator:
        """The generator that the GPUs draw from now."""
        return self.separate or default_generator

    def seed(self, seed: int) -> None:
        """Emulate ``torch.cuda.manual_seed``."""
        self._follow(Generator().manual_seed(int(seed)))

    def restore(self, state: torch.Tensor) -> None:
        """Emulate ``torch.cuda.set_rng_state``."""
        with no_function_modes():
            if state.shape == default_generator.get_state().shape:
                self._follow(Generator().set_state(state))
            else:  # saved by a real GPU
                self.seed(zlib.crc32(bytes(state.tolist())))

    def _follow(self, generator: Generator) -> None:
        """Draw from this generator, or from the host's if the two are in the same state."""
        with no_function_modes():
            self.separate = None if torch.equal(generator.get_state(), default_generator.get_state()) else generator

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Put the GPUs' RNG state in the host's generator in the block, since the CPU's kernels draw from that."""
        generator, host = self.generator, default_generator.get_state()
        default_generator.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default_generator.get_state())
            default_generator.set_state(host)
