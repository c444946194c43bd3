"""The RNG state of Python and NumPy, which is passed on whole."""

import multiprocessing
import os
import random
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch


class RngDigest(NamedTuple):
    """Hashes of the RNG states of ``random`` and ``numpy.random``, equal for equal states."""

    random: int
    numpy: int


class HostRngState:
    """A snapshot of Python's and NumPy's global generators, whose draws are not seen one by one."""

    def __init__(self) -> None:
        numpy: Any = np.random.get_state()
        self._states = random.getstate(), numpy
        self.digest = RngDigest(hash(self._states[0][1]), hash((numpy[2:4], zlib.crc32(numpy[1]))))

    def restore(self) -> None:
        """Set both generators to this snapshot."""
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])

    @staticmethod
    def seed(seed: int) -> None:
        """Seed both generators."""
        random.seed(seed)
        np.random.seed(seed % 2**32)


def seed_everything(seed: int) -> None:
    """Seed torch's CPU generator, Python's and NumPy's."""
    torch.default_generator.manual_seed(seed % 2**64)
    HostRngState.seed(seed)


def seed_process(seed: int) -> None:
    """Seed this process by its place in the job.

    What the script leaves unseeded is then alike on the first rank and in the reference, differs between the ranks,
    and repeats from run to run.
    """
    rank = int(os.environ.get("RANK", os.environ.get("LOCAL_RANK")) or 0)
    name = multiprocessing.current_process().name  # a spawned rank may not know its rank yet
    seed_everything(seed + rank + (0 if name == "MainProcess" else zlib.crc32(name.encode())))
