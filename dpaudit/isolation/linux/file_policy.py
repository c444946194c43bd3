"""Decides, under Landlock, whether a paused system call would change a real file."""

import os
import struct
from typing import Literal, NamedTuple

from dpaudit.isolation.inside.private_view import PrivateView
from dpaudit.isolation.linux.seccomp import SystemCall
from dpaudit.isolation.settings import SHARED_MEMORY, Settings, is_within

_CURRENT_FOLDER, _NO_FOLLOW, _EMPTY_PATH = -100, 0x100, 0x1000  # AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH
_MOST_ARGUMENTS = 64  # of a command, that are looked at


class _Operand(NamedTuple):
    """A file that a system call changes, by the positions of the arguments that name it."""

    descriptor: int | None  # of the folder in which the path starts, or of the file itself
    path: int | None
    # The call fails by itself, with an error that programs expect, unless the file is in this state.
    needs: Literal["present", "absent", "either"] = "present"
    follows_link: bool = True
    flags: int | None = None  # which may say not to follow a link


def _new_entry(descriptor: int | None, path: int) -> _Operand:
    return _Operand(descriptor, path, "absent", follows_link=False)


def _old_entry(descriptor: int | None, path: int) -> _Operand:
    return _Operand(descriptor, path, follows_link=False)


_GROUPS = {
    "open creat": [_Operand(None, 0, "either")],
    "openat": [_Operand(0, 1, "either")],
    "truncate chmod chown utime utimes setxattr removexattr": [_Operand(None, 0)],
    "fchmod fchown fsetxattr fremovexattr": [_Operand(0, None)],
    "fchmodat futimesat": [_Operand(0, 1)],
    "setxattrat removexattrat": [_Operand(0, 1, flags=2)],
    "fchmodat2 utimensat": [_Operand(0, 1, flags=3)],
    "fchownat": [_Operand(0, 1, flags=4)],
    "mkdir mknod": [_new_entry(None, 0)],
    "mkdirat mknodat": [_new_entry(0, 1)],
    "link symlink": [_new_entry(None, 1)],
    "symlinkat": [_new_entry(1, 2)],
    "linkat": [_new_entry(2, 3)],
    "rmdir unlink lchown lsetxattr lremovexattr": [_old_entry(None, 0)],
    "unlinkat": [_old_entry(0, 1)],
    "rename": [_old_entry(None, 0), _Operand(None, 1, "either", follows_link=False)],
    "renameat renameat2": [_old_entry(0, 1), _Operand(2, 3, "either", follows_link=False)],
}
_OPERANDS = {name: operands for names, operands in _GROUPS.items() for name in names.split()}


def refused_path(call: SystemCall, settings: Settings) -> str | None:
    """Return the real file that the call would change, or None if it may go on."""
    for operand in _OPERANDS[call.name]:
        if _names_nothing(call, operand):
            return None
        path = _resolve(call, operand)
        exists = os.path.lexists(path)
        fails_anyway = operand.needs == ("absent" if exists else "present")
        if not (fails_anyway or _is_writable(path, call, settings)):
            return path
    return None


def stale_argument(call: SystemCall, settings: Settings) -> str | None:
    """For an ``execve``: return a file among its arguments that differs in the private view, which it will not have."""
    folder = os.readlink(f"/proc/{call.thread}/cwd")
    program = os.path.join(folder, call.read_text(call.arguments[0]))
    # A search of PATH tries each folder in turn.
    if not os.path.exists(program) or os.path.basename(program).startswith("python"):
        return None
    view = PrivateView(settings)
    pointers = call.read(call.arguments[1], 8 * _MOST_ARGUMENTS)
    for (pointer,) in struct.iter_unpack("Q", pointers[8:]):
        if not pointer:
            break
        path = os.path.realpath(os.path.join(folder, call.read_text(pointer).rpartition("=")[2]))
        if view.differs(path):
            return path
    return None


def _names_nothing(call: SystemCall, operand: _Operand) -> bool:
    """Return whether the path is "", so that the call fails by itself. CUDA starts only if ``unlink("")`` does so."""
    if operand.path is None or not (pointer := call.arguments[operand.path]):
        return False
    means_descriptor = operand.flags is not None and call.arguments[operand.flags] & _EMPTY_PATH
    return not (means_descriptor or call.read_text(pointer))


def _resolve(call: SystemCall, operand: _Operand) -> str:
    """Return the operand's absolute path, as the calling thread means it."""
    process = f"/proc/{call.thread}"
    start = f"{process}/cwd"
    if operand.descriptor is not None:
        descriptor = struct.unpack_from("i", struct.pack("Q", call.arguments[operand.descriptor]))[0]
        if descriptor != _CURRENT_FOLDER:
            start = f"{process}/fd/{descriptor}"
    text = "" if operand.path is None else call.read_text(call.arguments[operand.path])
    path = os.path.join(start, text).rstrip(os.sep)
    for alias, meaning in (("/proc/self", process), ("/proc/thread-self", process), ("/dev/fd", f"{process}/fd")):
        if is_within(path, alias):
            path = meaning + path.removeprefix(alias)
    if path in ("/dev/stdout", "/dev/stderr"):
        return path
    is_told_not_to_follow = operand.flags is not None and call.arguments[operand.flags] & _NO_FOLLOW
    if not text or (operand.follows_link and not is_told_not_to_follow):
        return os.path.realpath(path)
    return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))


def _is_writable(path: str, call: SystemCall, settings: Settings) -> bool:
    if is_within(path, *settings.writable_folders):
        return True
    shared_memory = os.path.realpath("/dev/shm")
    if is_within(os.path.dirname(path), shared_memory):
        # Loaders and NCCL need new entries here. Those of other programs, and projects that people keep here, stay.
        name = os.path.relpath(path, shared_memory).split(os.sep)[0].removesuffix(" (deleted)")
        if not os.path.lexists(os.path.join(shared_memory, name)):
            settings.mark(SHARED_MEMORY, name)
        return settings.has_mark(SHARED_MEMORY, name)
    streams = [os.path.realpath(f"/proc/{call.thread}/fd/{number}") for number in (1, 2)]
    return is_within(path, "/dev", "/proc") or (call.name in ("open", "openat") and path in streams)
