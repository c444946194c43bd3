"""Passes signals on from a process that only waits for its children. Does not import torch."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress


def _named(*names: str) -> tuple[signal.Signals, ...]:
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


ENDING = _named("SIGTERM", "SIGHUP")
KILL = _named("SIGKILL", "SIGTERM")[0]
_NOTICES = _named("SIGUSR1", "SIGUSR2")  # by which schedulers ask for a checkpoint

GRACE = 8.0  # seconds between asking a process to end and killing it


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


@contextmanager
def forwarded(children: Callable[[], Iterable[int]]) -> Iterator[list[signal.Signals]]:
    """Yields a list that gains each signal that asks for the end."""
    received: list[signal.Signals] = []

    def forward(number: int, frame: object) -> None:
        if number not in _NOTICES:
            received.append(signal.Signals(number))
        if number != signal.SIGINT or not _is_in_foreground():  # Ctrl-C has reached the children already
            send(children(), number)

    numbers = (signal.SIGINT, *ENDING, *_NOTICES) if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, forward) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    if os.name != "posix":
        return True
    with suppress(OSError), open(os.ctermid(), "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
