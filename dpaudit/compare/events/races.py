"""Notices a tensor that is used while an asynchronous collective still writes to it. That only chooses a line."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dpaudit.compare.events.lines import here
from dpaudit.compare.evidence import Origin
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class Races:
    """The asynchronous collectives of one step that have not been seen to finish."""

    def __init__(self) -> None:
        self._running: list[tuple[Any, Any, Origin]] = []  # each with its storage and its work

    def __bool__(self) -> bool:
        return bool(self._running)

    def started(self, operation: str, tensor: Tensor, work: Any) -> None:
        """Note a collective that writes to this tensor. On a real GPU, ``wait()`` does not wait for its end."""
        with private_dispatcher.unobserved():
            if isinstance(work, dist.Work) and tensor.is_cpu:
                self._running.append((tag_carrier(tensor), work, Origin("race", here(), operation)))

    def writer_of(self, operands: Sequence[Tensor]) -> Origin | None:
        """Return the collective that is still writing to one of these tensors, or None."""
        self._running = [each for each in self._running if not each[1].is_completed()]
        writers = (origin for storage, _, origin in self._running for each in operands if tag_carrier(each) is storage)
        return next(writers, None)
