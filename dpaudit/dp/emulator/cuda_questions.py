"""Code that asks during an audit whether there is a GPU must not go on believing it afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dpaudit.core.patches import Patch, patched
from dpaudit.virtual.machine import Machine, active, seen_by_this_thread


@contextmanager
def answers_forgotten(
    machine: Machine, asked_by_forward: Callable[[], Iterator[Any]], truthful: bool
) -> Iterator[None]:
    """An import is told the truth, and a function that caches the answer has its cache emptied when the block ends."""
    caches: list[Any] = []

    def answering(virtual: Any) -> Any:
        def ask() -> Any:
            stack = list(asked_by_forward()) if active() is machine else []
            if stack and (truthful or any(frame.f_code.co_name == "<module>" for frame in stack)):
                with seen_by_this_thread(None):
                    return virtual()
            functions = (frame.f_globals.get(frame.f_code.co_name) for frame in stack)
            caches.extend(function for function in functions if hasattr(type(function), "cache_clear"))
            return virtual()

        return ask

    try:
        with patched(Patch(torch.cuda, name, answering) for name in ("is_available", "device_count")):
            yield
    finally:
        for function in caches:
            function.cache_clear()
