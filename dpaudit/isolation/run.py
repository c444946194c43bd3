"""One isolated run, as the process that starts it sees it."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dpaudit.core import guard
from dpaudit.isolation import keeping, messages, refusals
from dpaudit.isolation.changes import Changes, list_changes
from dpaudit.isolation.choice import barrier_error, barrier_prefix, choose_barrier
from dpaudit.isolation.cleanup import removed_afterwards
from dpaudit.isolation.environment import named_paths, outer_job, variables_for
from dpaudit.isolation.settings import (
    SETTINGS_FILES,
    SUBFOLDERS,
    TEMPORARY,
    TRAINING,
    IsolationError,
    Settings,
    enclosing_runs,
    is_within,
)
from dpaudit.report.records import Isolation, NotChecked

MOST_LISTED = 200  # paths in each list of a report
_NEARLY_FULL = 2**20  # free bytes
_ERROR_LOG = "errors"


@dataclass(frozen=True)
class IsolationOptions:
    """What the user chose."""

    enabled: bool = True  # False is --no-isolation, which leaves only the trackers switched off
    allow_network: bool = False


class IsolatedRun:
    """A private copy of the machine for one command. Get one from ``isolated_run``."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._environment: Mapping[str, str] = os.environ
        self._downloads: list[str] = []
        self._known_refusals: list[refusals.Refusal] = []

    @property
    def folder(self) -> Path:
        """The run's temporary folder, which is the same inside the run and outside."""
        return Path(self.settings.folder)

    def wrap(self, command: Sequence[str], environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        """Return the command line and the environment that run ``command`` in isolation, with the same process id.

        The barrier holds for any program. Python processes must also call ``inside.start``, as a job's do.
        """
        self._environment = environment
        settings = self.settings._replace(named_paths=named_paths(command, environment))
        settings_file = settings.save()
        variables = variables_for(settings)
        variables[SETTINGS_FILES] = os.pathsep.join(filter(None, [environment.get(SETTINGS_FILES), settings_file]))
        if guard.ERROR_LOG in environment:
            variables[guard.ERROR_LOG] = settings.path(_ERROR_LOG)
        return [*barrier_prefix(settings, settings_file), *command], {**environment, **variables}

    def changes(self) -> Changes:
        """Return the files that the command has written, each with its private copy, and those that it removed."""
        return list_changes(self.settings)

    def refusals(self) -> list[NotChecked]:
        """Return the report's entries for the connections and writes that were refused so far."""
        return messages.describe(refusals.read_refusals(self.settings), self.settings)

    def new_refusals(self) -> list[NotChecked]:
        """Return the entries for the lines of the script that were first refused since the last call."""
        if refusals.count_refusals(self.settings) == len(self._known_refusals):
            return []
        known_count = len(messages.describe(self._known_refusals, self.settings))
        self._known_refusals = refusals.read_refusals(self.settings)
        return messages.describe(self._known_refusals, self.settings)[known_count:]

    def explain_failure(self) -> messages.FatalRefusal | None:
        """For a command that failed: return how isolation caused that, or None if the fault is the script's."""
        if error := barrier_error(self.settings):
            return messages.FatalRefusal(f"it was not started, as it could not be isolated ({error})", is_final=False)
        if shutil.disk_usage(self.folder).free < _NEARLY_FULL:
            return messages.FatalRefusal(guard.full_disk("the script").reason, is_final=False)
        return messages.fatal_refusal(refusals.read_refusals(self.settings), refusals.read_failures(self.settings))

    @property
    def has_begun_training(self) -> bool:
        """Whether the command has called a parallel model, and so has most likely finished its downloads."""
        return self.settings.has_mark(TRAINING)

    def keep_downloads(self) -> None:
        """With ``allow_network``, copy what the command has downloaded so far to the real folders."""
        if self.settings.allow_network:
            self._downloads += keeping.keep_downloads(self.settings, self.changes(), self._environment)

    def summary(self) -> Isolation:
        """Return the report's record of this run."""
        changes, downloads = self.changes(), set(self._downloads)
        written = [path for path in changes.written if not keeping.is_byte_code(path) and path not in downloads]
        return Isolation(
            self.settings.barrier,
            self.settings.allow_network,
            written=_listed(written),
            removed=_listed(changes.removed),
            downloads=_listed(downloads),
        )

    def _finish(self) -> None:
        """Copy out what outlives the run: the byte code of libraries, and the log of dpaudit's own errors."""
        keeping.keep_byte_code(self.changes())
        with suppress(FileNotFoundError):
            errors = (self.folder / _ERROR_LOG).read_bytes()
            with open(self._environment[guard.ERROR_LOG], "ab") as log:
                log.write(errors)


@contextmanager
def isolated_run(
    options: IsolationOptions, shared_folders: Iterable[str | Path] = (), *, may_be_rank: bool = False
) -> Iterator[IsolatedRun]:
    """Yield a new run. Afterwards its stray processes are killed, and all that it wrote is thrown away.

    Raises ``IsolationError`` if the system has no barrier.

    Args:
        options: what the user chose.
        shared_folders: real folders that stay writable inside the run.
        may_be_rank: if an outer torchrun started this process, share the files with the job's other ranks on this
            machine, and let the ranks connect to each other.
    """
    outer_runs = [settings for settings in enclosing_runs() if settings.barrier != "none"]
    # Inside another run, the usual temporary folder is an overlay, which cannot hold the writes of a second one.
    parent_folder = os.path.realpath(outer_runs[-1].path(TEMPORARY) if outer_runs else tempfile.gettempdir())
    barrier, parent_folder = choose_barrier(parent_folder) if options.enabled else ("none", parent_folder)
    job = outer_job(os.environ) if may_be_rank and options.enabled else None
    with ExitStack() as stack:
        if job is None:
            folder = stack.enter_context(removed_afterwards(tempfile.mkdtemp(prefix="dpaudit-", dir=parent_folder)))
        else:
            folder = stack.enter_context(_folder_shared_by_ranks(job, parent_folder))
        for name in SUBFOLDERS:
            os.makedirs(os.path.join(folder, name), exist_ok=True)
        # The processes of this run also report to the jobs and runs that enclose it.
        reported_to = [*os.environ.get("DPAUDIT_JOBS", "").split(os.pathsep), *(run.folder for run in outer_runs)]
        shared = tuple(os.path.realpath(path) for path in (*reported_to, *shared_folders) if os.path.isdir(path))
        settings = Settings(folder, barrier, options.allow_network, job is not None, shared)
        if sys.platform == "linux" and options.enabled:
            from dpaudit.isolation.linux.monitor import monitoring

            settings = settings._replace(
                monitor_address=stack.enter_context(monitoring(settings)), monitor_pid=os.getpid()
            )
        run = IsolatedRun(settings)
        stack.callback(run._finish)
        yield run


@contextmanager
def _folder_shared_by_ranks(job: str, parent_folder: str) -> Iterator[str]:
    """Yield the one temporary folder of a job's ranks on this machine. The last rank to leave removes it."""
    import fcntl  # Windows lacks it, and has no barrier

    name = hashlib.sha256(f"{os.geteuid()} {job}".encode()).hexdigest()[:12]
    folder = os.path.join(parent_folder, f"dpaudit-{name}")
    while True:
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with suppress(FileNotFoundError):  # an earlier job's last rank has just removed it
            lock = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
            if os.fstat(lock).st_uid != os.geteuid():
                raise IsolationError(f"{folder} belongs to another user; set TMPDIR to a folder of your own")
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock).st_nlink:
                break
            os.close(lock)
    try:
        with removed_afterwards(folder, lock):
            yield folder
    finally:
        os.close(lock)


def _listed(paths: Iterable[str]) -> tuple[str, ...]:
    """Return the paths for a report: those in the working directory first, and relative to it."""
    here = os.getcwd()
    ordered = sorted(paths, key=lambda path: (not is_within(path, here), path))
    shown = [path.removeprefix(here + os.sep) for path in ordered[:MOST_LISTED]]
    if len(ordered) > MOST_LISTED:
        shown.append(f"and {len(ordered) - MOST_LISTED} more")
    return tuple(shown)
