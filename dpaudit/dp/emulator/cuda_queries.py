"""Keeps code that calls ``torch.cuda.is_available`` during an audit from remembering the virtual GPUs afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dpaudit.core.patches import Patch, patched
from dpaudit.virtual.machine import Machine, active, seen_by_this_thread


@contextmanager
def cuda_queries_patched(
    machine: Machine, asked_by_forward: Callable[[], Iterator[Any]], truthful: bool
) -> Iterator[None]:
    """Patch ``is_available`` and ``device_count`` so that their virtual answers do not outlive the block.

    An import is told the truth, and a function that caches the answer has its cache emptied at the end.
    """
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
