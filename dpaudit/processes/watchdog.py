"""A thread that notices stalls and signals while the main thread cannot, as when that is stuck in a collective."""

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
from dpaudit.distributed.phrases import line
from dpaudit.processes import pacing
from dpaudit.processes.folder import Stall
from dpaudit.processes.signals import TERMINATING

# In seconds.
TICK = 0.5  # between two looks at the main thread
MAX_SIGNAL_DELAY = 10.0  # for saving the report
IDLE_SHARE, IDLE_SLACK = 0.03, 0.05  # of CPU time, that dpaudit's own threads may use in a process that waits

# The public packages of torch in which a stalled thread waits for other ranks, and those among them where it does not.
_COLLECTIVES = ("torch.distributed.", "torch.nn.parallel.distributed.", "torch.autograd.")
_LAUNCHERS = ("torch.distributed.elastic.", "torch.distributed.launcher.")


class Watchdog:
    """Calls ``on_tick`` regularly with the process's stall, if any, and ``on_signal`` before a signal ends it."""

    def __init__(self, on_tick: Callable[[Stall | None], None], on_signal: Callable[[signal.Signals], None]) -> None:
        self._on_tick, self._on_signal = on_tick, on_signal
        self._signal_writer, self._signal_reader = socket.socketpair()
        self._signal_writer.setblocking(False)
        self._pid = os.getpid()
        self._report_saved = threading.Event()
        self._position: object = None
        self._ticks, self._cpu_time = 0, 0.0
        threading.Thread(target=self._run, name="dpaudit-watchdog", daemon=True).start()

    def delay_signals(self) -> None:
        """Delay SIGTERM and SIGHUP until the report is saved. Signals that the script handles are left to it."""
        if threading.current_thread() is threading.main_thread():
            for number in TERMINATING:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, self._handle)
            # A handler runs only once the main thread is back in Python, but this is written to at once.
            if (previous_fd := signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(previous_fd)

    def release_signals(self) -> None:
        """Undo ``delay_signals`` in a forked child, which does not inherit the thread."""
        for number in TERMINATING:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)
        if (previous_fd := signal.set_wakeup_fd(-1)) != self._signal_writer.fileno():
            signal.set_wakeup_fd(previous_fd)

    def _handle(self, number: int, frame: object) -> None:
        """Wait in the main thread until the report is saved, then let the signal end the process."""
        if signal.getsignal(number) != self._handle:
            return  # called by a later handler of the script's, which would not have called the default
        deadline = time.monotonic() + MAX_SIGNAL_DELAY
        while os.getpid() == self._pid and not self._report_saved.is_set() and time.monotonic() < deadline:
            with suppress(OSError):
                self._signal_writer.send(bytes([number]))
            with suppress(Exception):  # another handler's, such as that for a loader's dead worker
                self._report_saved.wait(MAX_SIGNAL_DELAY)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _run(self) -> None:
        with suppress(OSError):  # the script closed every descriptor
            while True:
                if not select.select([self._signal_reader], [], [], TICK)[0]:
                    self._on_tick(self._measure_stall())
                elif signal.getsignal(number := self._signal_reader.recv(1)[0]) == self._handle:
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # without dpaudit it would be dead, and print nothing
                    self._on_signal(signal.Signals(number))
                    self._report_saved.set()
                    time.sleep(TICK)  # for the main thread, which alone can let the signal act
                    os._exit(128 + number)

    def _measure_stall(self) -> Stall | None:
        """Return the stall so far, or None after progress. Time is counted in ticks, as a job may be suspended."""
        stacks = sys._current_frames()
        # With this very frame in it, it is a cycle, which keeps the script's frames and tensors until a collection.
        del stacks[threading.get_ident()]
        main = stacks.get(threading.main_thread().ident or 0)
        position, cpu_time = main and (main.f_code, main.f_lasti, pacing.sleeps), time.process_time()
        if position != self._position or cpu_time - self._cpu_time > IDLE_SLACK + IDLE_SHARE * TICK * self._ticks:
            self._position, self._ticks, self._cpu_time = position, 0, cpu_time
            return None
        self._ticks += 1
        threads = [thread for thread in threading.enumerate() if not thread.name.startswith("dpaudit-")]
        lines = (_describe_thread(thread.name, stacks[thread.ident]) for thread in threads if thread.ident in stacks)
        return Stall(self._ticks * TICK, bool(main and _is_in_collective(main)), tuple(filter(None, lines)))


def _describe_thread(thread: str, frame: FrameType) -> str:
    """Return the thread's name and the user's line at which it waits, or nothing if there is no such line."""
    location = next(iter(frames.locations(frames.sites(frame))), None)
    return f"{thread} at {line(location)}: {location.source}" if location else ""


def traceable_wait(original: Any) -> Any:
    """Wrap a compiled ``wait`` method in a Python function, so that a stack shows that a thread is in it."""

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:  # pybind tells an override from its caller by these names
        return original(self, *args, **kwargs)

    return wait


def _is_in_collective(innermost: FrameType) -> bool:
    """Return whether the stack that ends in this frame waits for a collective."""
    for frame in frames.outwards(innermost):
        if frame.f_code is traceable_wait(None).__code__:
            return True
        module = f"{frame.f_globals.get('__name__')}."
        if not (frames.is_dpaudit_code(frame.f_code.co_filename) or module.startswith("torch._")):
            return module.startswith(_COLLECTIVES) and not module.startswith(_LAUNCHERS)
    return False
