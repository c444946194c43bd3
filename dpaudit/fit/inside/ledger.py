"""Records the allocation and the release of each storage on a virtual GPU."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.trees import dtype_name
from dpaudit.fit.evidence import Block, Certainty, Event, Mark, Phase, Role, Trace
from dpaudit.report.records import Location
from dpaudit.virtual.cuda_classes import default_stream
from dpaudit.virtual.machine import active
from dpaudit.virtual.tags import TAG

_ENTRY = "dpaudit_ledger_entry"  # on a storage
_LEAST_DESCRIBED = 2**14  # bytes; the line and the shape of a smaller block are not worth the time
_ROLES: dict[Phase, Role] = {
    "forward": Role.ACTIVATIONS,
    "evaluation": Role.ACTIVATIONS,
    "backward": Role.BACKWARD,
    "optimizer step": Role.OPTIMIZER_STEP,
}

_location = cache(frames.location)


@dataclass(eq=False, slots=True)
class Entry:
    """What the ledger knows about a storage."""

    block: Block  # its latest, since a storage may be resized
    is_made_up: bool = False


class _ThreadState(threading.local):
    module = ""  # the name of the innermost one that is running
    role: Role | None = None  # for the blocks that are made now, if the phase does not tell it


def _users_line() -> Location | None:
    """Return the user's current line. A replica's thread may have none, and then takes the main thread's."""
    site = frames.current_site()
    if frames.code_owner(site[0].co_filename) >= frames.TORCH:
        site = next(iter(frames.stack_of(threading.main_thread().ident or 0)), site)
    return _location(site)


def entry_of(storage: Any) -> Entry | None:
    """Return a storage's entry, or None if no operator has returned it."""
    return getattr(storage, _ENTRY, None)


def gpu_of(storage: Any) -> int | None:
    """Return the index of the GPU that a storage is on, or None for the host."""
    tag, entry = getattr(storage, TAG, None), getattr(storage, _ENTRY, None)
    if tag is not None and (tag.certain or entry is None):
        return tag.index
    return None if entry is None else entry.block.gpu


class Ledger:
    """The events of one process, as they happen.

    The function mode tags a tensor only after its operator has returned, so a new block's GPU is a guess. ``settle``
    corrects the guesses, and hands the events to their GPUs.
    """

    def __init__(self) -> None:
        self.trace = Trace()
        self.now = Mark("setup", 0)
        self.this_thread = _ThreadState()
        self.bounded_lengths: set[int] = set()  # of axes that depend on made-up values
        self._unsettled: deque[tuple[Event, dict[str, Any]]] = deque()  # each with its storage's attributes
        self._watchers: dict[Entry, weakref.ref[Any]] = {}
        self._streams: dict[Any, int] = {}
        self._settling = threading.RLock()

    def stream_on(self, gpu: int | None) -> int:
        """Return a number for this thread's current stream on a GPU, which is 0 for the default stream."""
        if gpu is None or (machine := active()) is None:
            return 0
        if (stream := machine.streams.get(gpu)) is None or stream is default_stream(gpu):
            return 0
        return self._streams.setdefault(stream, len(self._streams) + 1)

    def _new_block(self, size: int, gpu: int | None, role: Role | None) -> Block:
        role = self.this_thread.role or role or _ROLES.get(self.now.phase, Role.OTHER)
        block = Block(size, role, gpu, self.stream_on(gpu), module=self.this_thread.module)
        if size >= _LEAST_DESCRIBED and gpu is not None:
            block.location = _users_line()
        return block

    def track(self, tensor: Tensor, gpu: int | None, role: Role | None = None) -> Entry:
        """Return the entry of an operator's result, after recording its storage if that is new or has grown."""
        storage = tensor.untyped_storage()
        if (entry := entry_of(storage)) is not None:
            if storage.resizable() and (size := private_memory.mapped_bytes(storage)) != entry.block.size:
                self.resize(entry, size)
            return entry
        block = self._new_block(private_memory.mapped_bytes(storage), gpu, role)
        if block.location:
            block.shape, block.dtype = tuple(tensor.shape), dtype_name(tensor)
            if not self.bounded_lengths.isdisjoint(block.shape):
                block.certainty = "bounded"
        setattr(storage, _ENTRY, entry := Entry(block))
        self._unsettled.append((block, vars(storage)))
        self._watchers[entry] = weakref.ref(storage, lambda _: self._release(entry))
        return entry

    def _release(self, entry: Entry) -> None:
        del self._watchers[entry]
        self._unsettled.append((entry.block, {}))

    def resize(self, entry: Entry, size: int) -> None:
        """Record that a storage now has another size, as FSDP's gathered weights have between their uses."""
        self.settle()
        old = entry.block
        entry.block = replace(old, size=size, stream=self.stream_on(old.gpu))
        entry.block.location = _users_line()
        self._unsettled.extend([(entry.block, {}), (old, {})])

    def hold(self, size: int, gpu: int, certainty: Certainty = "certain") -> Block:
        """Record and return a block that a kernel allocates for itself."""
        block = self._new_block(size, gpu, None)
        block.role, block.certainty = Role.WORKSPACES, certainty
        self._unsettled.append((block, {}))
        return block

    def release(self, block: Block) -> None:
        """Record the release of a block that ``hold`` returned."""
        self._unsettled.append((block, {}))

    @contextmanager
    def making(self, role: Role) -> Iterator[None]:
        """Give this role to the tensors that this thread makes in the block."""
        outer, self.this_thread.role = self.this_thread.role, role
        try:
            yield
        finally:
            self.this_thread.role = outer

    def mark(self, mark: Mark) -> None:
        """Add a mark to the events of every GPU."""
        self.now = Mark(mark.phase, mark.step)
        self._unsettled.append((mark, {}))

    def settle(self) -> dict[int, list[Event]]:
        """Bring the trace's events up to date, and return them."""
        by_gpu = self.trace.events
        with self._settling:
            while self._unsettled:
                event, attributes = self._unsettled.popleft()
                if isinstance(event, Mark):
                    for events in by_gpu.values():
                        events.append(event)
                    continue
                if (tag := attributes.get(TAG)) is not None and (tag.certain or event.gpu is None):
                    event.gpu = tag.index
                if event.gpu is not None and event.size:
                    if event.gpu not in by_gpu:
                        by_gpu[event.gpu] = [self.now]
                    by_gpu[event.gpu].append(event)
        return by_gpu
