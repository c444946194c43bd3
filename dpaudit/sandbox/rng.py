"""Saves and restores the RNG state of Python, NumPy and torch."""

import pickle
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.patches import Patch, patched
from dpaudit.report.records import Shape


class _AcceleratorGenerator:
    """The default generator of a device such as Apple's MPS, which torch offers only through functions."""

    def __init__(self, device: torch.device) -> None:
        module = getattr(torch, device.type)
        self.get_state = partial(module.get_rng_state, device)
        self.set_state = partial(module.set_rng_state, device=device)


def _has_other_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "cuda") and hasattr(getattr(torch, device.type, None), "get_rng_state")


class RandomState:
    """The saved RNG state of Python's, NumPy's and torch's global generators, and of any that the model holds."""

    def __init__(self, generators: Sequence[Any] = (), devices: Iterable[torch.device] = ()) -> None:
        """``devices`` are those of the model's tensors."""
        on_gpu = [
            *torch.cuda.default_generators,  # none until CUDA has started
            *map(_AcceleratorGenerator, filter(_has_other_generator, set(devices))),
        ]
        models_generators = [
            generator.bit_generator if isinstance(generator, np.random.Generator) else generator
            for generator in generators
            if not isinstance(generator, random.SystemRandom)
        ]
        self._generators: list[Any] = [random, np.random, torch.default_generator, *on_gpu, *models_generators]
        self._states = self._start = self._read()
        self.made_generator = False

    def _read(self) -> list[Any]:
        return [
            generator.state
            if isinstance(generator, np.random.BitGenerator)
            else (getattr(generator, "getstate", None) or generator.get_state)()
            for generator in self._generators
        ]

    def draw_constantly(self, value: float) -> None:
        """Make Python's and NumPy's generators return ``value``, as a share of their range, until ``restore``.

        One that cannot give a constant is seeded from it.
        """
        words = [_untempered(int(value * 2**32))] * 624
        for generator in self._generators:
            if generator is random or isinstance(generator, random.Random):
                generator.setstate((3, (*words, 0), None))
            elif isinstance(generator, np.random.BitGenerator):  # none of their states gives a constant
                generator.state = type(generator)(words[0]).state
            elif not isinstance(generator, torch.Generator | _AcceleratorGenerator):
                generator.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))
        self._start = self._read()

    def restore(self, input_shapes: Sequence[Shape] = ()) -> int:
        """Restore the saved state. Returns 0 if nothing was drawn, and else a hash that is equal for equal draws.

        torch's RNG state can move as far for a chunk as for the whole batch, on a GPU and with MKL. So its draws
        count as equal only for equal ``input_shapes``.
        """
        ends: list[Any] = [True] if self.made_generator else []
        self.made_generator = False
        for generator, before, start, now in zip(
            self._generators, self._states, self._start, self._read(), strict=True
        ):
            if not _same_state(start, now):
                ends.append((now.tolist(), repr(input_shapes)) if isinstance(now, Tensor) else now)
            elif _same_state(before, now):
                continue
            if isinstance(generator, np.random.BitGenerator):
                generator.state = before
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(before)
        self._start = self._states
        return hash(pickle.dumps(ends)) if ends else 0


def _untempered(output: int) -> int:
    """Return the word of a Mersenne Twister's state that gives this output."""
    for shift, mask in ((-18, 0xFFFFFFFF), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 0xFFFFFFFF)):
        word = output
        for _ in range(5):
            word = output ^ ((word << shift if shift > 0 else word >> -shift) & mask)
        output = word
    return output


def _same_state(before: Any, now: Any) -> bool:
    if isinstance(now, Tensor):
        return torch.equal(before, now)
    try:
        return bool(before == now)
    except ValueError:  # numpy's states hold arrays
        if isinstance(now, tuple):
            return all(map(np.array_equal, before, now))
        return pickle.dumps(before) == pickle.dumps(now)


def _imports_under_way() -> int:
    return sum(frame.f_code.co_name == "<module>" for frame in frames.outwards())


@contextmanager
def unseeded_generators_fixed(state: RandomState) -> Iterator[None]:
    """Give a fixed seed to each generator that this thread makes without one, and count that as a draw."""
    thread, outer = threading.get_ident(), _imports_under_way()

    def is_made_by_forward() -> bool:
        """Return False in other threads, and during an import, whose generators outlive the audit."""
        return threading.get_ident() == thread and _imports_under_way() == outer

    def fixed_entropy(original: Any) -> Any:
        def randbits(count: int) -> int:
            if not is_made_by_forward():
                return original(count)
            state.made_generator = True
            return 0

        return randbits

    def fixed_seed(original: Any) -> Any:
        def seed(generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
            if is_made_by_forward():
                state.made_generator, a = True, 0 if a is None else a
            original(generator, a, *args, **kwargs)

        return seed

    with patched([Patch(np.random.bit_generator, "randbits", fixed_entropy), Patch(random.Random, "seed", fixed_seed)]):
        yield
