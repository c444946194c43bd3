"""A thread of the supervisor that answers the run's paused system calls, and records the refused ones."""

import errno
import os
import re
import select
import signal
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from dpaudit.isolation import refusals
from dpaudit.isolation.linux import file_policy, network_policy, seccomp
from dpaudit.isolation.linux.seccomp import SystemCall
from dpaudit.isolation.refusals import Frame, Refusal
from dpaudit.isolation.settings import STACKS, Settings

_STACK_PATIENCE, _STACK_POLL = 0.5, 0.005  # seconds
_FRAME = re.compile(r'File "(.*)", line (\d+) in')  # as faulthandler writes it


@contextmanager
def monitoring(settings: Settings) -> Iterator[str]:
    """Run the monitor during the block. Yields the address to which the launcher sends its seccomp listener."""
    address = f"\0dpaudit-{os.urandom(8).hex()}"
    stop_sender, stop_receiver = socket.socketpair()
    with socket.socket(socket.AF_UNIX) as server, stop_sender, stop_receiver:
        server.bind(address)
        server.listen()
        thread = threading.Thread(
            target=_Monitor(settings).serve, args=(server, stop_receiver), name="dpaudit-monitor", daemon=True
        )
        thread.start()
        try:
            yield address
        finally:
            stop_sender.send(b".")
            thread.join()


class _Monitor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._interrupted: set[tuple[int, str]] = set()  # threads, each with its call's target

    def serve(self, server: socket.socket, stop: socket.socket) -> None:
        """Answer until ``stop`` becomes readable. However this ends, later calls fail instead of waiting."""
        poller, listeners = select.poll(), []
        for source in (server, stop):
            poller.register(source, select.POLLIN)
        try:
            while True:
                for descriptor, events in poller.poll():
                    if descriptor == stop.fileno():
                        return
                    if descriptor == server.fileno():
                        for listener in _accept_listeners(server):
                            listeners.append(listener)
                            poller.register(listener, select.POLLIN)
                    elif events & select.POLLIN:
                        with suppress(FileNotFoundError, InterruptedError):
                            self._answer(descriptor, seccomp.receive(descriptor))
                    else:  # the last process behind it has ended
                        poller.unregister(descriptor)
        finally:
            for listener in listeners:
                os.close(listener)

    def _answer(self, listener: int, call: SystemCall) -> None:
        try:
            error, refusal = self._judge(call)
        except (OSError, ValueError, OverflowError, struct.error):  # the caller's memory cannot be read
            is_harmless = call.name in ("bind", "execve") or self._settings.has_private_network
            error, refusal = (0 if is_harmless else errno.EACCES), None
        if refusal and self._is_new(call, refusal):
            # The stack is asked for before the call returns, and read afterwards: the process that has started a
            # program can write it only once that program's execve is done.
            with suppress(OSError), self._request_stack(call.thread) as stack_file:
                if call.name == "execve":
                    seccomp.answer(listener, call, error)
                refusal = refusal._replace(stack=_read_stack(stack_file))
            refusals.record_refusal(self._settings, refusal)
        with suppress(OSError):  # a signal has interrupted the call, or it has its answer
            seccomp.answer(listener, call, error)

    def _judge(self, call: SystemCall) -> tuple[int, Refusal | None]:
        """Return the errno with which the call must fail, or 0; and what to record of it, as yet without a stack."""
        if call.name == "bind":
            network_policy.note_own_socket(call, self._settings)
        elif call.name == "execve":
            if stale := file_policy.stale_argument(call, self._settings):
                return 0, Refusal("stale-read", stale, [], os.path.basename(call.read_text(call.arguments[0])))
        elif call.name in ("connect", "sendto"):
            if address := network_policy.refused_address(call, self._settings):
                return errno.ECONNREFUSED, self._refused_connection(call, *address)
        elif path := file_policy.refused_path(call, self._settings):
            is_byte_code = "__pycache__" in path.split(os.sep)  # Python does without
            return errno.EACCES, None if is_byte_code else Refusal("write", path, [], self._other_program(call))
        return 0, None

    def _refused_connection(self, call: SystemCall, host: str, port: int | None) -> Refusal | None:
        program = self._other_program(call)
        if port == network_policy.DNS_PORT:
            # Python reports the host's name itself, and torch looks up names that it can do without.
            return Refusal("connection", "a name server", [], program) if program else None
        return Refusal("connection", host if port is None else f"{host}:{port}", [], program)

    def _is_new(self, call: SystemCall, refusal: Refusal) -> bool:
        """Return False for the repeat of a call that our request for its stack has interrupted."""
        key = call.thread, refusal.target
        if key in self._interrupted:
            self._interrupted.remove(key)
            return False
        if not refusals.has_room(self._settings):
            return False
        if not refusal.program:
            self._interrupted.add(key)
        return True

    def _is_python(self, process: int) -> bool:
        return self._settings.has_mark(STACKS, str(process))

    def _other_program(self, call: SystemCall) -> str:
        """Return the name of the program that makes the call, or "" for a Python process of the run."""
        if self._is_python(_status(call.thread, "Tgid")):
            return ""
        with open(f"/proc/{call.thread}/comm", encoding="utf-8", errors="replace") as file:
            return file.read().strip()

    def _request_stack(self, thread: int) -> TextIO:
        """Ask a Python thread for its stack, as ``inside/startup.py`` has prepared. Return the file that will hold it.

        For another program, ask the nearest Python process among its ancestors, which most likely waits for it.
        """
        process = _status(thread, "Tgid")
        while not self._is_python(process):
            process = thread = _status(process, "PPid")  # raises FileNotFoundError past the first process
        file = open(self._settings.path(STACKS, str(process)), encoding="unicode_escape")  # noqa: SIM115
        file.seek(0, os.SEEK_END)
        seccomp.signal_thread(process, thread, signal.SIGURG)  # which any other program ignores
        return file


def _read_stack(file: TextIO) -> list[Frame]:
    """Wait until faulthandler has stopped writing, and return the frames."""
    text, deadline = "", time.monotonic() + _STACK_PATIENCE
    while time.monotonic() < deadline:
        time.sleep(_STACK_POLL)
        more = file.read()
        if not more and text.endswith("\n") and _FRAME.search(text):
            break
        text += more
    return [(path, int(line)) for path, line in _FRAME.findall(text)]


def _accept_listeners(server: socket.socket) -> list[int]:
    """Return the seccomp listener that a launcher sends, or none if it has none or is another user's process."""
    with server.accept()[0] as launcher:
        _, user, _ = struct.unpack("3i", launcher.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        listeners = socket.recv_fds(launcher, 1, 1)[1] if user == os.geteuid() else []
    for listener in listeners:
        os.set_inheritable(listener, False)
    return listeners


def _status(thread: int, field: str) -> int:
    """Return a number from a thread's status in /proc."""
    with open(f"/proc/{thread}/status", "rb") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(f"{field}:".encode()))
