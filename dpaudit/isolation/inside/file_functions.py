"""Sends Python's file functions, and a few compiled libraries' own, through the private view.

The list need not be complete. A write that it misses is refused by the barrier, and reported.
"""

import io
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from dpaudit.isolation.inside.entries import Entries, Entry
from dpaudit.isolation.inside.patching import FunctionPatch, patch_for_good
from dpaudit.isolation.inside.private_view import PrivateView
from dpaudit.isolation.settings import Settings

__tracebackhide__ = True

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NO_PATH = re.compile(r":memory:|file:|\w\w+://")  # sqlite's names, and addresses

# From a resolved path and the call's further arguments, to the file that the call is to be made on.
Locate = Callable[[str, tuple[Any, ...], dict[str, Any]], str]


def use_private_view(settings: Settings) -> None:
    """Have this process see the run's private view from now on."""
    functions = _FileFunctions(PrivateView(settings))
    patch_for_good(functions.patches())
    sys.meta_path.insert(sys.meta_path.index(PathFinder), functions)


class _ThreadState(threading.local):
    is_in_view = False  # the view's own calls must reach the original functions


class _FileFunctions:
    """Makes the replacements. Each method that takes ``original`` returns the function that stands in for it."""

    def __init__(self, view: PrivateView) -> None:
        self._view, self._thread = view, _ThreadState()
        self._open_folders: dict[int, str] = {}  # by descriptor, for the calls that take a dir_fd

    def patches(self) -> Iterator[FunctionPatch]:
        read = partial(self._redirecting, lambda path, args, kwargs: self._view.readable(path))
        change = partial(self._redirecting, lambda path, args, kwargs: self._view.writable(path))
        overwrite = partial(self._redirecting, lambda path, args, kwargs: self._view.writable(path, False))
        by_mode = partial(self._redirecting, self._locate_by_mode)
        yield from ((module, "open", by_mode("file")) for module in ("builtins", "io"))
        yield "os", "open", self._open_descriptor
        yield "os", "close", self._close
        yield from (("os", name, self._working_folder) for name in ("getcwd", "getcwdb"))
        for name in ("stat", "statvfs", "access", "chdir", "listxattr", "getxattr"):
            yield "os", name, read("path")
        yield from (("os", name, read("path", follows_link=False)) for name in ("lstat", "readlink"))
        for name in ("chmod", "chown", "chflags", "utime", "truncate", "setxattr"):
            yield "os", name, change("path")
        yield from (("os", name, change("path", follows_link=False)) for name in ("mkdir", "mkfifo"))
        yield "os", "symlink", change("dst", 1, follows_link=False)
        yield from (("os", "listdir", self._listdir), ("os", "scandir", self._scandir))
        yield from (("os", name, partial(self._removing, self._view.remove)) for name in ("remove", "unlink"))
        yield "os", "rmdir", partial(self._removing, self._view.remove_folder)
        yield from (("os", name, partial(self._with_two_paths, self._view.rename)) for name in ("rename", "replace"))
        yield "os", "link", partial(self._with_two_paths, self._link)
        yield "subprocess", "Popen.__init__", read("cwd", 10)  # a program may start in a folder that only the view has
        yield "importlib.machinery", "SourceFileLoader.set_data", self._save_byte_code
        # These open their files in compiled code.
        for module in ("torch.serialization", "torch.export"):
            yield from ((module, "save", overwrite("f", 1)), (module, "load", read("f")))
        yield "torch.profiler", "profile.export_chrome_trace", overwrite("path", 1)
        yield from (("torch.jit", f"{name}.save", change("f", 1)) for name in ("ScriptModule", "RecursiveScriptModule"))
        yield "torch.jit", "load", read("f")
        yield "safetensors", "serialize_file", overwrite("filename", 1)
        yield "safetensors", "safe_open", read("filename")
        yield "tokenizers", "Tokenizer.save", change("path", 1)
        yield "tokenizers", "Tokenizer.from_file", read("path")
        yield "pyarrow", "memory_map", by_mode("path")
        yield "pyarrow.parquet", "ParquetWriter.__init__", overwrite("where", 1)
        yield "pyarrow.parquet", "ParquetFile.__init__", read("source", 1)
        yield "pyarrow.parquet", "read_table", read("source")
        yield "h5py", "File.__init__", by_mode("name", 1)
        yield "sqlite3", "connect", change("database")
        yield from (("cv2", "imwrite", change("filename")), ("cv2", "imread", read("filename")))

    @contextmanager
    def _in_view(self, given_path: Any = None) -> Iterator[None]:
        """Let the view use the original functions. An error then names the path as the script gave it."""
        before, self._thread.is_in_view = self._thread.is_in_view, True
        try:
            yield
        except OSError as error:
            error.filename = os.fspath(given_path) if isinstance(given_path, str | os.PathLike) else error.filename
            raise
        finally:
            self._thread.is_in_view = before

    def _resolve(self, given: Any, dir_fd: int | None = None, follow_link: bool = True) -> str | None:
        """Return the view's path for an argument, or None if the call is to be left as it is."""
        if self._thread.is_in_view or not isinstance(given, str | bytes | os.PathLike):
            return None
        if not (text := os.fsdecode(given)) or _NO_PATH.match(text):
            return None
        if dir_fd is not None and not os.path.isabs(text):
            if dir_fd not in self._open_folders:
                return None
            text = os.path.join(self._open_folders[dir_fd], text)
        with self._in_view(given):
            return self._view.resolve(text if follow_link else text.rstrip(os.sep) or os.sep, follow_link)

    def _redirecting(
        self, locate: Locate, keyword: str, position: int = 0, follows_link: bool = True
    ) -> Callable[[Any], Any]:
        """Return the patch for a function that takes a path at this position, or by this keyword."""

        def replace(original: Any) -> Any:
            def redirected(*args: Any, **kwargs: Any) -> Any:
                given = args[position] if len(args) > position else kwargs.get(keyword)
                path = self._resolve(given, kwargs.get("dir_fd"), follows_link and kwargs.get("follow_symlinks", True))
                if path is None or kwargs.get("filesystem") is not None:  # Arrow's path may then be a bucket's
                    return original(*args, **kwargs)
                with self._in_view(given):
                    target = locate(path, args[position + 1 :], kwargs)
                if len(args) > position:
                    args = (*args[:position], target, *args[position + 1 :])
                else:
                    kwargs[keyword] = target
                return _call_under_name(given, target, original, args, kwargs)

            return redirected

        return replace

    def _locate_by_mode(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        mode = args[0] if args else kwargs.get("mode", "r")
        return self._view.readable(path) if set(mode).isdisjoint("wax+") else self._view.writable(path, "w" not in mode)

    def _open_descriptor(self, original: Any) -> Any:
        def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
            if (resolved := self._resolve(path, dir_fd, not flags & (os.O_NOFOLLOW | os.O_EXCL))) is None:
                return original(path, flags, mode, dir_fd=dir_fd)
            is_emptied = flags & os.O_TRUNC and flags & os.O_CREAT and not flags & os.O_EXCL
            with self._in_view(path):
                if flags & _WRITING:
                    descriptor = original(self._view.writable(resolved, keep_contents=not is_emptied), flags, mode)
                else:
                    descriptor = original(self._view.readable(resolved), flags, mode)
            self._open_folders.pop(descriptor, None)
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                self._open_folders[descriptor] = resolved
            return descriptor

        return open_descriptor

    def _close(self, original: Any) -> Any:
        def close(fd: int) -> None:
            self._open_folders.pop(fd, None)
            original(fd)

        return close

    def _working_folder(self, original: Any) -> Any:
        def getcwd() -> str | bytes:
            path = self._view.outside_copies(os.fsdecode(folder := original()))
            return os.fsencode(path) if isinstance(folder, bytes) else path

        return getcwd

    def _entries(self, given: Any) -> list[Entry] | None:
        folder = given if isinstance(given, int) else os.fspath(os.curdir if given is None else given)
        resolved = self._open_folders.get(folder) if isinstance(folder, int) else self._resolve(folder)
        if resolved is None or self._thread.is_in_view:
            return None
        with self._in_view(folder):
            return [Entry(entry, folder, resolved) for entry in self._view.entries(resolved)]

    def _listdir(self, original: Any) -> Any:
        def listdir(path: Any = None) -> list[Any]:
            entries = self._entries(path)
            return original(path) if entries is None else [entry.name for entry in entries]

        return listdir

    def _scandir(self, original: Any) -> Any:
        def scandir(path: Any = None) -> Any:
            entries = self._entries(path)
            return original(path) if entries is None else Entries(entries)

        return scandir

    def _removing(self, remove: Callable[[str], None], original: Any) -> Any:
        def remove_in_view(path: Any, *, dir_fd: int | None = None) -> None:
            if (resolved := self._resolve(path, dir_fd, follow_link=False)) is None:
                return original(path, dir_fd=dir_fd)
            with self._in_view(path):
                remove(resolved)

        return remove_in_view

    def _with_two_paths(self, action: Callable[[str, str], None], original: Any) -> Any:
        def act_in_view(src: Any, dst: Any, **options: Any) -> None:
            source = self._resolve(src, options.get("src_dir_fd"), follow_link=False)
            target = self._resolve(dst, options.get("dst_dir_fd"), follow_link=False)
            if source is None or target is None:
                return original(src, dst, **options)
            with self._in_view(src):
                action(source, target)

        return act_in_view

    def _link(self, source: str, target: str) -> None:
        """Link to the copy, as a hard link to the real file would let a change through to it."""
        os.link(self._view.writable(source), self._view.writable(target))

    def _save_byte_code(self, original: Any) -> Any:
        """Importlib has file functions of its own. Its byte code goes to the copies, where keeping.py finds it."""

        def set_data(loader: Any, path: str, data: bytes, **options: Any) -> None:
            with self._in_view():
                copy = self._view.copy_of(self._view.resolve(path))
            original(loader, copy, data, **options)

        return set_data

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        """Find a module that the script has written. This object is an entry of ``sys.meta_path`` for that."""
        with self._in_view():
            copies = [self._view.copy_of(os.path.abspath(folder)) for folder in (sys.path if path is None else path)]
            spec = PathFinder.find_spec(name, [copy for copy in copies if os.path.isdir(copy)], target)
        # A copied folder without an __init__.py is no package of its own.
        return spec if spec and spec.origin and self._view.is_copy(spec.origin) else None


def _call_under_name(given: Any, target: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call on the file ``target``, and have its error or its open file show the path that the script gave."""
    try:
        result = function(*args, **kwargs)
    except OSError as error:
        if error.filename == target:
            error.filename = os.fspath(given)
        raise
    if isinstance(result, io.IOBase):
        buffer: Any = getattr(result, "buffer", result)
        with suppress(AttributeError):
            getattr(buffer, "raw", buffer).name = os.fspath(given)
    return result
