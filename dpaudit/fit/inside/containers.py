"""Finds the user's lists that collect tensors on a GPU, and tells for how long they will go on growing."""

import inspect
import math
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from dpaudit.core import frames, trees
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.fit.evidence import Bounded, Loop
from dpaudit.fit.inside import user_source
from dpaudit.fit.inside.ledger import entry_of


def _locals(frame: FrameType) -> dict[str, Any]:
    """Return a frame's variables. Before Python 3.13 a function keeps that copy, which would keep tensors alive."""
    variables = dict(snapshot := frames.variables(frame))
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and {"locals", "vars"}.isdisjoint(frame.f_code.co_names):
        snapshot.clear()
    return variables


def _is_users(value: Any) -> bool:
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return type(value) is Namespace or (isinstance(file, str) and frames.code_owner(file) == frames.USER)


def _variables() -> Iterator[tuple[str, Any]]:
    """Yield the variables of the user's frames, and the attributes of the user's objects among them."""
    for frame in frames.outwards():
        if frames.code_owner(frame.f_code.co_filename) == frames.USER:
            for name, value in (frame.f_globals | _locals(frame)).items():
                yield name, value
                if _is_users(value):
                    yield from list(getattr(value, "__dict__", {}).items())


def _bytes_on_gpu(item: Any) -> float:
    """Return the bytes that an item holds on GPUs. With a graph it may hold any number."""
    with no_function_modes():
        tensors = trees.tensors_in(item.values() if type(item) is dict else [item])
        return sum(map(_held_by, tensors))


def _held_by(tensor: Tensor) -> float:
    if tensor.grad_fn is not None:
        return math.inf
    entry = entry_of(tag_carrier(tensor))
    return entry.block.size if entry and entry.block.gpu is not None else 0


class Containers:
    """Compares the lengths of the user's lists from one batch of a loop to the next, or from step to step."""

    def __init__(self) -> None:
        self._lengths: dict[Loop | None, dict[str, int]] = {}

    def look(self, loop: Loop | None, steps: int) -> Bounded | None:
        """Return what the lists that will stop growing have gained since the last look, or None if there are none."""
        variables = list(_variables())
        lists = {name: value for name, value in variables if type(value) in (list, deque)}
        numbers = {name: value for name, value in variables if type(value) is int}
        earlier, self._lengths[loop] = self._lengths.get(loop, {}), {name: len(lists[name]) for name in lists}
        size, looks = 0.0, 0
        for name, items in lists.items():
            gained = len(items) - earlier.get(name, len(items))
            if gained <= 0 or not (held := sum(_bytes_on_gpu(items[-back]) for back in range(1, gained + 1))):
                continue
            per_step = -(-len(items) // max(steps, 1))
            most = getattr(items, "maxlen", None) or user_source.most_items(name, numbers.get, per_step)
            if most and most + gained >= len(items):
                size, looks = size + held, max(looks, (most - len(items)) // gained + 1)
            elif held == math.inf:  # it may hold all that piles up
                return None
        return Bounded(size, looks) if size else None
