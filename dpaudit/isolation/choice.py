"""Picks the barrier for a run, by trying each one that the system might have."""

import os
import subprocess
import sys
import tempfile
from functools import cache

from dpaudit.isolation import launcher, macos
from dpaudit.isolation.cleanup import remove_tree
from dpaudit.isolation.settings import BARRIER_ERROR, SUBFOLDERS, Barrier, IsolationError, Settings

CHOSEN_BARRIER = "DPAUDIT_BARRIER"  # the variable by which a user picks one
_CAP_SYS_ADMIN = 1 << 21
_BARRIERS: dict[str, tuple[Barrier, ...]] = {"linux": ("namespaces", "landlock"), "darwin": ("sandbox-exec",)}


def barrier_prefix(settings: Settings, settings_file: str) -> list[str]:
    """Return the words that, put before a command, run it behind the barrier."""
    if settings.barrier == "none":
        return []
    if settings.barrier == "sandbox-exec":
        return macos.sandbox_prefix(settings)
    return [sys.executable, "-I", "-S", launcher.__file__, settings_file]


def choose_barrier(temporary_folder: str) -> tuple[Barrier, str]:
    """Return the best barrier that works here, and the folder in which to make the run's own.

    That is ``temporary_folder``, unless the only way is to keep the run's files in memory: a container's /tmp is an
    overlay itself, and cannot hold the writes of another.
    """
    candidates = _BARRIERS.get(sys.platform, ())
    if chosen := os.environ.get(CHOSEN_BARRIER):
        if chosen not in candidates:
            raise IsolationError(f"{CHOSEN_BARRIER} is {chosen!r}; on this system it can be {' or '.join(candidates)}")
        candidates = tuple(barrier for barrier in candidates if barrier == chosen)
    elif sys.platform == "linux" and _works_in_foreign_folder():
        candidates = candidates[::-1]
    trials = [(barrier, temporary_folder) for barrier in candidates]
    if "namespaces" in candidates and os.access("/dev/shm", os.W_OK):
        trials.append(("namespaces", os.path.realpath("/dev/shm")))
    problems: dict[Barrier, str] = {}
    for barrier, parent_folder in trials:
        if not (problem := why_unavailable(barrier, parent_folder, os.getcwd())):
            return barrier, parent_folder
        problems.setdefault(barrier, f"{barrier}: {problem}")
    reasons = "; ".join(problems.values()) or "it has no barrier"
    raise IsolationError(
        f"this system cannot keep the script from changing your files ({reasons}). "
        "On Windows, run dpaudit in WSL. To let the script write and upload for real, add --no-isolation"
    )


def _works_in_foreign_folder() -> bool:
    """Return whether an ordinary user works in a folder of another user or group, as on a shared project disk.

    A user namespace knows only the user's own two ids, and its overlays cannot change files that have others.
    """
    status = os.stat(".")
    is_foreign = (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
    return is_foreign and os.access(".", os.W_OK) and not _may_mount()


def _may_mount() -> bool:
    """Return whether this process needs no user namespace. Root does need one in most containers."""
    with open("/proc/self/status", "rb") as status:
        capabilities = next(int(line.split()[1], 16) for line in status if line.startswith(b"CapEff:"))
    return bool(capabilities & _CAP_SYS_ADMIN)


@cache
def why_unavailable(barrier: Barrier, parent_folder: str, working_folder: str) -> str:
    """Enter the barrier in a process that does nothing else. Return the error, or "" if it works."""
    settings = Settings(tempfile.mkdtemp(prefix="dpaudit-", dir=parent_folder), barrier)
    try:
        for name in SUBFOLDERS:
            os.mkdir(settings.path(name))
        command = barrier_prefix(settings, settings.save())
        if barrier == "sandbox-exec":
            command.append("/usr/bin/true")
        trial = subprocess.run(
            command, cwd=working_folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if trial.returncode == 0:
            return ""
        return barrier_error(settings) or trial.stderr.strip().rpartition("\n")[2] or f"status {trial.returncode}"
    except OSError as error:
        return str(error)
    finally:
        remove_tree(settings.folder)


def barrier_error(settings: Settings) -> str:
    """Return why the launcher could not enter the barrier, or ""."""
    if not settings.has_mark(BARRIER_ERROR):
        return ""
    with open(settings.path(BARRIER_ERROR), encoding="utf-8") as file:
        return file.read() or "the temporary disk is full"
