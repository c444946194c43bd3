"""Decides whether a paused ``connect`` or ``sendto`` would reach anything but the run's own processes."""

import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from dpaudit.isolation.linux.seccomp import SystemCall
from dpaudit.isolation.settings import CONNECTED, SOCKETS, Settings, is_within

DNS_PORT = 53
_FIRST_DYNAMIC_PORT = 32768  # gloo and NCCL listen on ports that the system picks, from this one up
_LISTENING = "0A"  # a state in /proc/net/tcp
# The C library asks these for user names, and CUDA for the GPUs. They store nothing of a script's.
_SYSTEM_SERVICES = (
    "/run/nscd",
    "/run/systemd/userdb",
    "/var/lib/sss",
    "/run/nvidia-persistenced",
    "/run/nvidia-fabricmanager",
    "/tmp/nvidia-mps",
)


def note_own_socket(call: SystemCall, settings: Settings) -> None:
    """For a ``bind``: remember the socket as the run's, so that the run may connect to it."""
    settings.mark(SOCKETS, str(os.stat(f"/proc/{call.thread}/fd/{call.arguments[0]}").st_ino))


def refused_address(call: SystemCall, settings: Settings) -> tuple[str, int | None] | None:
    """Return the host and port, or the socket's path, that the call must not reach; or None if it may go on."""
    pointer, size = call.arguments[1:3] if call.name == "connect" else call.arguments[4:6]
    if not pointer:
        return None
    address = call.read(pointer, min(size & 0xFFFFFFFF, 128)).ljust(24, b"\0")
    (family,) = struct.unpack_from("H", address)
    if family == socket.AF_UNIX:
        path = None if settings.allow_network else _refused_socket_path(address[2:], call, settings)
        return None if path is None else (path, None)
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    (port,) = struct.unpack_from("!H", address, 2)
    host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
    host = getattr(host, "ipv4_mapped", None) or host
    if _stays_in_job(str(host), port, call, settings):
        return None
    if settings.allow_network:
        if port != DNS_PORT:
            settings.mark(CONNECTED)
        return None
    return str(host), port


def _stays_in_job(host: str, port: int, call: SystemCall, settings: Settings) -> bool:
    if settings.has_outside_ranks and str(port) in (os.environ.get("MASTER_PORT"), str(DNS_PORT)):
        return True
    if not _is_this_machine(host):
        has_other_nodes = os.environ.get("LOCAL_WORLD_SIZE", "") != os.environ.get("WORLD_SIZE")
        return settings.has_outside_ranks and has_other_nodes and port >= _FIRST_DYNAMIC_PORT
    # If nobody listens, the call fails by itself. A rank tries again until its store is there.
    listeners = [*_listeners(f"/proc/{call.thread}", port), *_listeners("/proc/self", port)]
    return not listeners or any(settings.has_mark(SOCKETS, inode) for inode in listeners)


def _is_this_machine(host: str) -> bool:
    """Only an address of this machine can be bound."""
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        trial.bind((host, 0))
        return not ipaddress.ip_address(host).is_multicast
    return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified


def _listeners(process: str, port: int) -> Iterator[str]:
    """Yield the inodes of the sockets that accept data at a port, in this process's network."""
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for fields in _rows(f"{process}/net/{table}"):
            if fields[1].endswith(f":{port:04X}") and (table.startswith("udp") or fields[3] == _LISTENING):
                yield fields[9]


def _refused_socket_path(name: bytes, call: SystemCall, settings: Settings) -> str | None:
    if name.startswith(b"\0"):  # an abstract socket, which has no file
        label = "@" + os.fsdecode(name.strip(b"\0"))
        rows = [*_rows(f"/proc/{call.thread}/net/unix"), *_rows("/proc/self/net/unix")]
        inodes = [fields[6] for fields in rows if " ".join(fields[7:]).rstrip("@") == label]
        return label if inodes and not any(settings.has_mark(SOCKETS, inode) for inode in inodes) else None
    text = os.fsdecode(name.partition(b"\0")[0])
    path = os.path.realpath(os.path.join(os.readlink(f"/proc/{call.thread}/cwd"), text))
    if not os.path.exists(path) or is_within(path, *settings.writable_folders, *_SYSTEM_SERVICES):
        return None
    # Under an overlay, the run may have put a socket of its own in the real one's place.
    inodes = [fields[6] for fields in _rows(f"/proc/{call.thread}/net/unix") if " ".join(fields[7:]) == text]
    is_replaced = settings.barrier == "namespaces" and any(settings.has_mark(SOCKETS, inode) for inode in inodes)
    return None if is_replaced else path


def _rows(table: str) -> list[list[str]]:
    with suppress(FileNotFoundError), open(table, encoding="utf-8", errors="surrogateescape") as file:
        return [line.split() for line in file][1:]
    return []
