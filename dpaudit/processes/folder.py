"""The temporary folder through which the processes of a job, on one machine, report. Does not import torch."""

import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dpaudit.processes.plan import Plan
from dpaudit.report.records import Results

JOBS = "DPAUDIT_JOBS"  # the variable that lists the folders of the jobs that a process belongs to, outermost first
SLOWEST_IMPORT = 60.0  # seconds
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class Wait:
    """A process that stands still."""

    seconds: float
    in_collective: bool
    threads: tuple[str, ...]  # each one's line


@dataclass(frozen=True)
class State:
    """What one process last wrote about itself."""

    name: str
    pid: int
    parent: int
    rank: int | None = None
    world: int = 1
    is_active: bool = False  # it has audited something or joined a process group
    reports: bool = True  # False for a rank that leaves the job's report to another
    results: Results = field(default_factory=Results)
    has_ended: bool = False
    failure: str = ""  # why it did not reach its end
    needs_real_gpu: bool = False  # that is why, and the script is not at fault
    was_signalled: bool = False
    status: int = 0  # with which it exits, if that is known
    wait: Wait | None = None
    is_alive: bool = False  # set by the reader

    def exited(self, status: int) -> "State":
        return replace(self, status=status, failure=f"it exited with status {status}" if status else "")


class JobFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._read: dict[str, tuple[object, State]] = {}

    @classmethod
    @contextmanager
    def made_for(cls, plan: Plan, *, supervised: bool = False, within: str | None = None) -> Iterator["JobFolder"]:
        folder, maker = cls(tempfile.mkdtemp(prefix="dpaudit-", dir=within)), os.getpid()
        try:
            (folder.path / "plan").write_bytes(pickle.dumps(plan))
            with ExitStack() as stack:
                if supervised:
                    _lock(stack.enter_context(open(folder.path / "supervisor.lock", "wb")).fileno())
                yield folder
        finally:
            if os.getpid() == maker:
                folder.remove()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def plan(self) -> Plan:
        return pickle.loads((self.path / "plan").read_bytes())

    @property
    def is_supervised(self) -> bool:
        return (self.path / "supervisor.lock").exists()

    @property
    def has_living_supervisor(self) -> bool:
        return _is_locked(self.path / "supervisor.lock")

    def enrol(self, name: str) -> None:
        """Take a lock that the system drops however this process ends. A pid may be a zombie's, or be used again."""
        with suppress(OSError):
            _lock(os.open(self.path / f"{name}.lock", os.O_WRONLY | os.O_CREAT))

    def write(self, state: State) -> None:
        with suppress(OSError):  # the job's watch may be over
            draft = self.path / f"{state.name}.draft"
            draft.write_bytes(pickle.dumps(state))
            draft.replace(draft.with_suffix(".state"))
            (self.path / f"{state.pid}.joining").unlink(missing_ok=True)

    def write_status(self, pid: int, status: int) -> None:
        """A parent's word on a child that has ended."""
        with suppress(OSError):
            for file in sorted(self.path.glob(f"*-{pid}.state"))[-1:]:
                file.with_suffix(f".{status}.status").touch()

    def states(self) -> list[State]:
        """In the order in which the processes joined."""
        told = dict(file.name.split(".")[:2] for file in self.path.glob("*.status"))
        states = [self._state(file) for file in sorted(self.path.glob("*.state"))]
        return [s.exited(int(told[s.name])) if s.name in told and s.has_ended and not s.failure else s for s in states]

    def _state(self, file: Path) -> State:
        known = self._read.get(file.stem)
        if known and known[1].has_ended and not known[1].is_alive:
            return known[1]
        is_alive = _is_locked(file.with_suffix(".lock"))  # asked first, so that a dead process's state is its last
        status = file.stat()
        stamp = is_alive, status.st_mtime_ns, status.st_ino, status.st_size
        if not known or known[0] != stamp:
            known = self._read[file.stem] = stamp, replace(pickle.loads(file.read_bytes()), is_alive=is_alive)
        return known[1]

    def refusals(self) -> list[str]:
        """Why processes that imported torch could not join."""
        return [reason for _, reason, _ in self._outsiders() if reason]

    def newcomers(self) -> list[int]:
        """The processes that are still importing torch."""
        return [pid for pid, reason, age in self._outsiders() if not reason and age < SLOWEST_IMPORT and _exists(pid)]

    def _outsiders(self) -> Iterator[tuple[int, str, float]]:
        for file in self.path.glob("*.joining"):
            with suppress(FileNotFoundError):
                yield int(file.stem), file.read_text(), time.time() - file.stat().st_mtime


def carrying(environment: Mapping[str, str], folders: Iterable[JobFolder]) -> dict[str, str]:
    """The variables to set so that a Python process with this environment joins these jobs too."""
    jobs = [*environment.get(JOBS, "").split(os.pathsep), *(str(folder.path) for folder in folders)]
    search = environment.get("PYTHONPATH", "")
    if search.partition(os.pathsep)[0] != _STARTUP:
        search = os.pathsep.join(filter(None, [_STARTUP, search]))
    return {JOBS: os.pathsep.join(dict.fromkeys(filter(None, jobs))), "PYTHONPATH": search}


def _is_locked(path: Path) -> bool:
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

    def _exists(pid: int) -> bool:
        return True  # os.kill would end it

else:
    import fcntl

    def _lock(descriptor: int, shared: bool = False) -> None:
        """Unlike ``flock``'s, this lock is not inherited by a forked child."""
        fcntl.lockf(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def _exists(pid: int) -> bool:
        try:
            os.kill(pid, 0)
        except OSError:
            return False
        return True
