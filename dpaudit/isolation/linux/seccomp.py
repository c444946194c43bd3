"""Has the kernel pause chosen system calls of the run, until the monitor has answered. See seccomp_unotify(2).

Reading a file is never paused. If the monitor is gone, the paused calls fail.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from dpaudit.isolation.linux import libc

# Each system call's number on x86-64 and on 64-bit Arm, which has only the newer forms.
_NETWORK_CALLS = {"bind": (49, 200), "connect": (42, 203), "sendto": (44, 206)}
_FILE_CALLS = {
    "execve": (59, 221),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# These calls are paused only if the argument at this position has one of these bits.
_CONDITIONS = {"open": (1, _WRITING), "openat": (2, _WRITING), "sendto": (5, 0xFFFFFFFF)}


class _Processor(NamedTuple):
    column: int  # in the tables above
    audit_id: int
    seccomp_call: int
    tgkill_call: int


_PROCESSORS = {"x86_64": _Processor(0, 0xC000003E, 317, 234), "aarch64": _Processor(1, 0xC00000B7, 277, 131)}
_PROCESSOR = _PROCESSORS.get(os.uname().machine)
_NAMES = {numbers[_PROCESSOR.column]: name for name, numbers in (_NETWORK_CALLS | _FILE_CALLS).items() if _PROCESSOR}

# The filter is a program in classic BPF, which reads a struct seccomp_data.
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_OFFSET, _PROCESSOR_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _PAUSE = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NO_SLOW_MITIGATIONS, _NEW_LISTENER = 1, 4, 8

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST, _RESPONSE = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")


class SystemCall(NamedTuple):
    """A paused system call of a thread in the run."""

    request_id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def read(self, address: int, size: int) -> bytes:
        """Return up to ``size`` bytes of the caller's memory."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def read_text(self, address: int) -> str:
        """Return a C string from the caller's memory. A null pointer gives ""."""
        return os.fsdecode(self.read(address, 4096).partition(b"\0")[0]) if address else ""


def install_filter(watch_files: bool) -> int:
    """Pause the network calls of this process and its children, and perhaps their writes. Return the listener."""
    if _PROCESSOR is None:
        raise OSError(errno.ENOSYS, f"dpaudit does not know the system calls of {os.uname().machine}")
    calls = _NETWORK_CALLS | _FILE_CALLS if watch_files else _NETWORK_CALLS
    numbers = {name: number for name in calls if (number := calls[name][_PROCESSOR.column]) is not None}
    instructions = [struct.pack("HBBI", *fields) for fields in _program(_PROCESSOR.audit_id, numbers)]
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc.forbid_new_privileges()
    flags = _NEW_LISTENER | _NO_SLOW_MITIGATIONS
    return libc.call("syscall", _PROCESSOR.seccomp_call, _SET_FILTER, flags, program, purpose="seccomp")


def _program(audit_id: int, numbers: dict[str, int]) -> Iterator[tuple[int, int, int, int]]:
    """Yield instructions: the operation, how many to skip if it is true, how many if it is false, and its operand."""
    yield _LOAD, 0, 0, _PROCESSOR_OFFSET
    yield _JUMP_IF_EQUAL, 1, 0, audit_id
    yield _RETURN, 0, 0, _ALLOW
    yield _LOAD, 0, 0, _NUMBER_OFFSET
    for name, number in numbers.items():
        body = [(_RETURN, 0, 0, _PAUSE)]
        if name in _CONDITIONS:
            position, bits = _CONDITIONS[name]
            test = [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * position), (_JUMP_IF_ANY_BIT, 0, 1, bits)]
            body = [*test, *body, (_RETURN, 0, 0, _ALLOW)]
        yield _JUMP_IF_EQUAL, 0, len(body), number
        yield from body
    yield _RETURN, 0, 0, _ALLOW


def receive(listener: int) -> SystemCall:
    """Return the next paused call. Raises FileNotFoundError if a signal has interrupted it meanwhile."""
    fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST.size))
    request_id, thread, number, *arguments = _REQUEST.unpack(request)
    return SystemCall(request_id, thread, _NAMES[number], tuple(arguments))


def answer(listener: int, call: SystemCall, error: int) -> None:
    """Have the call fail with this errno, or with 0 let it go on. Raises FileNotFoundError as ``receive`` does."""
    fcntl.ioctl(listener, _SEND, bytearray(_RESPONSE.pack(call.request_id, 0, -error, 0 if error else _CONTINUE)))


def signal_thread(process: int, thread: int, number: int) -> None:
    """Send a signal to one thread of another process. With ``os.kill``, any of its threads might get it."""
    if _PROCESSOR:
        libc.call("syscall", _PROCESSOR.tgkill_call, process, thread, number)
