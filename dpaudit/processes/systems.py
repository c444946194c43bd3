"""What differs between Linux, macOS and Windows when a job starts. Does not import torch."""

import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

LOOPBACK = "127.0.0.1"

# A Unix socket's path has at most 103 bytes on macOS. torch and multiprocessing put theirs under TMPDIR.
_LONGEST_TMPDIR = 103 - len("/torch-shm-dir-XXXXXX/manager.sock")


def gloo_on_loopback() -> dict[str, str]:
    """Return the variable that keeps gloo on loopback. Otherwise it listens on the address of the host's name."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == LOOPBACK for address in addresses):
            return {"GLOO_SOCKET_IFNAME": interface}
    return {}


def has_libuv() -> bool:
    """Return whether a ``TCPStore`` may use libuv, by torch's rule before 2.16: its Windows builds lack it."""
    return os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"


@contextmanager
def short_enough_for_sockets(folder: str) -> Iterator[str]:
    """Yield a path to this temporary folder that leaves room for a socket's name: its own, or a link in /tmp.

    The files stay on the disk that the user chose for them.
    """
    with ExitStack() as stack:
        if len(os.fsencode(folder)) > _LONGEST_TMPDIR and sys.platform != "win32":
            with suppress(OSError):  # without a writable /tmp, only a script that needs a socket fails
                parent = stack.enter_context(tempfile.TemporaryDirectory(prefix="dpaudit-", dir="/tmp"))
                os.symlink(os.path.abspath(folder), link := os.path.join(parent, "tmp"))
                folder = link
        yield folder


def split_arguments(text: str) -> list[str]:
    """Return the arguments in a command line. On Windows a backslash belongs to a path, and escapes nothing."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape = ""
    return list(lexer)
