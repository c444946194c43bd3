"""Lists the files that a run has written or removed, from its overlays or its private view."""

import inspect
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dpaudit.isolation.settings import COPIES, LAYERS, REMOVED, Settings


@dataclass(frozen=True)
class Changes:
    """What a real run would have done to the files. Paths are absolute, with links resolved."""

    written: dict[str, Path] = field(default_factory=dict)  # each file or link, with the private copy that holds it
    removed: set[str] = field(default_factory=set)  # a folder stands for all that was in it


def list_changes(settings: Settings) -> Changes:
    """Return the run's changes so far. The private copies can be read until the run's folder is removed."""
    changes = Changes()
    for layer in Path(settings.path(LAYERS)).iterdir():
        if (link := layer / "real").is_symlink():
            _add_tree(changes, layer / "upper", os.readlink(link))
    _add_tree(changes, Path(settings.path(COPIES)), os.sep)
    for mark in Path(settings.path(REMOVED)).iterdir():
        if not (path := os.fsdecode(mark.read_bytes())):
            continue
        if os.path.isdir(settings.path(COPIES) + path):
            changes.removed.update(_entries_without_copy(path, Path(settings.path(COPIES) + path)))
        elif path not in changes.written:
            changes.removed.add(path)
    inside_removed = {path for path in changes.removed if changes.removed.intersection(map(str, Path(path).parents))}
    changes.removed.difference_update(inside_removed)
    return changes


def _add_tree(changes: Changes, copy_folder: Path, real_folder: str, was_emptied: bool = False) -> None:
    """Add the changes below one folder. Overlayfs marks a removed file by a character device in its place."""
    was_emptied = was_emptied or _is_opaque(copy_folder)
    if was_emptied:
        changes.removed.update(_entries_without_copy(real_folder, copy_folder))
    with suppress(OSError):  # the run may still be changing it
        # In a process that has the private view, the patched function lists a copy together with the real folder.
        for entry in list(inspect.unwrap(os.scandir)(copy_folder)):
            copy, real = Path(entry.path), os.path.join(real_folder, entry.name)
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISDIR(mode):
                _add_tree(changes, copy, real, was_emptied)
            elif stat.S_ISCHR(mode):
                changes.removed.add(real)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                changes.written[real] = copy


def _is_opaque(folder: Path) -> bool:
    """Return whether overlayfs has marked a folder as removed and made anew."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


def _entries_without_copy(real_folder: str, copy_folder: Path) -> Iterator[str]:
    with suppress(OSError):
        for name in os.listdir(real_folder):
            if not os.path.lexists(copy_folder / name):
                yield os.path.join(real_folder, name)
