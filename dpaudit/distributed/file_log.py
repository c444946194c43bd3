"""Records the files that a rank writes, so that a rule can find those that several ranks write."""

import hashlib
import json
import os
import socket

from dpaudit.core import frames
from dpaudit.distributed.evidence import File

MAX_FILES = 32  # half of them the first, and half the latest
MAX_WRITES = 8  # of one file, whose contents are kept


def _identity(real_path: str) -> str:
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{real_path}")).hexdigest()[:16]


def _content(saved: object) -> str | None:
    """Return a digest of what ``torch.save`` wrote, or None if it has more than plain values, as weights are."""
    try:
        return None if saved is None else hashlib.sha256(json.dumps(saved).encode()).hexdigest()[:16]
    except (TypeError, ValueError):
        return None


class FileLog:
    """The first and the latest files written."""

    def __init__(self) -> None:
        self._files: dict[str, File] = {}

    def wrote(self, path: str, holds_results: bool, saved: object) -> None:
        """Record a file, unless it is in the user's cache folder, which libraries guard with locks of their own."""
        path = os.path.realpath(path)
        caches = os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        if not os.path.isfile(path) or path.startswith(caches + os.sep):
            return
        identity = _identity(path)
        earlier = self._files[identity].contents if identity in self._files else ()
        contents = (*earlier, _content(saved))[:MAX_WRITES]
        self._files[identity] = File(identity, os.path.basename(path), frames.here(), holds_results, contents)
        if len(self._files) > MAX_FILES:
            del self._files[list(self._files)[MAX_FILES // 2]]

    def removed_under_lock(self, path: str) -> None:
        """Forget a scratch file. The ranks take turns with it, and none leaves anything in it."""
        self._files.pop(_identity(os.path.realpath(path)), None)

    def evidence(self) -> tuple[File, ...]:
        return tuple(self._files.values())
