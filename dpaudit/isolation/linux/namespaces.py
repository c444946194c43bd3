"""Moves this process into namespaces of its own: private mounts and, by default, a network with only a loopback."""

import fcntl
import os
import pwd
import socket
import struct
from contextlib import suppress

from dpaudit.isolation.linux import libc
from dpaudit.isolation.linux.mounts import PrivateRoot
from dpaudit.isolation.settings import Settings

_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1


def enter(settings: Settings) -> None:
    """Enter the run's namespaces. The first process makes them, and the other ranks of an outer torchrun join it."""
    working_folder = os.getcwd()
    with open(settings.path("first-process"), "a+", encoding="ascii") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if not _join(*record.read().split()):
            _create(settings, working_folder)
            record.truncate(0)
            record.write(f"{os.getpid()} {os.readlink('/proc/self/ns/mnt')}")
    os.chdir(working_folder)


def _join(pid: str = "", mount_namespace: str = "") -> bool:
    """Join the namespaces of the run's first process. Return False if there is none, or it has ended."""
    try:
        if not pid or os.readlink(f"/proc/{pid}/ns/mnt") != mount_namespace:
            return False
    except OSError:
        return False
    links = [
        name
        for name in ("user", "net", "mnt")
        if not os.path.samefile(f"/proc/{pid}/ns/{name}", f"/proc/self/ns/{name}")
    ]
    for descriptor in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in links]:
        libc.call("setns", descriptor, 0)
        os.close(descriptor)
    return True


def _create(settings: Settings, working_folder: str) -> None:
    for path in settings.named_paths:
        os.path.isdir(os.path.join(path, os.curdir))  # has the automounter mount it, which it cannot do later
    additions = {"/etc/passwd": _account_line()}
    if settings.has_private_network:
        # Gloo and torchrun look up the machine's name.
        additions["/etc/hosts"] = f"127.0.0.1 localhost {socket.gethostname()}\n"
    _unshare(_NEW_MOUNTS | (_NEW_NETWORK if settings.has_private_network else 0))
    if settings.has_private_network:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    root = PrivateRoot(settings, working_folder)
    root.build()
    for path, line in additions.items():
        root.prepend_line(path, line)
    root.switch_to()


def _unshare(namespaces: int) -> None:
    """Root needs no user namespace, and without one it keeps its access to other users' files."""
    user, group = os.geteuid(), os.getegid()
    try:
        libc.call("unshare", namespaces)
    except PermissionError:
        libc.call("unshare", namespaces | _NEW_USERS, purpose="user namespaces")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w", encoding="ascii") as file:
                file.write(text)


def _account_line() -> str:
    """Return the user's line for /etc/passwd. On a cluster it comes from a server, which the run cannot reach."""
    with suppress(KeyError):
        return ":".join(map(str, pwd.getpwuid(os.geteuid()))) + "\n"
    return ""
