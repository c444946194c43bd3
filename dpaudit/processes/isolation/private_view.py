"""Gives a run a private view of the file system: it reads the user's files, and its changes go to a temporary folder.

So neither run alters a file, or finds the other's checkpoints. The processes of one run share the view.
"""

import errno
import hashlib
import io
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from dpaudit.core import guard
from dpaudit.core.imports import Row, patched_on_import
from dpaudit.core.patches import Patch, patched
from dpaudit.processes.folder import JOBS
from dpaudit.processes.isolation import shell

__tracebackhide__ = True

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_LINKS = 40  # in a row, as on Linux
_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", guard.ERROR_LOG)


def shared_places(folder: Path) -> tuple[str, ...]:
    """The beginnings of the paths that stay real: devices, download caches and dpaudit's own folders."""
    caches = [os.path.expanduser("~/.cache"), *map(os.environ.get, _CACHES)]
    # With TORCH_HOME=. the project itself would pass for a cache.
    caches = [place for place in caches if place and not Path.cwd().is_relative_to(os.path.realpath(place))]
    devices = [str(path) for path in Path("/dev").glob("*") if path.name != "shm"]  # people keep projects there
    places = [str(folder), *os.environ.get(JOBS, "").split(os.pathsep), *devices, "/proc", "/sys", *caches]
    return tuple(os.path.join(os.path.abspath(place), "") for place in places if place)


class _Entries:
    """What ``os.scandir`` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


class _Busy(threading.local):
    now = False  # this thread's calls are the view's own


class View:
    def __init__(self, folder: Path, shared: tuple[str, ...]) -> None:
        self._copies, self._removed, self._shared = os.path.realpath(folder / "files"), str(folder / "removed"), shared
        self._folders: dict[int, str] = {}  # by descriptor
        self._busy = _Busy()
        for path in (self._copies, self._removed):
            os.makedirs(path, exist_ok=True)

    def _absolute(self, path: Any, dir_fd: int | None = None) -> str | None:
        """None for a path that stays real."""
        if isinstance(path, int):
            return self._folders.get(path)
        # Addresses and sqlite's ":memory:" are no paths.
        if (
            not isinstance(path, str | bytes | os.PathLike)
            or not (text := os.fsdecode(path))
            or re.match(r":memory:|file:|\w\w+://", text)
        ):
            return None
        if dir_fd is not None and not os.path.isabs(text):
            if dir_fd not in self._folders:
                return None
            text = os.path.join(self._folders[dir_fd], text)
        viewed = self._viewed(os.path.abspath(text))
        return viewed and os.path.join(self._followed(os.path.dirname(viewed)), os.path.basename(viewed))

    def _viewed(self, path: str) -> str | None:
        if path.startswith(self._copies + os.sep):
            return path[len(self._copies) :]
        return None if (path + os.sep).startswith(self._shared) else path

    def _followed(self, folder: str) -> str:
        """Past the links that the script has made, which would lead from the copies to the real files."""
        for _ in range(_MOST_LINKS):
            copy = os.path.normpath(self._copy(folder))
            if (real := os.path.realpath(copy)) == copy or (target := self._viewed(real)) is None:
                break
            folder = target
        return folder

    def _copy(self, path: str) -> str:
        return self._copies + os.path.splitdrive(path)[1]

    def _mark(self, path: str) -> str:
        return os.path.join(self._removed, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_real(self, path: str) -> bool:
        marks = os.listdir(self._removed)
        steps = map(str, (path, *Path(path).parents)) if marks else ()
        return os.path.lexists(path) and not any(os.path.basename(self._mark(step)) in marks for step in steps)

    def seen(self, path: str) -> str:
        copy = self._copy(path)
        is_replaced = os.path.lexists(copy) and not os.path.isdir(copy)
        return path if not is_replaced and self._is_real(path) else copy

    def written(self, path: str, keep: bool = True) -> str:
        """The copy, in a folder that exists if the script's does, and with the file's contents if they are to stay."""
        copy, source = self._copy(path), self.seen(path)
        if os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source)):
            return source  # a pipe or a device
        if os.path.isdir(self.seen(os.path.dirname(path))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(source):
            os.makedirs(copy, exist_ok=True)
        elif os.path.islink(copy) and (target := self._absolute(os.path.realpath(copy))) not in (None, path):
            return self.written(target, keep)
        elif source != copy and keep and os.path.exists(source):
            shutil.copy2(source, draft := f"{self._mark(path)}.{os.getpid()}")
            os.replace(draft, copy)
        return copy

    def _entries(self, path: str) -> list[os.DirEntry[str]]:
        path = self._followed(path)
        source, copy = self.seen(path), self._copy(path)
        found = {entry.name: entry for entry in os.scandir(source)}
        if source == path:
            found = {name: entry for name, entry in found.items() if self._is_real(entry.path)}
            for entry in os.scandir(copy) if os.path.isdir(copy) else ():
                if not (entry.is_dir() and entry.name in found):
                    found[entry.name] = entry
        return list(found.values())

    def _forget(self, path: str) -> None:
        if self._is_real(path):
            Path(self._mark(path)).touch()

    # What follows stands in for the functions of that name. Each is given the original and an absolute path.

    def read(self, call: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return call(self.seen(path), *args, **kwargs)

    def change(self, call: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return call(self.written(path), *args, **kwargs)

    def overwrite(self, call: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return call(self.written(path, keep=False), *args, **kwargs)

    def open(self, call: Any, path: str, /, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_writing = not set(mode).isdisjoint("wax+")
        return call(self.written(path, "w" not in mode) if is_writing else self.seen(path), mode, *args, **kwargs)

    def open_descriptor(self, call: Any, path: str, /, flags: int, *args: Any, **kwargs: Any) -> int:
        keep = not flags & os.O_TRUNC or bool(flags & os.O_EXCL) or not flags & os.O_CREAT
        descriptor = call(self.written(path, keep) if flags & _WRITING else self.seen(path), flags, *args, **kwargs)
        self._folders.pop(descriptor, None)
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            self._folders[descriptor] = path
        return descriptor

    def closed(self, call: Any) -> Any:
        def close(fd: int) -> None:
            self._folders.pop(fd, None)
            call(fd)

        return close

    def listdir(self, call: Any, path: str, /) -> list[str]:
        return [entry.name for entry in self._entries(path)]

    def scandir(self, call: Any, path: str, /) -> _Entries:
        return _Entries(self._entries(path))

    def remove(self, call: Any, path: str, /) -> None:
        source = self.seen(path)
        if source != path or (os.path.isdir(path) and not os.path.islink(path)):
            call(self.written(path, keep=False) if source == path else source)
        self._forget(path)

    def rmdir(self, call: Any, path: str, /) -> None:
        if self._entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        call(self.written(path))
        self._forget(path)

    def _whole(self, path: str) -> str:
        """The copy of a file, or of a folder with all that is in it."""
        if os.path.isdir(self.seen(path)) and not os.path.islink(self.seen(path)):
            for entry in self._entries(path):
                self._whole(os.path.join(path, entry.name))
        return self._copy(path) if os.path.lexists(self._copy(path)) else self.written(path)

    def rename(self, call: Any) -> Any:
        def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
            if self._busy.now:
                return call(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
            with self._working():
                source, target = self._absolute(src, src_dir_fd), self._absolute(dst, dst_dir_fd)
                if target and os.path.isdir(self.seen(os.path.dirname(target))):
                    os.makedirs(os.path.dirname(self._copy(target)), exist_ok=True)
                ends = self._whole(source) if source else src, self._copy(target) if target else dst
                call(*ends, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
                if source and source != target:
                    self._forget(source)

        return rename

    def link(self, call: Any) -> Any:
        """A link to a real file would let a change through to it."""

        def link(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
            with self._working():
                if (target := self._absolute(dst)) is None:
                    return call(src, dst, *args, **kwargs)
                is_symbolic = call.__name__ == "symlink"
                source = self._absolute(os.path.join(os.path.dirname(target), src) if is_symbolic else src)
                if source:
                    src = (
                        self.seen(source)
                        if is_symbolic and os.path.lexists(self.seen(source))
                        else self.written(source)
                    )
                call(src, self.written(target), *args, **kwargs)

        return link

    def popen(self, call: Any) -> Any:
        """A program may be started in a folder that only the view has."""

        def start(*args: Any, cwd: Any = None, **kwargs: Any) -> None:
            with self._working():
                if path := self._absolute(cwd):
                    cwd = self.seen(path)
            call(*args, **kwargs, **({} if cwd is None else {"cwd": cwd}))

        return start

    @contextmanager
    def _working(self) -> Iterator[None]:
        before, self._busy.now = self._busy.now, True
        try:
            yield
        finally:
            self._busy.now = before

    def standing_in(self, method: Callable[..., Any], keyword: str = "path", position: int = 0) -> Callable[[Any], Any]:
        """For a function that takes a path at this position, or by this keyword."""
        is_listing = method in (self.listdir, self.scandir)

        def replace(original: Any) -> Any:
            def redirected(*args: Any, **kwargs: Any) -> Any:
                given = args[position] if len(args) > position else kwargs.get(keyword, "." if is_listing else None)
                if self._busy.now or (isinstance(given, int) and not is_listing):
                    return original(*args, **kwargs)
                with self._working():
                    path = self._absolute(given, kwargs.get("dir_fd"))
                    if path is not None:
                        options = {name: value for name, value in kwargs.items() if name not in (keyword, "dir_fd")}
                        call = self._outside(partial(original, *args[:position]), given)
                        return method(call, path, *args[position + 1 :], **options)
                return original(*args, **kwargs)

            return redirected

        return replace

    def _outside(self, original: Any, given: Any) -> Any:
        def call(target: str, /, *args: Any, **kwargs: Any) -> Any:
            self._busy.now = False  # a library's function may open other files
            try:
                result = original(target, *args, **kwargs)
            except OSError as error:
                error.filename = os.fspath(given) if error.filename == target else error.filename
                raise
            finally:
                self._busy.now = True
            with suppress(AttributeError):
                if isinstance(result, io.IOBase):
                    raw: Any = getattr(result, "buffer", result)
                    getattr(raw, "raw", raw).name = os.fspath(given)
            return result

        return call


def _rows(view: View) -> Iterator[Row]:
    by = view.standing_in
    yield from ((module, "open", by(view.open, "file")) for module in ("builtins", "io"))
    yield "os", "open", by(view.open_descriptor)
    yield "os", "close", view.closed
    yield from (("os", name, by(view.read)) for name in ("stat", "lstat", "access", "readlink", "chdir", "listxattr"))
    yield from (("os", name, by(view.change)) for name in ("mkdir", "chmod", "chown", "utime", "truncate", "setxattr"))
    yield from (("os", name, by(getattr(view, name))) for name in ("listdir", "scandir", "remove", "rmdir"))
    yield "os", "unlink", by(view.remove)
    yield from (("os", name, view.rename) for name in ("rename", "replace"))
    yield from (("os", name, view.link) for name in ("link", "symlink"))
    yield "subprocess", "Popen.__init__", view.popen
    # These open their files in compiled code.
    for module in ("torch", "torch.serialization", "torch.export"):
        yield from ((module, "save", by(view.overwrite, "f", 1)), (module, "load", by(view.read, "f")))
    yield "torch.profiler", "profile.export_chrome_trace", by(view.overwrite, "path", 1)
    yield from (("torch.jit", "ScriptModule.save", by(view.change, "f", 1)), ("torch.jit", "load", by(view.read, "f")))
    yield "torch.jit", "RecursiveScriptModule.save", by(view.change, "f", 1)
    for module in ("safetensors", "safetensors.torch"):
        yield module, "serialize_file", by(view.overwrite, "filename", 1)
        yield module, "safe_open", by(view.read, "filename")
    yield "tokenizers", "Tokenizer.save", by(view.change, "path", 1)
    yield "pyarrow", "memory_map", by(view.open)
    yield "h5py", "File.__init__", by(view.open, "name", 1)
    yield "sqlite3", "connect", by(view.change, "database")
    yield from (("cv2", "imwrite", by(view.change, "filename")), ("cv2", "imread", by(view.read, "filename")))


def _aliases(rows: list[Row]) -> Iterator[Patch]:
    """What modules took before the view began, as tarfile has ``open``, or a script ``from os import remove``."""
    homes = {"os": os, "io": io}
    replacements = {id(getattr(homes[home], name, rows)): replace for home, name, replace in rows if home in homes}
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name not in ("builtins", "_io", os.name, *homes):
            for alias, value in list(vars(module).items()):
                if id(value) in replacements:
                    yield Patch(module, alias, replacements[id(value)])


@contextmanager
def private_view(folder: Path, shared: tuple[str, ...], on_command: Callable[[str], bool]) -> Iterator[None]:
    rows = [*_rows(View(folder, shared)), *shell.rows(on_command)]
    # Python 3.10's pathlib has taken its functions from os already.
    accessor = getattr(sys.modules["pathlib"], "_normal_accessor", None)
    taken = [Patch(accessor, name, replace, optional=True) for module, name, replace in rows if module == "os"]
    taken = [patch for patch in taken if patch.name != "open"] + [Patch(accessor, "open", rows[0][2], optional=True)]
    with patched([*taken, *_aliases(rows)]), patched_on_import(rows):
        yield
