"""Follows a rank's evaluation from the model's inputs to the numbers that leave torch, and through its collectives.

That shows whether a number can hold anything of the other ranks' samples. ``checks/ties.py`` reads the record.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dpaudit.compare.events.reported_numbers import (
    CONVERSIONS,
    OUT_OF_SIGHT,
    RECEIVED,
    SMALL,
    TAKEN,
    WAITED,
    WROTE_FILE,
    TakenValues,
)
from dpaudit.compare.events.tape import Writer
from dpaudit.core import frames, trees
from dpaudit.core.storage_tags import StorageTag
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe.collectives import CollectiveCall

MOST_TAKEN = 20_000  # tensors in a window
# By these a rank waits for another without a collective: for a queue, a pipe or a store, or in a loop for a file.
WAITS = [
    ("multiprocessing.connection", "_ConnectionBase.recv"),
    ("multiprocessing.connection", "_ConnectionBase.recv_bytes"),
    ("threading", "Barrier.wait"),
    ("time", "sleep"),
    ("torch.distributed", "Store.get"),
    ("torch.distributed", "Store.wait"),
]

_SOURCE: StorageTag[int] = StorageTag("dpaudit_pooling")
_LOCAL, _POOLED = 1, 2  # from this rank's evaluation alone, or from a collective too; the larger wins


def _source_of(tensors: Sequence[Tensor]) -> int:
    return max((_SOURCE.get(tensor) or 0 for tensor in tensors), default=0)


def _mark(tensors: Sequence[Tensor], source: int) -> None:
    for tensor in tensors:
        _SOURCE.set(tensor, source)


class Pooling:
    """Writes the values that a rank takes out of its evaluation's tensors, and whether a collective went into them."""

    def __init__(self, tape: Writer) -> None:
        self._tape = tape

    @property
    def _is_following(self) -> bool:
        events = self._tape.window.events
        return "evaluation" in events and OUT_OF_SIGHT not in events

    def on_evaluation(self, data: Sequence[Tensor]) -> None:
        """Mark the inputs of a model that is evaluated."""
        _mark([tensor for tensor in data if not _source_of([tensor])], _LOCAL)

    def on_operation(self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any) -> None:
        """Pass the operands' mark on to the result, or write the values that leave torch."""
        if not (self._is_following and (source := _source_of(operands))):
            return
        if operation in CONVERSIONS:
            self.on_converted(operands[:1])
        else:
            _mark(written or trees.tensors_in([result]), source)

    def on_converted(self, tensors: Sequence[Tensor]) -> None:
        """Write the values of these tensors, which the script turns into Python numbers, arrays or text."""
        for tensor in tensors:
            if not (self._is_following and (source := _source_of([tensor]))):
                continue
            with private_dispatcher.unobserved():
                is_small = private_tensors.has_readable_values(tensor) and tensor.numel() <= SMALL
                values = list(map(float, tensor.real.flatten().tolist())) if is_small else []
            events = self._tape.window.events
            if len(events.get(TAKEN, ())) >= MOST_TAKEN or (source == _POOLED and not is_small):
                self._tape.add(OUT_OF_SIGHT)
            elif values:
                sites = frames.sites(frames.caller(), frames.LIBRARY)
                stack = tuple((code.co_filename, line) for code, line in sites)
                self._tape.add(TAKEN, TakenValues(stack, values, source == _POOLED, len(events["evaluation"])))

    def on_collective(self, call: CollectiveCall, in_model: bool) -> None:
        """Mark what a collective fills in, or note that its result cannot be followed."""
        if call.by_ddp or not self._is_following:
            return
        if call.operation == "barrier":
            return self.on_wait()
        if call.operation == "broadcast" and call.root == dist.get_rank(call.process_group):
            return  # this rank only sends
        with private_dispatcher.unobserved():
            is_large = all(tensor.numel() > SMALL for tensor in call.inputs)
        if in_model and is_large and not _source_of(call.inputs):
            return  # the weights of a sharded model
        if call.is_functional or call.function != call.operation:  # these return another object than their outputs
            self._tape.add(OUT_OF_SIGHT)
        self._tape.add(RECEIVED)
        _mark(call.outputs, _POOLED)

    def on_wait(self, *args: Any, **kwargs: Any) -> None:
        """Note that the script has waited, after which it may have the other ranks' results by any way."""
        is_script = threading.current_thread() is threading.main_thread()
        if is_script and self._is_following and WAITED not in self._tape.window.events:
            self._tape.add(WAITED)

    def on_file_written(self, path: str, saved: object) -> None:
        """Note a file, through which this rank may pass its results to another."""
        if self._is_following and WROTE_FILE not in self._tape.window.events:
            self._tape.add(WROTE_FILE)
