"""Refuses Python's connections by name, where the kernel knows only addresses.

On Linux the monitor judges each address. On macOS, whose sandbox leaves all of loopback open for the ranks, this also
keeps Python from the servers of this machine.
"""

import errno
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from dpaudit.isolation.inside.patching import FunctionPatch
from dpaudit.isolation.refusals import Refusal, current_stack, record_refusal
from dpaudit.isolation.settings import CONNECTED, SOCKETS, Settings

_REASON = "dpaudit refused it, as the run is isolated; see --allow-network"
_LOOPBACK = ("", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


def patches(settings: Settings) -> Iterator[FunctionPatch]:
    """Yield the patches that report refused host lookups and, where no seccomp monitor does, connections."""
    for name in ("getaddrinfo", "gethostbyname"):
        yield "socket", name, partial(_guarded_lookup, settings)
    if sys.platform != "linux":
        yield "socket", "socket.bind", partial(_noted_bind, settings)
        for name in ("connect", "connect_ex", "sendto"):
            yield "socket", f"socket.{name}", partial(_guarded_connect, settings)


def _guarded_lookup(settings: Settings, original: Any) -> Any:
    import socket

    def look_up(host: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(host or "")
        is_address = ":" in name or name.replace(".", "").isdecimal()
        if not (is_address or _is_part_of_job(name)):
            _refuse_unless_allowed(settings, name, socket.gaierror(socket.EAI_NONAME, f"{name}: {_REASON}"))
        return original(host, *args, **kwargs)

    return look_up


def _is_part_of_job(name: str) -> bool:
    """Return whether a name is this machine's, with or without its domain, or that of the job's first node."""
    this_machine = os.uname().nodename.partition(".")[0]
    return name in (*_LOOPBACK, os.environ.get("MASTER_ADDR")) or name.partition(".")[0] == this_machine


def _noted_bind(settings: Settings, original: Any) -> Any:
    def bind(sock: Any, address: Any) -> None:
        original(sock, address)
        if isinstance(address, tuple):
            settings.mark(SOCKETS, f"port-{sock.getsockname()[1]}")

    return bind


def _guarded_connect(settings: Settings, original: Any) -> Any:
    def connect(sock: Any, *args: Any) -> Any:
        if isinstance(address := args[-1], tuple):
            host, port = os.fsdecode(address[0]), address[1]
            is_jobs_port = settings.has_mark(SOCKETS, f"port-{port}") or str(port) == os.environ.get("MASTER_PORT")
            if not (is_jobs_port and _is_part_of_job(host)):
                _refuse_unless_allowed(settings, f"{host}:{port}", OSError(errno.ECONNREFUSED, _REASON))
        return original(sock, *args)

    return connect


def _refuse_unless_allowed(settings: Settings, target: str, error: OSError) -> None:
    if settings.allow_network:
        settings.mark(CONNECTED)
    else:
        record_refusal(settings, Refusal("connection", target, current_stack()))
        raise error
