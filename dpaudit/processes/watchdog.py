"""A thread that speaks for its process while the main thread cannot, as when that is stuck in a collective."""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from dpaudit.core import frames
from dpaudit.distributed.evidence import line
from dpaudit.processes.folder import Wait
from dpaudit.processes.signals import ENDING

# In seconds.
TICK = 0.5
LAST_WORDS = 10.0  # for which a signal is held back, at most
IDLE_SHARE, IDLE_SLACK = 0.03, 0.05  # of CPU time, that dpaudit's own threads may use in a process that waits

_COLLECTIVES = ("torch.distributed.", "torch.nn.parallel.distributed.", "torch.autograd.")
_LAUNCHERS = ("torch.distributed.elastic.", "torch.distributed.launcher.")


class Vigil:
    def __init__(self, on_tick: Callable[[Wait | None], None], on_signal: Callable[[signal.Signals], None]) -> None:
        self._on_tick, self._on_signal = on_tick, on_signal
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._process = os.getpid()
        self._spoken = threading.Event()
        self._place: object = None
        self._ticks, self._spent = 0, 0.0
        threading.Thread(target=self._run, name="dpaudit-vigil", daemon=True).start()

    def hold_signals(self) -> None:
        """Have the last word before a signal ends the process. Signals that the script handles stay its own."""
        if threading.current_thread() is threading.main_thread():
            for number in ENDING:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, self._handle)
            # A handler runs only once the main thread is back in Python, but this is written to at once.
            if (earlier := signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(earlier)

    def release_signals(self) -> None:
        """In a forked child, which has no such thread."""
        for number in ENDING:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)
        if (earlier := signal.set_wakeup_fd(-1)) != self._bell.fileno():
            signal.set_wakeup_fd(earlier)

    def _handle(self, number: int, frame: object) -> None:
        if signal.getsignal(number) != self._handle:
            return  # called by a later handler of the script's, which would not have called the default
        deadline = time.monotonic() + LAST_WORDS
        while os.getpid() == self._process and not self._spoken.is_set() and time.monotonic() < deadline:
            with suppress(OSError):
                self._bell.send(bytes([number]))
            with suppress(Exception):  # another handler's, such as that for a loader's dead worker
                self._spoken.wait(LAST_WORDS)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _run(self) -> None:
        with suppress(OSError):  # the script closed every descriptor
            while True:
                if not select.select([self._ear], [], [], TICK)[0]:
                    self._on_tick(self._wait())
                elif signal.getsignal(number := self._ear.recv(1)[0]) == self._handle:
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # unwatched, it would not live to complain
                    self._on_signal(signal.Signals(number))
                    self._spoken.set()
                    time.sleep(TICK)  # for the main thread, which alone can let the signal act
                    os._exit(128 + number)

    def _wait(self) -> Wait | None:
        """Time is counted in ticks, as a job may have been suspended."""
        stacks = sys._current_frames()
        main = stacks.get(threading.main_thread().ident or 0)
        place, spent = main and (main.f_code, main.f_lasti), time.process_time()
        is_paced = main and main.f_globals.get("__name__", "").startswith("dpaudit.compare.")  # by the other run
        if is_paced or place != self._place or spent - self._spent > IDLE_SLACK + IDLE_SHARE * TICK * self._ticks:
            self._place, self._ticks, self._spent = place, 0, spent
            return None
        self._ticks += 1
        threads = [thread for thread in threading.enumerate() if not thread.name.startswith("dpaudit-")]
        lines = (_standing(thread.name, stacks[thread.ident]) for thread in threads if thread.ident in stacks)
        return Wait(self._ticks * TICK, bool(main and _is_in_collective(main)), tuple(filter(None, lines)))


def _standing(thread: str, frame: FrameType) -> str:
    at = next(iter(frames.locations(frames.sites(frame))), None)
    return f"{thread} at {line(at)}: {at.source}" if at else ""


def with_a_frame(original: Any) -> Any:
    """For the compiled methods that wait for a collective, which a stack would not show."""

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:  # pybind tells an override from its caller by these names
        return original(self, *args, **kwargs)

    return wait


def _is_in_collective(innermost: FrameType) -> bool:
    for frame in frames.outwards(innermost):
        if frame.f_code is with_a_frame(None).__code__:
            return True
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(("dpaudit.", "torch._")):
            return module.startswith(_COLLECTIVES) and not module.startswith(_LAUNCHERS)
    return False
