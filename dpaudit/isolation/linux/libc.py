"""Calls into the C library, for the system calls that Python 3.10's ``os`` lacks."""

import ctypes
import os

_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | str | bytes | None, purpose: str = "") -> int:
    """Call a C function and return its result. If it fails, raise an OSError that names ``purpose``."""
    result = getattr(_libc, function)(*map(_to_c, arguments))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{purpose or function}: {os.strerror(number)}")
    return result


def _to_c(argument: int | str | bytes | None) -> object:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return os.fsencode(argument) if isinstance(argument, str) else argument


def forbid_new_privileges() -> None:
    """Keep programs such as ``sudo`` from gaining privileges. Landlock and seccomp require that."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def let_read_memory(pid: int) -> None:
    """Let another process read this one's memory, which Ubuntu otherwise allows only to its ancestors."""
    call("prctl", _PR_SET_PTRACER, pid, 0, 0, 0)


def use_no_name_server() -> None:
    """Have this process look hosts up on this machine only.

    A name server that cannot be reached is an error, of which each client of a TCPStore warns. An address that simply
    has no name is none.
    """
    if configure := getattr(_libc, "__nss_configure_lookup", None):  # only glibc has it
        configure(b"hosts", b"files myhostname")
