"""Other programs do not have a run's private view of the files. So the commonest file commands are done in Python."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from dpaudit.core.imports import Row
from dpaudit.core.session import Session

__tracebackhide__ = True

_SILENCING = re.compile(r"[12&]?>>?\s*(/dev/null|&[12])|\|\|\s*true\s*$")
_DESTRUCTIVE = re.compile(r"""(^|[\s;&|(`'"])(/bin/|/usr/bin/)?(rm|rmdir|mv|cp)\s""")
_SHELLS = ("sh", "bash", "dash", "zsh")


def _remove(paths: list[str]) -> None:
    for path in filter(os.path.lexists, paths):
        (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)


def _make(paths: list[str]) -> None:
    for path in paths:
        os.makedirs(path, exist_ok=True)


def _touch(paths: list[str]) -> None:
    for path in paths:
        Path(path).touch()


def _copy(paths: list[str]) -> None:
    *sources, target = paths
    for source in sources:
        into = os.path.join(target, os.path.basename(source.rstrip(os.sep))) if os.path.isdir(target) else target
        if os.path.isdir(source):
            shutil.copytree(source, into, dirs_exist_ok=True)
        else:
            shutil.copy(source, into)


def _move(paths: list[str]) -> None:
    _copy(paths)
    _remove(paths[:-1])


_COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "rm": _remove,
    "mkdir": _make,
    "touch": _touch,
    "cp": _copy,
    "mv": _move,
}


def _status(command: Any, in_shell: bool, folder: str = "") -> int | None:
    """None if it is not such commands alone, and nothing was done."""
    if in_shell and isinstance(command, str):
        command = _SILENCING.sub("", command)
        lines = command.replace("&&", ";").split(";")
        if not set(command.replace("&&", "")).isdisjoint("|&<>$`(){}\n"):
            return None
        try:
            commands = [words for line in lines if (words := shlex.split(line))]
        except ValueError:
            return None
    else:
        commands = [list(map(os.fsdecode, command))] if isinstance(command, list | tuple) and command else []
    if not commands or any(os.path.basename(words[0]) not in _COMMANDS or len(words) < 2 for words in commands):
        return None
    try:
        for name, *words in commands:
            paths = [word for word in words if not word.startswith("-")]
            paths = [os.path.join(folder, os.path.expanduser(path) if in_shell else path) for path in paths]
            if in_shell:
                paths = [found for path in paths for found in glob.glob(path) or [path]]
            _COMMANDS[os.path.basename(name)](paths)
    except (OSError, ValueError):
        return 1
    return 0


def _for_shell(args: Any, in_shell: bool) -> str | None:
    """The text that a shell is to run, if Popen's arguments start one."""
    words = list(map(os.fsdecode, [args] if isinstance(args, str | bytes | os.PathLike) else args))
    if in_shell:
        return next(iter(words), None)
    if words and os.path.basename(words[0]) in _SHELLS:
        return next((text for option, text in pairwise(words) if re.fullmatch(r"-[a-z]*c", option)), None)
    return None


def let_run(session: Session, command: str) -> bool:
    if _DESTRUCTIVE.search(command):
        session.skip(f"the command `{command:.80}`", "it was not run, as it would remove or overwrite real files")
        return False
    session.skip(f"what `{command:.80}` does to files", "another program sees, and may change, the real ones")
    return True


def rows(on_other: Callable[[str], bool]) -> Iterator[Row]:
    """``on_other`` is told of the shell commands that cannot be done so, and says whether to run it."""

    def system(original: Any) -> Any:
        def run(command: Any) -> int:
            if (status := _status(command, in_shell=True)) is not None:
                return status << 8
            # It may start the job's own processes, which have the view.
            is_python = "python" in str(command) and not _DESTRUCTIVE.search(str(command))
            return original(command) if is_python or on_other(str(command)) else 0

        return run

    def popen(original: Any) -> Any:
        def start(self: Any, args: Any, *rest: Any, **options: Any) -> None:
            args = list(args) if isinstance(args, Iterator) else args
            text = _for_shell(args, bool(options.get("shell")))
            status = _status(text or args, bool(text), os.fsdecode(options.get("cwd") or ""))
            if status is None and text and _DESTRUCTIVE.search(text) and not on_other(text):
                status = 0
            if status is not None:
                args, options = f"exit {status}", options | {"shell": True, "cwd": None}
            original(self, args, *rest, **options)

        return start

    yield "os", "system", system
    yield "subprocess", "Popen.__init__", popen
