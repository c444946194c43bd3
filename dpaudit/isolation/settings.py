"""The settings of one isolated run, and the layout of its temporary folder.

Every process of the run reads them as it starts, so this module imports little.
"""

import json
import os
from typing import Literal, NamedTuple

Barrier = Literal["namespaces", "landlock", "sandbox-exec", "none"]

# The variable that lists the settings files of the runs that a process is inside, outermost first.
SETTINGS_FILES = "DPAUDIT_ISOLATED"

# Sub-folders of a run's temporary folder.
TEMPORARY = "tmp"  # stays writable for every program
LAYERS = "layers"  # namespaces: one numbered folder for each overlay
COPIES, REMOVED = "copies", "removed"  # private view: the files that were written, and a mark for each removed one
REFUSALS, FAILURES = "refusals", "failures"  # see refusals.py
STACKS = "stacks"  # a file for each Python process, to which it writes its stack on request
SOCKETS = "sockets"  # a mark for each socket on which the run itself listens
SHARED_MEMORY = "shared-memory"  # a mark for each entry that the run made in the real /dev/shm
SUBFOLDERS = (TEMPORARY, LAYERS, COPIES, REMOVED, REFUSALS, FAILURES, STACKS, SOCKETS, SHARED_MEMORY)

# Files in it. The first two are empty, and tell by their age when something first happened.
CONNECTED, TRAINING = "connected", "training"
BARRIER_ERROR = "barrier-error"  # why the launcher could not enter the barrier


class IsolationError(RuntimeError):
    """The system has no barrier that works, so the command was not started."""


class Settings(NamedTuple):
    """What the launcher and the processes inside a run need to know about it."""

    folder: str
    barrier: Barrier
    allow_network: bool = False
    has_outside_ranks: bool = False  # the command is one rank of a job that another launcher started
    shared_folders: tuple[str, ...] = ()  # real folders that stay writable, through which dpaudit's processes talk
    named_paths: tuple[str, ...] = ()  # those in the command and its environment, where it is likely to write
    monitor_address: str = ""  # of the socket through which the launcher reaches linux/monitor.py
    monitor_pid: int = 0

    @property
    def has_private_view(self) -> bool:
        return self.barrier in ("landlock", "sandbox-exec")

    @property
    def has_private_network(self) -> bool:
        return self.barrier == "namespaces" and not (self.allow_network or self.has_outside_ranks)

    @property
    def writable_folders(self) -> tuple[str, ...]:
        """The real folders in which the run may write."""
        return (self.folder, *self.shared_folders)

    def path(self, *names: str) -> str:
        """Return a path inside the run's temporary folder."""
        return os.path.join(self.folder, *names)

    def mark(self, *names: str) -> None:
        """Make an empty file in the run's temporary folder. One that exists keeps its age."""
        os.close(os.open(self.path(*names), os.O_WRONLY | os.O_CREAT, 0o600))

    def has_mark(self, *names: str) -> bool:
        return os.path.exists(self.path(*names))

    def save(self) -> str:
        """Write the settings to the run's folder, which the ranks of a job may share, and return the file's path."""
        with open(path := self.path(f"settings-{os.getpid()}.json"), "w", encoding="utf-8") as file:
            json.dump(self, file)
        return path


def load_settings(path: str) -> Settings:
    """Read a file that ``Settings.save`` wrote."""
    with open(path, encoding="utf-8") as file:
        return Settings(*json.load(file))


def enclosing_runs() -> list[Settings]:
    """Return the settings of the isolated runs that this process is inside, outermost first."""
    paths = os.environ.get(SETTINGS_FILES, "").split(os.pathsep)
    return [load_settings(path) for path in paths if os.path.exists(path)]


def is_within(path: str, *folders: str) -> bool:
    """Return whether an absolute path is one of these folders, or lies below one."""
    return (path + os.sep).startswith(tuple(os.path.join(folder, "") for folder in folders))
