"""Answers the script's own questions about its GPUs: the card's properties, and the allocator's statistics."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from dpaudit.fit.cards import Card
from dpaudit.fit.inside.ledger import Ledger
from dpaudit.fit.replay import Replay, is_expandable, overhead
from dpaudit.virtual import cuda_calls
from dpaudit.virtual.cuda_classes import Properties
from dpaudit.virtual.machine import EmulatedCall, Machine


def allocator_options() -> str:
    """Return the allocator's settings, from either of the variables that torch reads."""
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


class Statistics:
    """The allocators of the virtual GPUs, which catch up with the ledger when the script asks."""

    def __init__(self, ledger: Ledger, card: Card) -> None:
        self._ledger, self._card = ledger, card
        self._replays: dict[int, Replay] = {}

    def _allocator(self, gpu: int) -> Any:
        if (events := self._ledger.settle().get(gpu)) is None:
            return Replay([]).allocator
        if gpu not in self._replays:
            self._replays[gpu] = Replay(events, expandable=is_expandable(allocator_options()))
        self._replays[gpu].run()
        return self._replays[gpu].allocator

    def _asking(self, answer: Callable[[Any], Any]) -> Callable[..., Any]:
        """Return an emulation that takes a device, and returns ``answer`` of its allocator."""

        def emulate(machine: Machine, original: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            return answer(self._allocator(_gpu(machine, kwargs.get("device_index", device))))

        return emulate

    def _memory_stats(self, machine: Machine, original: Any, *args: Any, **kwargs: Any) -> dict[str, int]:
        stats = original(*args, **kwargs)
        allocator = self._allocator(_gpu(machine, next(iter((*args, *kwargs.values())), None)))
        for name in ("allocated_bytes", "active_bytes", "requested_bytes"):
            stats.update({f"{name}.all.current": allocator.allocated, f"{name}.all.peak": allocator.peak_allocated})
        stats.update(
            {"reserved_bytes.all.current": allocator.reserved, "reserved_bytes.all.peak": allocator.peak_reserved}
        )
        return stats

    def _used(self, allocator: Any) -> int:
        return allocator.reserved + overhead(self._ledger.trace.uses_nccl)

    def _free_and_total(self, allocator: Any) -> tuple[int, int]:
        return max(self._card.memory - self._used(allocator), 0), self._card.memory

    def _properties(self, machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Properties:
        major, minor = self._card.capability
        return replace(original(*args, **kwargs), total_memory=self._card.memory, major=major, minor=minor)

    def _empty_cache(self, machine: Machine, original: Any) -> None:
        self._ledger.mark(replace(self._ledger.now, event="empty cache"))

    def _set_fraction(self, machine: Machine, original: Any, fraction: Any, device: Any = None) -> None:
        original(fraction, device)
        self._ledger.trace.memory_fractions[_gpu(machine, device)] = fraction

    def emulated_calls(self) -> Iterator[EmulatedCall]:
        """Yield the emulations, which go over those of the virtual GPUs."""
        return cuda_calls.rows_of(
            {
                "memory_allocated": self._asking(lambda allocator: allocator.allocated),
                "max_memory_allocated": self._asking(lambda allocator: allocator.peak_allocated),
                "memory_reserved": self._asking(lambda allocator: allocator.reserved),
                "max_memory_reserved": self._asking(lambda allocator: allocator.peak_reserved),
                "device_memory_used": self._asking(self._used),
                "mem_get_info get_memory_info": self._asking(self._free_and_total),
                "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": self._asking(
                    _reset_peaks
                ),
                "memory_stats": self._memory_stats,
                "get_device_properties": self._properties,
                "empty_cache": self._empty_cache,
                "set_per_process_memory_fraction": self._set_fraction,
            }
        )


def _gpu(machine: Machine, device: Any) -> int:
    return machine.index_of(device.idx if isinstance(device, torch.cuda.device) else device) or 0


def _reset_peaks(allocator: Any) -> None:
    allocator.peak_allocated, allocator.peak_reserved = allocator.allocated, allocator.reserved
