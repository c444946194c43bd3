"""The recorded run of the same-batch comparison: every rank trains on rank 0's batches, and draws what it draws.

Evaluations are left as they are, and the reference reads them from its own loaders.
"""

import time
import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dpaudit.compare.events import tensor_files
from dpaudit.compare.events.batch_data import data_key
from dpaudit.compare.events.loader_facts import on_gpu
from dpaudit.compare.events.rng import HostRngState
from dpaudit.compare.folder import RECORDED, REFERENCE_ENDED, Folder
from dpaudit.compare.record.recorder import Recorder
from dpaudit.compare.reference.joining import moved_to_gpu
from dpaudit.compare.reference.manual_batches import overwrite
from dpaudit.core.session import Session
from dpaudit.observe.loaders import LoaderPass

__tracebackhide__ = True

PATIENCE = 60.0  # seconds for which a rank waits for a batch; rank 0 may be waiting for it in a collective


class SameBatchRecorder(Recorder):
    """Records a rank that gets a copy of rank 0's training data through the folder."""

    def __init__(self, folder: Folder, session: Session) -> None:
        super().__init__(folder, session)
        self._counts: Counter[Hashable] = Counter()  # of the copies in this step
        self._counted_step = 0
        self._has_given_up = False

    def _first_ranks(self, key: Hashable, value: Any) -> Any:
        """Return rank 0's value for this key, or this rank's if rank 0 has none. Seed all ranks alike."""
        if self._counted_step != self.step:
            self._counted_step, self._counts = self.step, Counter()
        self._counts[key] += 1
        number = zlib.crc32(repr((self._folder.seed, self.step, key, self._counts[key])).encode())
        torch.manual_seed(number)
        HostRngState.seed(number)
        rank, world_size = self._rank_and_world_size()
        if rank:
            return self._received(f"copy-{number}-{rank}", value)
        pickled = tensor_files.dumps(value)
        for other in range(1, world_size):
            self._folder.put(f"copy-{number}-{other}", pickled)
        return value

    def _received(self, name: str, default: Any) -> Any:
        folder, deadline = self._folder, time.monotonic() + PATIENCE

        def is_over() -> bool:
            self._has_given_up |= time.monotonic() > deadline
            return folder.has(name) or self._has_given_up or folder.count(RECORDED) > self._tape.window.number

        folder.wait(is_over, unless=REFERENCE_ENDED)
        if (pickled := folder.get(name)) is None:
            return default
        (folder.path / name).unlink()
        return tensor_files.loads(pickled)

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        loader = loader_pass.loader
        if self.is_idle or loader is None or (key := self.datasets.name(loader)) not in (self._folder.copied or ()):
            return super().next_batch(loader_pass, load)

        def load_copy() -> Any:
            batch = load()
            copy = self._first_ranks(key, batch)
            return batch if copy is batch else moved_to_gpu(copy, on_gpu(batch))

        return super().next_batch(loader_pass, load_copy)

    def on_data_used(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        if not self._folder.copied:  # no DataLoader gives the batches
            for tensor, copy in zip(data, self._first_ranks(data_key(operation, data), data), strict=True):
                if copy is not tensor:
                    overwrite(tensor, copy)
        super().on_data_used(operation, data, beside)
