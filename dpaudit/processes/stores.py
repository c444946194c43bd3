"""torch.distributed's stores, also for a torch that was built without libuv and ``HashStore``, as on Windows."""

import os
import socket
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core.patches import Patch
from dpaudit.processes import systems


def _has_libuv() -> bool:
    """Return whether a ``TCPStore`` may use libuv. From torch 2.16 on it always does, and warns if told not to."""
    return torch.__version__ >= "2.16" or systems.has_libuv()


def serve(listener: socket.socket) -> "dist.Store":
    """Return a ``TCPStore`` server that takes over this socket. Before torch 2.8 libuv's server cannot do that."""
    host, port = listener.getsockname()
    use_libuv = _has_libuv() and torch.__version__ >= "2.8"
    return dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach(), use_libuv=use_libuv)


def for_one_rank() -> "dist.Store":
    """Return a store that needs no port, for a process group of world size 1."""
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.FileStore(os.path.join(tempfile.gettempdir(), f"dpaudit-{uuid.uuid4().hex}.store"), 1)


def patches() -> Iterator[Patch]:
    """Yield the patch that turns libuv off where torch lacks it. A rank's client asks for it despite USE_LIBUV."""
    if dist.is_available() and not _has_libuv():
        yield Patch(dist.TCPStore, "__init__", _without_libuv)


def _without_libuv(original: Any) -> Any:
    def __init__(store: Any, *args: Any, **kwargs: Any) -> None:
        original(store, *args, **kwargs | {"use_libuv": False})

    return __init__
