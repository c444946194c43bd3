"""A private view of the file system: the real files are read, and every change goes to a copy in the run's folder.

The copy of ``/project/best.pt`` is ``RUN/copies/project/best.pt``. A real file or folder that the script removes gets a
mark in ``RUN/removed``, which hides it. All the run's processes share these, so the view has no state of its own.

``file_functions.py`` sends Python's file functions here. Paths given to the methods are results of ``resolve``.
"""

import errno
import hashlib
import os
import shutil
import stat
from contextlib import suppress

from dpaudit.isolation.settings import COPIES, REMOVED, TEMPORARY, Settings, is_within

_MOST_LINKS = 40  # in one path, as on Linux


class PrivateView:
    """Maps the paths that a script uses to the files that hold their contents."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._copies, self._marks = settings.path(COPIES), settings.path(REMOVED)
        self._real_prefixes = tuple(folder + os.sep for folder in ("/proc", "/sys", *settings.writable_folders))
        self._any_removed = settings.path(REMOVED, "any")  # an empty mark, which spares the search for others
        self._lstat = os.lstat  # each open takes several of these calls, so they skip the patch that comes later

    def resolve(self, path: str, follow_last_link: bool = True) -> str:
        """Return an absolute path without links, following the real links and the script's alike."""
        absolute = path if path.startswith(os.sep) else os.path.join(os.getcwd(), path)
        remaining = self.outside_copies(absolute).split(os.sep)[::-1]
        resolved, links = "", 0  # the root folder is "" here
        may_have_copy = True  # False below a folder that has none
        while remaining:
            if (name := remaining.pop()) in ("", os.curdir):
                continue
            if name == os.pardir:
                resolved, may_have_copy = resolved.rpartition(os.sep)[0], True
                continue
            parent, resolved = resolved, resolved + os.sep + name
            if self.stays_real(resolved):
                return self.outside_copies(os.path.join(resolved, *remaining[::-1]))
            copy_mode = self._mode(self._copies + resolved) if may_have_copy else 0
            may_have_copy = bool(copy_mode)
            is_link = stat.S_ISLNK(copy_mode or self._mode(resolved))
            if is_link and (remaining or follow_last_link) and (copy_mode or not self._is_removed(resolved)):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = os.readlink(self._copies + resolved if copy_mode else resolved)
                remaining += target.split(os.sep)[::-1]
                resolved, may_have_copy = "" if os.path.isabs(target) else parent, True
        return resolved or os.sep

    def _mode(self, path: str) -> int:
        """Return the type and permissions of a file or link, or 0 if there is none."""
        try:
            return self._lstat(path).st_mode
        except OSError:
            return 0

    def stays_real(self, path: str) -> bool:
        """Return whether a path is a device's, the kernel's or dpaudit's own. People keep projects in /dev/shm."""
        is_device = path.startswith("/dev/") and not is_within(path, "/dev/shm")
        return is_device or (path + os.sep).startswith(self._real_prefixes)

    def outside_copies(self, path: str) -> str:
        """Return the path that a copy stands for. The script may have learnt a copy's path, as its working folder."""
        return (path.removeprefix(self._copies) or os.sep) if self.is_copy(path) else path

    def is_copy(self, path: str) -> bool:
        return (path + os.sep).startswith(self._copies + os.sep)

    def copy_of(self, path: str) -> str:
        return path if self.stays_real(path) else self._copies + path

    def _mark_of(self, path: str) -> str:
        return os.path.join(self._marks, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_removed(self, path: str) -> bool:
        """Return whether the script has removed the real file at this path, or a folder above it."""
        if not self._mode(self._any_removed):
            return False
        while path != os.sep:
            if self._mode(self._mark_of(path)):
                return True
            path = os.path.dirname(path)
        return False

    def _shows_real(self, path: str) -> bool:
        return bool(self._mode(path)) and not self._is_removed(path)

    def differs(self, path: str) -> bool:
        """Return whether a program without the view would find something else at this path."""
        return self.readable(path) != path and (os.path.lexists(path) or os.path.lexists(self.copy_of(path)))

    def readable(self, path: str) -> str:
        """Return where to read a path: at its copy, or at the real file. A folder that has both is the real one."""
        copy = self.copy_of(path)
        if not (copy_mode := self._mode(copy)):
            return path if self._shows_real(path) else copy
        return path if stat.S_ISDIR(copy_mode) and self._shows_real(path) else copy

    def writable(self, path: str, keep_contents: bool = True) -> str:
        """Return where to write a path: at its copy, in a folder that exists if the script's does."""
        copy, source = self.copy_of(path), self.readable(path)
        if os.path.isdir(self.readable(os.path.dirname(path))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if source == copy:
            return copy
        mode = os.lstat(source).st_mode
        if stat.S_ISDIR(mode):
            os.makedirs(copy, exist_ok=True)
        elif not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            return source  # a pipe or a device
        elif keep_contents:
            draft = self._settings.path(TEMPORARY, f".copy-{os.urandom(8).hex()}")
            shutil.copy2(source, draft, follow_symlinks=False)
            os.replace(draft, copy)
        return copy

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """Return a folder's entries: the real ones that are not removed, and the copies."""
        source, copy = self.readable(folder), self.copy_of(folder)
        entries = {entry.name: entry for entry in os.scandir(source)}
        if source != copy:
            if self._mode(self._any_removed):
                entries = {name: entry for name, entry in entries.items() if not self._is_removed(entry.path)}
            with suppress(FileNotFoundError):
                for entry in os.scandir(copy):
                    if not (entry.is_dir(follow_symlinks=False) and entry.name in entries):
                        entries[entry.name] = entry
        return list(entries.values())

    def remove(self, path: str) -> None:
        source = self.readable(path)
        if source != path or self.stays_real(path):
            os.remove(source)
        elif _is_folder(path):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._hide_real(path)

    def remove_folder(self, path: str) -> None:
        if not os.path.islink(self.readable(path)) and self.entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        os.rmdir(self.writable(path))
        self._hide_real(path)

    def rename(self, source: str, target: str) -> None:
        target_mode = self._mode(self.readable(target))
        if target_mode and not stat.S_ISDIR(target_mode) and _is_folder(self.readable(source)):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), target)
        if stat.S_ISDIR(target_mode) and source != target and self.entries(target):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), target)
        os.replace(self._whole_copy(source), self.writable(target, keep_contents=False))
        if source != target:
            self._hide_real(source)

    def _whole_copy(self, path: str) -> str:
        """Return the copy of a file, or of a folder with all that is in it."""
        if _is_folder(self.readable(path)) and not self.stays_real(path):
            for entry in self.entries(path):
                self._whole_copy(os.path.join(path, entry.name))
        return self.writable(path)

    def _hide_real(self, path: str) -> None:
        if not self.stays_real(path) and self._shows_real(path):
            self._settings.mark(self._any_removed)
            with open(self._mark_of(path), "wb") as mark:
                mark.write(os.fsencode(path))  # for changes.py


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
