"""Temporary folders that are removed however their owner ends, even by SIGKILL. They hold the user's data.

This file is also the program that does the removing. It waits until its owner tells it to, or dies.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_RETRIES_AFTER_A_KILL = 30  # one a second: a process that is still ending may make the folder again


@contextmanager
def removed_afterwards(folder: str, shared_lock: int | None = None) -> Iterator[str]:
    """Yield the folder. Afterwards end the isolated processes that still use it, and remove it.

    Several processes may own one folder. Each then holds a shared ``flock`` on the descriptor ``shared_lock``, and the
    last one to leave removes the folder.
    """
    import subprocess  # the remover starts sooner without it

    locks = [] if shared_lock is None else [shared_lock]
    command = [sys.executable, "-I", "-S", __file__, folder, *map(str, locks)]
    remover = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of the reach of Ctrl-C
        pass_fds=locks,
    )
    try:
        yield folder
    finally:
        remover.communicate(b".")


def remove_tree(folder: str) -> None:
    """Remove a folder, also where overlayfs or the script has taken away the permission to enter a part of it."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, subfolders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in subfolders):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _end_stray_processes(folder: str) -> None:
    """Kill the processes whose environment says that they are inside the isolated run that has this folder."""
    marker = os.fsencode(os.path.join(folder, "settings-"))
    for pid in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            variables = file.read().split(b"\0")
            if any(entry.startswith(b"DPAUDIT_ISOLATED=") and marker in entry for entry in variables):
                os.kill(int(pid), signal.SIGKILL)


def _remove_shared_memory(folder: str) -> None:
    """Remove what the run made in the real /dev/shm. ``linux/file_policy.py`` has noted each name."""
    with suppress(FileNotFoundError):
        for name in os.listdir(os.path.join(folder, "shared-memory")):
            path = os.path.join("/dev/shm", name)
            with suppress(OSError):
                if os.path.isdir(path) and not os.path.islink(path):
                    remove_tree(path)
                else:
                    os.remove(path)


def _is_last_owner(shared_lock: int) -> bool:
    import fcntl  # Windows lacks it, and shares no folder

    fcntl.flock(shared_lock, fcntl.LOCK_UN)
    try:
        fcntl.flock(shared_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def main(folder: str, shared_lock: str = "") -> None:
    """Wait until the run's owner ends, then end its stray processes and remove its temporary folder."""
    owner_was_killed = not sys.stdin.buffer.read(1)
    if shared_lock and not _is_last_owner(int(shared_lock)):
        return
    _end_stray_processes(folder)
    _remove_shared_memory(folder)
    remove_tree(folder)
    if owner_was_killed and not shared_lock:  # the name of a shared folder may be in use again
        for _ in range(_RETRIES_AFTER_A_KILL):
            time.sleep(1)
            remove_tree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
