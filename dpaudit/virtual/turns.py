"""Schedules the replica threads of nn.DataParallel, so that a run is deterministic.

Replicas run in threads, as on real GPUs, but one at a time and in order. One that waits or sleeps hands its turn to the
next. If all of them wait, and no other thread could wake them, they are deadlocked.
"""

import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from dpaudit.core import frames
from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.virtual import tracebacks

__tracebackhide__ = True

_POLL = 0.1  # seconds
_POLLS_UNTIL_STUCK = 5
_NAP = 0.001
_PATIENCE = 0.3  # seconds until a wait that no thread is working to end is taken to be for ever
_PATIENCE_WITH_DAEMONS = 10.0

_sleep = time.sleep


class ReplicasDeadlocked(RuntimeError):
    """The error for replicas that all wait. On real GPUs the call would never return."""


class WouldWait(BaseException):
    """The signal that a forward waits for another replica. As a BaseException it passes the model's own handlers."""


class _ThreadState(threading.local):
    pause: Callable[[float | None], None] | None = None  # is given the start of a wait that has no timeout
    hopeless_since: float | None = None  # when it first saw that no thread could end its wait


_this_thread = _ThreadState()


class Turns:
    """A round-robin scheduler for the replicas of one call."""

    def __init__(self, count: int) -> None:
        self._mutex = threading.Lock()
        self._gates = [threading.Lock() for _ in range(count)]  # each opens when its replica's turn comes
        for gate in self._gates[1:]:
            gate.acquire()
        self._running: int | None = 0
        self._queue = deque(range(1, count))
        self._threads: dict[int, int] = {}
        self._blocked_since: dict[int, float | None] = dict.fromkeys(range(count))  # for the replicas that are left

    def run(self, index: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wait for this replica's turn, then return the result of ``call``. Use it in the replica's own thread."""
        self._threads[index] = threading.get_ident()
        self._await_turn(index)
        _this_thread.pause = lambda since: self._hand_over(index, since)
        try:
            return call(*args, **kwargs)
        finally:
            _this_thread.pause = None
            with self._mutex:
                del self._blocked_since[index]
                if self._running == index:
                    self._next()

    def _next(self) -> None:
        """Give the turn to the replica at the head of the queue. The caller holds the mutex."""
        self._running = self._queue.popleft() if self._queue else None
        if self._running is not None:
            self._gates[self._running].release()

    def _hand_over(self, index: int, since: float | None) -> None:
        """Let the other replicas run. ``since`` is when a wait without a timeout began, and otherwise None."""
        with self._mutex:
            self._blocked_since[index] = since
            waits = list(self._blocked_since.values())
            self._queue.append(index)
            if self._running in (index, None):
                self._next()
        self._await_turn(index)
        if since is not None and None not in waits:
            _nap_or_give_up(max(filter(None, waits)), f"replica {index}")
        self._blocked_since[index] = None

    def _await_turn(self, index: int) -> None:
        """Block until it is this replica's turn.

        A wait for a plain lock cannot be seen, so a replica that stays in one function loses its turn.
        """
        last, polls = None, 0
        while not self._gates[index].acquire(timeout=_POLL):
            with self._mutex:
                if self._running is None or not self._queue or self._queue[0] != index:
                    continue
                frame = sys._current_frames().get(self._threads.get(self._running, 0))
                computes = frame is None or tracebacks.package_of(frame) in ("torch", "dpaudit")
                polls = polls + 1 if id(frame) == last and not computes else 0
                last = id(frame)
                del frame
                if polls >= _POLLS_UNTIL_STUCK:
                    self._next()


@contextmanager
def alone(expects_others: bool) -> Iterator[None]:
    """Watch the waits of a forward beside which no replica runs. With ``expects_others`` they raise ``WouldWait``."""
    pauses = itertools.count()

    def pause(since: float | None) -> None:
        if expects_others and next(pauses) * _NAP > _PATIENCE / 3 and all(thread.daemon for thread in _busy_threads()):
            raise WouldWait
        if since is not None:
            _nap_or_give_up(since, "forward")

    before, _this_thread.pause = _this_thread.pause, pause
    try:
        yield
    finally:
        _this_thread.pause = before


def _nap_or_give_up(since: float, who: str) -> None:
    """Sleep briefly, or raise ``ReplicasDeadlocked`` if the wait is long and no thread could end it."""
    now = time.monotonic()
    if not _is_hopeless(now - since):
        _this_thread.hopeless_since = None
    elif _this_thread.hopeless_since is None:
        _this_thread.hopeless_since = now
    elif now - _this_thread.hopeless_since > _POLL:  # a thread that has just ended may have woken a replica first
        _this_thread.hopeless_since = None
        line = f" at {where.file}:{where.line}" if (where := frames.here()) else ""
        raise ReplicasDeadlocked(f"{who} waits{line}, and no replica is left that could wake it")
    _sleep(_NAP)


def _is_hopeless(seconds_waited: float) -> bool:
    """Return whether a wait of this length has no thread left that could end it."""
    if seconds_waited <= _PATIENCE:
        return False
    busy = _busy_threads()
    return not busy or (seconds_waited > _PATIENCE_WITH_DAEMONS and all(thread.daemon for thread in busy))


def _busy_threads() -> list[threading.Thread]:
    """Return the threads that may yet wake a replica."""
    stacks = sys._current_frames()
    tops = ((thread, stacks.get(thread.ident or 0)) for thread in threading.enumerate())
    return [thread for thread, top in tops if top and not _is_idle(top)]


def _is_idle(top: FrameType) -> bool:
    """Return whether the thread with this innermost frame cannot wake a replica."""
    if tracebacks.is_dpaudits(top):
        waits_for_turn = top.f_globals is globals() and top.f_code.co_name != "sleep"
        # A thread of the script's passes through dpaudit too, in the function mode. dpaudit's own run no other code.
        owners = (frames.code_owner(frame.f_code.co_filename) for frame in frames.outwards(top))
        return waits_for_turn or all(owner == frames.PLUMBING for owner in owners)
    module = top.f_globals.get("__name__", "")
    waits_without_timeout = module == "threading" and top.f_locals.get("timeout") in (None, -1)
    return waits_without_timeout or module == "concurrent.futures.thread"


class _Waiter:
    """A lock that hands over the turn while it waits.

    ``Condition.wait`` sleeps on it, and with it barriers, events, queues, semaphores and futures.
    """

    def __init__(self, pause: Callable[[float | None], None]) -> None:
        self._lock, self._pause = threading.Lock(), pause
        self.release = self._lock.release

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        start = time.monotonic()
        while not self._lock.acquire(False):
            if not blocking or 0 <= timeout < time.monotonic() - start:
                return False
            self._pause(start if timeout < 0 else None)
            if timeout >= 0 and self._lock.locked():
                _sleep(_NAP)
        return True


def _make_waiter(original: Any) -> Any:
    return lambda: original() if _this_thread.pause is None else _Waiter(_this_thread.pause)


def _sleep_in_turn(original: Any) -> Any:
    def sleep(seconds: float) -> None:
        if _this_thread.pause is not None:
            _this_thread.pause(None)
        original(seconds)

    return sleep


def _patches() -> Iterator[Patch]:
    yield Patch(threading, "_allocate_lock", _make_waiter)
    yield Patch(time, "sleep", _sleep_in_turn)


waits_seen = Shared(lambda: patched(_patches()))
