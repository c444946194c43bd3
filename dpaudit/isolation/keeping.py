"""Copies out of a run the two kinds of file that are worth keeping: downloads, and the byte code of libraries.

Only new files are kept. No real file is ever replaced.
"""

import os
import shutil
import site
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from dpaudit.isolation.changes import Changes
from dpaudit.isolation.settings import CONNECTED, TRAINING, Settings, is_within


def is_byte_code(path: str) -> bool:
    """Return whether the path is a file in a ``__pycache__`` folder."""
    return os.path.basename(os.path.dirname(path)) == "__pycache__"


def keep_byte_code(changes: Changes) -> None:
    """Keep what Python compiled of installed packages, as any import would. Else each run would compile torch anew."""
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    libraries = [os.path.realpath(folder) for folder in libraries]
    for path, copy in changes.written.items():
        if is_byte_code(path) and path.endswith(".pyc") and is_within(path, *libraries):
            source = Path(path).parent.with_name(Path(path).name.partition(".")[0] + ".py")
            if source.exists() and str(source) not in changes.written:
                _copy_out(copy, path)


def keep_downloads(settings: Settings, changes: Changes, environment: Mapping[str, str]) -> list[str]:
    """Keep the run's downloads, and return their paths.

    A download is a new file in a cache of Hugging Face or torch, or one that was written between the run's first
    connection and the first call of its model, as a data set that is fetched and unpacked is.
    """
    if not settings.has_mark(CONNECTED):
        return []
    start = os.stat(settings.path(CONNECTED)).st_mtime_ns
    end = os.stat(settings.path(TRAINING)).st_mtime_ns if settings.has_mark(TRAINING) else start
    caches = [os.path.realpath(os.path.expanduser(folder)) for folder in _download_caches(environment)]
    kept = []
    for path, copy in changes.written.items():
        with suppress(FileNotFoundError):  # the run may still be changing it
            # Unpacking an archive sets a file's mtime, but not its ctime.
            is_download = is_within(path, *caches) or start <= copy.lstat().st_ctime_ns < end
            if is_download and not is_byte_code(path) and _copy_out(copy, path):
                kept.append(path)
    return kept


def _download_caches(environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the folders that hold only downloads. HF_HOME itself is often a scratch disk that holds checkpoints too."""
    cache = environment.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face = environment.get("HF_HOME", f"{cache}/huggingface")
    yield from (f"{hugging_face}/{name}" for name in ("hub", "datasets", "modules"))
    yield environment.get("TORCH_HOME", f"{cache}/torch") + "/hub"
    for variable in ("HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        if folder := environment.get(variable):
            yield folder


def _copy_out(copy: Path, path: str) -> bool:
    """Put a private copy at its real path in one step, unless something is there. Return whether that was done."""
    if os.path.lexists(path):
        return False
    draft = f"{path}.dpaudit-{os.urandom(4).hex()}"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copy2(copy, draft, follow_symlinks=False)
        os.rename(draft, path)
    except OSError:
        with suppress(OSError):
            os.remove(draft)
        return False
    return True
