"""What ``os.scandir`` gives under the private view."""

import os
from typing import Any


class Entry:
    """What ``os.scandir`` yields: an entry of the real folder or of its copy, under the path that the script gave."""

    def __init__(self, entry: os.DirEntry[str], folder: Any, resolved_folder: str) -> None:
        self._entry, self._resolved = entry, os.path.join(resolved_folder, entry.name)
        self.name: Any = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path

    # A link's target may differ in the view.

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        is_followed = follow_symlinks and self._entry.is_symlink()
        return os.path.isdir(self._resolved) if is_followed else self._entry.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        is_followed = follow_symlinks and self._entry.is_symlink()
        return os.path.isfile(self._resolved) if is_followed else self._entry.is_file(follow_symlinks=False)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._resolved, follow_symlinks=follow_symlinks)


class Entries:
    """What ``os.scandir`` returns."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "Entries":
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close
