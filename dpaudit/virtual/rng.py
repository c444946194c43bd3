"""The RNG state of virtual GPUs that the CPU backs."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Generator, default_generator

from dpaudit.core import taps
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


def host_digest() -> int:
    """Return a checksum of the host's RNG state."""
    with no_function_modes():
        return zlib.crc32(default_generator.get_state().numpy().tobytes())


@contextmanager
def as_one_draw(seed: int, always: bool = False) -> Iterator[None]:
    """Draw from this seed in the block. If anything is drawn, or ``always``, the host moves on by one number.

    So ranks whose hosts agree still do afterwards, whatever the sizes of their draws, as they would with real GPUs.
    """
    state = default_generator.get_state()
    default_generator.manual_seed(seed)
    seeded = host_digest()
    try:
        yield
    finally:
        has_drawn = host_digest() != seeded
        default_generator.set_state(state)
        if has_drawn or always:
            with taps.paused(), no_function_modes():
                torch.rand(1, device="cpu")
