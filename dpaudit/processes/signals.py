"""Passes signals on from a process that only waits for its children. Does not import torch."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress


def _named(*names: str) -> tuple[signal.Signals, ...]:
    """Return those of the signals that this system has."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


TERMINATING = _named("SIGTERM", "SIGHUP")
KILL = _named("SIGKILL", "SIGTERM")[0]
_CHECKPOINT_REQUESTS = _named("SIGUSR1", "SIGUSR2")  # by which schedulers ask for a checkpoint

GRACE = 8.0  # seconds between asking a process to end and killing it


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal to each of these processes that still exists."""
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


@contextmanager
def forwarded(children: Callable[[], Iterable[int]]) -> Iterator[list[signal.Signals]]:
    """Pass signals on to ``children()`` inside the block. Yields a list of those received that ask for the end."""
    received: list[signal.Signals] = []

    def forward(number: int, frame: object) -> None:
        if number not in _CHECKPOINT_REQUESTS:
            received.append(signal.Signals(number))
        if number != signal.SIGINT or not _is_in_foreground():  # Ctrl-C has reached the children already
            send(children(), number)

    numbers = (
        (signal.SIGINT, *TERMINATING, *_CHECKPOINT_REQUESTS)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {n: signal.signal(n, forward) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    """Return whether a Ctrl-C in the terminal reaches this process's group."""
    if os.name != "posix":
        return True
    with suppress(OSError), open(os.ctermid(), "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
