"""The random numbers of virtual GPUs that the CPU backs."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Generator, default_generator

from dpaudit.core.torch_private.modes import no_function_modes


class RandomStream:
    """The GPUs draw from the host's generator, as a plain CPU run does, until they are given a state of their own.

    So ``torch.cuda.manual_seed`` makes dropout repeat, and leaves the order of a shuffled loader alone.
    """

    def __init__(self) -> None:
        self.own: Generator | None = None

    @property
    def generator(self) -> Generator:
        return self.own or default_generator

    def seed(self, seed: int) -> None:
        self._follow(Generator().manual_seed(int(seed)))

    def restore(self, state: torch.Tensor) -> None:
        with no_function_modes():
            if state.shape == default_generator.get_state().shape:
                self._follow(Generator().set_state(state))
            else:  # saved by a real GPU
                self.seed(zlib.crc32(bytes(state.tolist())))

    def _follow(self, generator: Generator) -> None:
        with no_function_modes():
            self.own = None if torch.equal(generator.get_state(), default_generator.get_state()) else generator

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Lend the GPUs' own state to the host's generator, which the CPU's kernels draw from."""
        generator, host = self.generator, default_generator.get_state()
        default_generator.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default_generator.get_state())
            default_generator.set_state(host)
