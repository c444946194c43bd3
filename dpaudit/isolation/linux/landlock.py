"""Makes every file read-only for this process and its children, except in a few folders. See landlock(7)."""

import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

from dpaudit.isolation.linux import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, with these numbers on every processor
_ASK_VERSION, _RULE_PATH_BENEATH = 1, 1

# Access rights.
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))  # files, folders, links, sockets, pipes and devices
_MOVE = 1 << 13  # from version 2 on
_TRUNCATE = 1 << 14  # from version 3 on


def restrict_writes(writable_folders: Iterable[str]) -> None:
    """Allow writes only in these folders, to devices, to shared memory, and to the inherited stdout and stderr."""
    version = libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION, purpose="Landlock")
    write = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    everything = write | _REMOVE_AND_MAKE | (_MOVE if version >= 2 else 0)
    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0, purpose="Landlock")
    for folder in writable_folders:
        _allow(ruleset, folder, everything)
    with suppress(FileNotFoundError):
        _allow(ruleset, "/dev/shm", everything)  # file_policy.py guards the files that were there before
    for folder in ("/dev", "/proc"):  # CUDA writes to /dev/nvidia*, and names its threads through /proc
        _allow(ruleset, folder, write)
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                _allow(ruleset, f"/proc/self/fd/{descriptor}", write)
    libc.forbid_new_privileges()
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0, purpose="Landlock")
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)
        libc.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0, purpose=f"Landlock's rule for {path}")
    finally:
        os.close(descriptor)
