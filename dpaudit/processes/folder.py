"""The temporary folder through which the processes of a job, on one machine, report. Does not import torch."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from dpaudit.core import files
from dpaudit.isolation.settings import SETTINGS_FILES
from dpaudit.processes import pickles
from dpaudit.processes.plan import Plan
from dpaudit.report.records import Results

JOBS = "DPAUDIT_JOBS"  # the variable that lists the folders of the jobs that a process belongs to, outermost first
IN_COMMAND = "DPAUDIT_COMMAND"  # set if the job is a command, which may run several Python programs in turn
SLOWEST_IMPORT = 60.0  # seconds for which a process may be importing torch
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class Stall:
    """How long a process has made no progress, and where its threads are."""

    seconds: float
    in_collective: bool
    threads: tuple[str, ...]  # for each thread, its name and the user's line


@dataclass(frozen=True)
class ProcessState:
    """What one process last wrote about itself: its rank, its findings, and whether and how it ended."""

    name: str  # unique in the job, and sorts by the time of joining
    pid: int
    parent_pid: int
    rank: int | None = None
    world_size: int = 1
    is_active: bool = False  # it has audited something or joined a process group
    is_reporter: bool = True  # False for a rank that leaves the job's report to another
    results: Results = field(default_factory=Results)
    has_ended: bool = False
    failure: str = ""  # why it did not reach its end
    needs_real_gpu: bool = False  # it failed on something that virtual GPUs lack, so the script is not at fault
    was_signalled: bool = False
    exit_status: int = 0  # 0 also if it is not known
    stall: Stall | None = None
    is_alive: bool = False  # set by the reader

    def with_exit_status(self, status: int) -> "ProcessState":
        """Return a copy for a process that exited with this status, which is a failure unless it is 0."""
        return replace(self, exit_status=status, failure=f"it exited with status {status}" if status else "")


class JobFolder:
    """The files through which a job's processes report.

    It holds the pickled plan and, for each process, NAME.state, NAME.lock while it lives, and PID.joining while it
    imports torch.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._cache: dict[str, tuple[object, ProcessState]] = {}

    @classmethod
    @contextmanager
    def create(cls, plan: Plan, *, supervised: bool = False, within: str | None = None) -> Iterator["JobFolder"]:
        """Yield a new folder that holds the plan, and remove it afterwards. ``within`` is its parent folder."""
        folder, creator_pid = cls(tempfile.mkdtemp(prefix="dpaudit-", dir=within)), os.getpid()
        try:
            pickles.write(folder.path / "plan", plan)
            with ExitStack() as stack:
                if supervised:
                    _lock(stack.enter_context(open(folder.path / "supervisor.lock", "wb")).fileno())
                yield folder
        finally:
            if os.getpid() == creator_pid:  # not a forked child that leaves the block
                folder.remove()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def plan(self) -> Plan:
        return pickles.read(self.path / "plan")

    @property
    def is_supervised(self) -> bool:
        return (self.path / "supervisor.lock").exists()

    @property
    def has_living_supervisor(self) -> bool:
        return _is_locked(self.path / "supervisor.lock")

    def mark_alive(self, name: str) -> None:
        """Take a lock that the system drops however this process ends. A pid may be a zombie's, or be used again."""
        with suppress(OSError):
            _lock(os.open(self.path / f"{name}.lock", os.O_WRONLY | os.O_CREAT))

    def write(self, state: ProcessState) -> None:
        """Replace a process's state file in one step, so that a reader never sees half of it."""
        with suppress(OSError):  # the job's watch may be over, and the mark is there only the first time
            pickles.write(self.path / f"{state.name}.state", state)
            files.when_free((self.path / f"{state.pid}.joining").unlink)

    def write_exit_status(self, pid: int, status: int) -> None:
        """Record a child's exit status, as its parent saw it."""
        with suppress(OSError):
            for file in sorted(self.path.glob(f"*-{pid}.state"))[-1:]:
                file.with_suffix(f".{status}.status").touch()

    def states(self) -> list[ProcessState]:
        """Return each process's latest state, in the order in which the processes joined."""
        exit_statuses = dict(file.name.split(".")[:2] for file in self.path.glob("*.status"))
        states = []
        for file in sorted(self.path.glob("*.state")):
            state = self._read_state(file)
            if state.name in exit_statuses and state.has_ended and not state.failure:
                state = state.with_exit_status(int(exit_statuses[state.name]))
            states.append(state)
        return states

    def _read_state(self, file: Path) -> ProcessState:
        cached_stamp, state = self._cache.get(file.stem, (None, None))
        if state and state.has_ended and not state.is_alive:
            return state
        is_alive = _is_locked(file.with_suffix(".lock"))  # asked first, so that a dead process's state is its last
        status = file.stat()
        stamp = is_alive, status.st_mtime_ns, status.st_ino, status.st_size
        if state is None or cached_stamp != stamp:
            state = replace(pickles.read(file), is_alive=is_alive)
            self._cache[file.stem] = stamp, state
        return state

    def join_errors(self) -> list[str]:
        """Return the reasons why processes that imported torch could not join."""
        return [reason for _, reason, _ in self._join_attempts() if reason]

    def still_importing(self) -> list[int]:
        """Return the pids of the processes that are still importing torch."""
        recent = (pid for pid, error, age in self._join_attempts() if not error and age < SLOWEST_IMPORT)
        return [pid for pid in recent if psutil.pid_exists(pid)]

    def _join_attempts(self) -> Iterator[tuple[int, str, float]]:
        """Yield the pid, the error if any, and the age in seconds of each mark that sitecustomize.py left."""
        for file in self.path.glob("*.joining"):
            with suppress(FileNotFoundError):
                yield int(file.stem), files.when_free(file.read_text), time.time() - file.stat().st_mtime


def variables_to_join(environment: Mapping[str, str], folders: Iterable[JobFolder]) -> dict[str, str]:
    """Return the variables to set so that a Python process with this environment joins these jobs too."""
    jobs = [*environment.get(JOBS, "").split(os.pathsep), *(str(folder.path) for folder in folders)]
    python_path = environment.get("PYTHONPATH", "")
    if python_path.partition(os.pathsep)[0] != _STARTUP:
        python_path = os.pathsep.join(filter(None, [_STARTUP, python_path]))
    variables = {JOBS: os.pathsep.join(dict.fromkeys(filter(None, jobs))), "PYTHONPATH": python_path}
    if SETTINGS_FILES in os.environ and SETTINGS_FILES not in environment:
        variables[SETTINGS_FILES] = os.environ[SETTINGS_FILES]
    return variables


def variables_for_commands(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a command's job. A process then joins even if a shell script replaces PYTHONPATH."""
    options = [environment.get("PYTHONWARNINGS"), "ignore::dpaudit.processes.startup.lost_path.Unused"]
    return {IN_COMMAND: "1", "PYTHONWARNINGS": ",".join(filter(None, options))}


def program_name() -> str:
    """Return the name of the Python program that this process runs. It is the same in each run of a job."""
    return os.path.basename(sys.argv[0] if sys.argv else "")


def _is_locked(path: Path) -> bool:
    """Return whether another process holds the lock on this file."""
    try:
        with open(path, "r+b") as file:
            _lock(file.fileno(), shared=True)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, shared: bool = False) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, shared: bool = False) -> None:
        """Unlike ``flock``'s, this lock is not inherited by a forked child."""
        fcntl.lockf(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
