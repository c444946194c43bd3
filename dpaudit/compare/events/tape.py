"""The tape: what each rank did between two optimizer steps, as events that the reference looks up by key.

A window is such a stretch, with the step that ends it. Its tensors lie in a file, which is gone once the reference has
passed it; as the ranks wait for the reference, the tape stays short.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from dpaudit.compare.events import tensor_files
from dpaudit.compare.folder import FOLLOWED, LEAD, RANKS_ENDED, RECORDED, REFERENCE_ENDED, Folder


@dataclass(eq=False)
class Event:
    """One entry on the tape: small ``facts``, and optionally a large value that stays in a file until it is read."""

    facts: Any
    replica: int = 0
    position: tensor_files.Position | None = None  # of its value
    lasting: bool = False  # it may be asked for a step early or late, as batches are prefetched
    rank: int = 0
    file: IO[bytes] | None = None
    held: Any = None

    @property
    def value(self) -> Any:
        """The large value, read anew at each use."""
        if self.file is None or self.position is None:
            return self.held
        return tensor_files.read(self.file, self.position)


@dataclass
class Window:
    """One rank's events from one optimizer step to the end of the next."""

    number: int
    rank: int = 0
    world: int = 1
    events: dict[Hashable, deque[Event]] = field(default_factory=lambda: defaultdict(deque))
    replicas: dict[Hashable, int] = field(default_factory=dict)  # how many have events of a key
    backwards: int = 0
    is_last: bool = False  # it ends with the process, and not with a step
    values: str = ""  # the name of their file


class Writer:
    """One rank's end of the tape."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._file: IO[bytes] | None = None
        self.window = Window(0)

    def add(self, key: Hashable, facts: Any = None, value: Any = None, replica: int = 0, lasting: bool = False) -> None:
        """Append an event to the open window.

        ``value`` is copied now. ``facts`` are small, and may be filled in until the window closes.
        """
        with self._lock:
            position = None
            if value is not None:
                if self._file is None:
                    self.window.values = f"values-{os.getpid()}-{self.window.number}"
                    try:  # buffered, as a raw write stops at 2 GiB
                        self._file = open(self._folder.path / self.window.values, "wb")  # noqa: SIM115
                    except FileNotFoundError:  # the command is gone, which the step's end will find
                        return
                position = tensor_files.append(self._file, value, to_be_mapped=not lasting)
            self.window.events[key].append(Event(facts, replica, position, lasting))
            self.window.replicas[key] = max(self.window.replicas.get(key, 0), replica + 1)

    def await_reference(self) -> bool:
        """Wait until the reference is fewer than ``LEAD`` steps behind. Return False if it has ended."""
        folder, number = self._folder, self.window.number
        folder.wait(lambda: folder.count(FOLLOWED) > number - LEAD, unless=REFERENCE_ENDED)
        return folder.path.exists() and not folder.has(REFERENCE_ENDED)

    def close_window(self, rank: int, world: int, is_last: bool = False) -> bool:
        """Hand the window to the reference, and open the next.

        Return False if another process has recorded as this rank, as a launcher's child has before the launcher.
        """
        with self._lock:
            window, self.window = self.window, Window(self.window.number + 1)
            if self._file:
                self._file.close()
                self._file = None
        if not window.number and not self._folder.claim(f"rank-{rank}"):
            return False
        window.rank, window.world, window.is_last, window.events = rank, world, is_last, dict(window.events)
        self._folder.put(f"window-{rank}-{window.number}", tensor_files.dumps(window))
        if not rank:
            self._folder.set_count(RECORDED, window.number + 1 - is_last)
        return True


class TapeEnded(Exception):
    """The ranks did not get this far."""


class Reader:
    """The reference's end of the tape. It stands at one window, and waits for the ranks to close it."""

    def __init__(self, folder: Folder, keeps_files: bool = False) -> None:
        self._folder = folder
        self._keeps_files = keeps_files  # for other readers
        self.number = 0
        self._loaded: dict[int, list[Window]] = {}
        self._ended: set[int] = set()
        self._names: list[str] = []
        self._files: dict[int, list[IO[bytes]]] = defaultdict(list)
        self._world = 1

    @property
    def windows(self) -> list[Window]:
        """The current window of each rank that has not ended."""
        if not (windows := self._load(self.number)):
            raise TapeEnded
        return windows

    def _load(self, number: int) -> list[Window]:
        """Return all ranks' windows of this number, or [] if one of them will never come."""
        if number not in self._loaded:
            windows: list[Window] = []
            rank = 0
            while rank < self._world:
                if rank not in self._ended:
                    if (window := self._window(rank, number)) is None:
                        windows = []
                        break
                    windows.append(window)
                rank += 1
            self._loaded[number] = windows
        return self._loaded[number]

    def _window(self, rank: int, number: int) -> Window | None:
        folder, name = self._folder, f"window-{rank}-{number}"
        folder.wait(lambda: folder.has(name), unless=RANKS_ENDED)
        if (pickled := folder.get(name)) is None:  # which is also what a rank leaves if its recording fails
            return None
        window: Window = tensor_files.loads(pickled)
        self._world = window.world
        self._names += filter(None, (name, window.values))
        try:
            file = open(folder.path / window.values, "rb") if window.values else None  # noqa: SIM115
        except FileNotFoundError:  # the command is gone
            return None
        self._files[number] += [file] if file else []
        for events in window.events.values():
            for event in events:
                event.rank, event.file = rank, file
        if window.is_last:
            self._ended.add(rank)
        return window

    def advance(self) -> None:
        """Go on to the next window, keep only the lasting events, and delete the files that were read."""
        for window in self._loaded.get(self.number, ()):
            window.events = {key: events for key, events in window.events.items() if events and events[0].lasting}
            for events in window.events.values():
                for event in events:
                    event.held, event.file = event.value, None
        for file in self._files.pop(self.number, ()):
            file.close()
        # No file goes before the first step has ended, as until then the reference may start again.
        while self._names and not self._keeps_files:
            with suppress(OSError):
                (self._folder.path / self._names.pop()).unlink()
        self._loaded.pop(self.number - LEAD, None)
        self.number += 1
        self._folder.set_count(FOLLOWED, self.number)

    def heads(self, key: Hashable) -> list[Event]:
        """Return the next event of this key on each rank and replica that has one, without using them up."""
        heads: dict[tuple[int, int], Event] = {}
        for window in self.windows:
            for event in window.events.get(key, ()):
                heads.setdefault((event.rank, event.replica), event)
                if all((event.rank, replica) in heads for replica in range(window.replicas[key])):
                    break  # an evaluation may have thousands
        return [heads[lane] for lane in sorted(heads)]

    def take(self, key: Hashable, rank: int | None = None) -> list[Event]:
        """Use up and return what ``heads`` gives, for all ranks or for one."""
        taken = [event for event in self.heads(key) if rank in (None, event.rank)]
        windows = {window.rank: window for window in self.windows}
        for event in taken:
            windows[event.rank].events[key].remove(event)
        return taken

    def lasting(self, key: Hashable, rank: int, ahead: bool = False) -> Iterator[deque[Event]]:
        """Yield a rank's queues of a lasting key, the oldest first. ``ahead`` also waits for its next window."""
        numbers = sorted({*self._loaded, self.number, *([self.number + 1] if ahead else [])})
        for number in numbers:
            yield from (
                window.events[key] for window in self._load(number) if window.rank == rank and window.events.get(key)
            )

    def find(self, key: Hashable, rank: int, fits: Callable[[Any], bool], ahead: bool = False) -> Event | None:
        """Use up and return the first lasting event whose facts fit, or None."""
        for events in self.lasting(key, rank, ahead):
            for position, event in enumerate(events):
                if fits(event.facts):
                    del events[position]
                    return event
        return None

    @property
    def world(self) -> int:
        """The world size of the recorded run."""
        return self.windows[0].world
