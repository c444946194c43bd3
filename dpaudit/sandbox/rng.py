"""The state of the random number generators, saved and put back."""

import pickle
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.patches import Patch, patched


class RandomState:
    """The state of Python's, numpy's and torch's generators, and of any that the model holds."""

    def __init__(self, generators: Sequence[Any] = ()) -> None:
        on_gpu = torch.cuda.default_generators  # none until CUDA has started
        own = [generator for generator in generators if not isinstance(generator, random.SystemRandom)]
        self._generators: list[Any] = [random, np.random, torch.default_generator, *on_gpu, *own]
        self._states = self._read()
        self.made_generator = False

    def _read(self) -> list[Any]:
        return [
            g.bit_generator.state
            if isinstance(g, np.random.Generator)
            else (getattr(g, "getstate", None) or g.get_state)()
            for g in self._generators
        ]

    def restore(self) -> bool:
        """Go back to the saved state. True if numbers had been drawn."""
        drawn, self.made_generator = self.made_generator, False
        for generator, before, now in zip(self._generators, self._states, self._read(), strict=True):
            if _same_state(before, now):
                continue
            drawn = True
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = before
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(before)
        return drawn


def _same_state(before: Any, now: Any) -> bool:
    if isinstance(now, Tensor):
        return torch.equal(before, now)
    try:
        return bool(before == now)
    except ValueError:  # numpy's states hold arrays
        return pickle.dumps(before) == pickle.dumps(now)


@contextmanager
def unseeded_generators_fixed(state: RandomState) -> Iterator[None]:
    """A generator that this thread makes without a seed gets the same one each time, and counts as a draw."""
    thread = threading.get_ident()

    def fixed_entropy(original: Any) -> Any:
        def randbits(count: int) -> int:
            if threading.get_ident() != thread:
                return original(count)
            state.made_generator = True
            return 0

        return randbits

    def fixed_seed(original: Any) -> Any:
        def seed(generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() == thread:
                state.made_generator, a = True, 0 if a is None else a
            original(generator, a, *args, **kwargs)

        return seed

    with patched([Patch(np.random.bit_generator, "randbits", fixed_entropy), Patch(random.Random, "seed", fixed_seed)]):
        yield
