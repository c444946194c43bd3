"""Builds a second root folder that looks like the real one, but sends every write to the run's temporary folder.

An *overlay* shows a real folder (the lower one) and keeps all changes in another (the upper one). It does not show
what is mounted below that folder, so each mount gets an overlay of its own.

In a user namespace, the kernel refuses an overlay on a folder that has mounts below it, as ``/`` always has. Such a
folder gets a *stand-in*: a new folder with the same entries, each of which is then mirrored by itself.

What can have no overlay, such as a FAT disk, is mounted read-only. No real folder is ever writable by accident: the new
root starts empty, and an error leaves a path out or ends the launcher.
"""

import errno
import os
import re
import stat
from contextlib import ExitStack, suppress

from dpaudit.isolation.linux import libc
from dpaudit.isolation.settings import LAYERS, Settings, is_within

_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 13, 1 << 14, 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a remount in a user namespace must repeat these

_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")  # they hold no files, and GPUs need them as they are
_SHARED_MEMORY = "/dev/shm"
# "volatile" skips each sync, also that of the whole disk at the end. Older kernels lack these options.
_OVERLAY_OPTIONS = (",userxattr,volatile", ",userxattr", "")
_COPY_BUDGET = 16 * 2**20  # bytes, for the files of one stand-in; larger files are read-only


class PrivateRoot:
    """The new root folder. Use it in a new mount namespace: ``build``, then ``switch_to``."""

    def __init__(self, settings: Settings, working_folder: str) -> None:
        self._settings, self._working_folder = settings, working_folder
        self._mounts = _mount_types()
        self._root = self._new_layer()

    def build(self) -> None:
        _mount(None, "/", flags=_RECURSIVE | _PRIVATE)  # or our mounts would appear on the real machine
        self._mirror("/")
        for folder in _KERNEL_FOLDERS:
            if os.path.isdir(folder):
                _mount(folder, self._inside(folder), flags=_BIND | _RECURSIVE)
        if os.path.isdir(_SHARED_MEMORY):
            self._mirror_shared_memory(os.path.realpath(_SHARED_MEMORY))
        for folder in sorted(self._settings.writable_folders):
            os.makedirs(self._inside(folder), exist_ok=True)
            _mount(folder, self._inside(folder), flags=_BIND)
        if os.access(self._working_folder, os.W_OK) and _is_read_only(self._inside(self._working_folder)):
            raise OSError(errno.EROFS, "overlayfs does not support the working directory's file system")

    def prepend_line(self, path: str, line: str) -> None:
        """Show a system file with this line at its start, unless it has the line already."""
        with suppress(OSError):
            with open(path, "rb") as file:
                text = file.read()
            if os.fsencode(line) not in text:
                self._cover(os.path.realpath(path), os.fsencode(line) + text)

    def switch_to(self) -> None:
        os.chdir(self._root)
        _mount(".", "/", flags=_MOVE)  # after a chroot alone, a nested run could make no user namespace
        os.chroot(".")

    def _inside(self, path: str) -> str:
        return self._root + path

    def _new_layer(self) -> str:
        os.mkdir(layer := self._settings.path(LAYERS, os.urandom(6).hex()))
        return layer

    def _mounts_below(self, folder: str) -> list[str]:
        """Return the mount points below a folder that are not below another such mount point."""
        below = [point for point in self._mounts if point != folder and is_within(point, folder)]
        return [point for point in below if not is_within(os.path.dirname(point), *below)]

    def _mirror(self, path: str) -> None:
        """Mount a private version of a real folder or file, and of all that is mounted below it."""
        if path in _KERNEL_FOLDERS:
            return
        if self._mounts.get(path) == "autofs":  # looking into it would wait for the automounter
            self._mirror_by_stand_in(path, list(map(os.path.basename, self._mounts_below(path))))
        elif os.path.isfile(path):
            self._mirror_file(path)
        elif not (os.path.isdir(path) and os.access(path, os.X_OK)):
            return  # a socket that leads to a real server, or a folder that the user cannot enter
        elif not (mounts := self._mounts_below(path)):
            if _is_read_only(path) or not self._overlay(path):
                self._bind_read_only(path)
        elif self._overlay(path):
            for point in mounts:
                self._mirror(point)
        else:
            self._mirror_by_stand_in(path, self._entries(path))

    def _entries(self, folder: str) -> list[str]:
        """Return a folder's entries. If it can be entered but not listed, return those that we know of."""
        try:
            return os.listdir(folder)
        except PermissionError:
            known = [path for path in (*self._mounts, *self._likely_paths()) if is_within(path, folder)]
            return list({os.path.relpath(path, folder).split(os.sep)[0] for path in known} - {os.curdir})

    def _likely_paths(self) -> tuple[str, ...]:
        return (self._working_folder, *self._settings.writable_folders, *self._settings.named_paths)

    def _mirror_by_stand_in(self, folder: str, names: list[str]) -> None:
        stand_in, budget = self._new_layer(), _COPY_BUDGET
        entries = []
        for name in names:
            with suppress(OSError):
                entries.append((name, os.lstat(os.path.join(folder, name))))
        to_mount = []
        for name, status in sorted(entries, key=lambda entry: entry[1].st_size):
            path, entry = os.path.join(folder, name), os.path.join(stand_in, name)
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(path), entry)
            elif stat.S_ISDIR(status.st_mode):
                os.mkdir(entry)
                to_mount.append(path)
            elif stat.S_ISREG(status.st_mode) and status.st_size <= budget and os.access(path, os.R_OK | os.W_OK):
                budget -= status.st_size
                _write(entry, _read(path), like=status)
            elif stat.S_ISREG(status.st_mode):
                _write(entry, b"", like=status)
                to_mount.append(path)
        if not self._overlay(folder, lower=stand_in):
            raise OSError(errno.EINVAL, "overlayfs is missing, or does not support the temporary folder's file system")
        for path in to_mount:
            if os.path.isfile(path):
                self._bind_read_only(path)
            else:
                self._mirror(path)

    def _mirror_file(self, path: str) -> None:
        """Mirror a file that is a mount of its own, as a container's /etc/hosts is."""
        if os.path.getsize(path) <= _COPY_BUDGET and os.access(path, os.R_OK | os.W_OK):
            self._cover(path, _read(path))
        else:
            self._bind_read_only(path)

    def _mirror_shared_memory(self, folder: str) -> None:
        """Keep the changes in memory: a loader's workers pass each batch through here, and NCCL pins these pages."""
        _mount("tmpfs", layer := self._new_layer(), "tmpfs")
        if not self._overlay(folder, layer=layer):
            _mount("tmpfs", self._inside(folder), "tmpfs")
        for point in self._mounts_below(folder):
            if os.path.lexists(self._inside(point)):
                self._mirror(point)

    def _overlay(self, folder: str, lower: str | None = None, layer: str | None = None) -> bool:
        """Mount an overlay in the place of a real folder. Return False if the kernel refuses."""
        layer = layer or self._new_layer()
        upper, work = os.path.join(layer, "upper"), os.path.join(layer, "work")
        os.mkdir(work)
        _make_folder_like(upper, folder)
        if lower is None:
            self._prepare_foreign_folders(folder, upper)
        with ExitStack() as stack:
            # Descriptors spare us the quoting of commas and colons in the paths.
            descriptors = [os.open(path, os.O_PATH) for path in (lower or folder, upper, work)]
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            folders = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(
                *descriptors
            )
            for options in _OVERLAY_OPTIONS:
                with suppress(OSError):
                    _mount("overlay", self._inside(folder), "overlay", options=folders + options)
                    os.symlink(folder, os.path.join(layer, "real"))  # for changes.py
                    return True
        return False

    def _prepare_foreign_folders(self, folder: str, upper: str) -> None:
        """Make the upper folders on the way to each path at which the command is likely to write.

        Overlayfs would make them itself, but in a user namespace it cannot for a folder of another user or group, as
        ``/scratch/users`` is on the way to ``/scratch/users/me``.
        """
        for path in self._likely_paths():
            if is_within(path, folder) and not is_within(path, *self._mounts_below(folder)):
                real, copy = folder, upper
                for name in os.path.relpath(path, folder).split(os.sep):
                    real, copy = os.path.join(real, name), os.path.join(copy, name)
                    if not os.path.isdir(real) or is_within(real, self._settings.folder):
                        break
                    if not os.path.isdir(copy):
                        _make_folder_like(copy, real)

    def _cover(self, path: str, contents: bytes) -> None:
        """Mount a private file with these contents in the place of a real one."""
        _write(copy := os.path.join(self._new_layer(), "file"), contents, like=os.stat(path))
        _mount(copy, self._inside(path), flags=_BIND)

    def _bind_read_only(self, path: str) -> None:
        try:
            flags = os.statvfs(path).f_flag & _LOCKED_FLAGS
            _mount(path, self._inside(path), flags=_BIND)
        except OSError:
            return  # it stays empty
        _mount(None, self._inside(path), flags=_BIND | _REMOUNT | _READ_ONLY | flags)


def _mount_types() -> dict[str, str]:
    """Return each mount point with the type of its file system, the topmost where several are stacked."""
    mounts = {}
    for line in _read("/proc/self/mounts").splitlines():
        _, point, file_system, *_ = line.split(b" ")
        unescaped = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point)
        mounts[os.fsdecode(unescaped)] = file_system.decode()
    return mounts


def _mount(source: str | None, target: str, file_system: str | None = None, flags: int = 0, options: str = "") -> None:
    libc.call("mount", source, target, file_system, flags, options or None, purpose=f"mounting {source or target}")


def _is_read_only(path: str) -> bool:
    try:
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    except OSError:
        return True


def _make_folder_like(path: str, real: str) -> None:
    status = os.stat(real)
    os.mkdir(path)
    os.chmod(path, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    with suppress(OSError):  # only root can give it away
        os.chown(path, status.st_uid, status.st_gid)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, contents: bytes, like: os.stat_result) -> None:
    with open(path, "wb") as file:
        file.write(contents)
    os.chmod(path, stat.S_IMODE(like.st_mode))
    os.utime(path, ns=(like.st_atime_ns, like.st_mtime_ns))
