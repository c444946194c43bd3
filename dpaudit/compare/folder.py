"""The temporary folder through which the two runs and the command talk. Does not import torch."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from dpaudit.compare.evidence import Crash, Evidence
from dpaudit.compare.rerun_evidence import Division
from dpaudit.processes import pacing, pickles

LEAD = 2  # the number of steps by which the ranks may be ahead of the reference

# Names of files in the folder.
EVIDENCE = "evidence"  # what the reference has measured so far
STATUS = "status"  # the reference's ``Status``
FOLLOWED = "followed"  # the number of steps that the reference has taken
RECORDED = "recorded"  # the number of steps that rank 0 has taken
RANKS_ENDED, REFERENCE_ENDED = "ranks-ended", "reference-ended"
CRASH = "crash-"  # followed by the id of the process that raised
PROGRAM = "program"  # of a command: the name of the Python program that is compared
EVALUATED = "evaluated"  # a rank has evaluated a model
KNOWN_TENSORS = "known-tensors"  # the reference's ``KnownTensors``
PIPELINED = "pipelined"  # a rank has called a stage of a pipeline
OTHER_RANKS = "other-ranks"  # the reference has started further ranks one by one, and those were ended


class Status(Enum):
    """Why the reference stopped comparing. One that crashed, or is still running, has no status."""

    FINISHED = auto()  # nothing more can be compared
    NEEDS_ACCUMULATION = auto()  # it accumulates more batches in a step than a rank does, and has to start again


class KnownTensors(NamedTuple):
    """What the reference has found out about the ranks' tensors, by name. It spares them sending their copies."""

    whole: frozenset[str] = frozenset()
    cut: frozenset[str] = frozenset()  # by hand, so that each rank has a part
    trained_by_all: frozenset[str] = frozenset()  # whole, and in every rank's optimizer


def rerun_name(division: Division, rank: int) -> str:
    """Return the name of a rank's record in one run of the reshuffle."""
    return f"{division.value}-{rank}"


@dataclass(frozen=True)
class Folder:
    """One attempt at a comparison: its folder of named values, and the settings that both runs share."""

    path: Path
    seed: int  # for what the script leaves unseeded
    shares_draws: bool = False  # draws that are made once per step are the same on every rank
    # In the same-batch comparison: the datasets whose batches all ranks take from rank 0. Otherwise None.
    copied: frozenset[Hashable] | None = None
    widened_steps: int = 0  # if any, half precision is computed in float32, and only so many steps are compared

    def put(self, name: str, value: Any = None) -> None:
        """Store a value under this name. Without a value, the name is a flag."""
        with suppress(FileNotFoundError):  # the command is gone, and its folder with it
            pickles.write(self.path / name, value)

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value that is stored under this name, or ``default``."""
        try:
            return pickles.read(self.path / name)
        except FileNotFoundError:
            return default

    def with_prefix(self, prefix: str) -> dict[str, Any]:
        """Return the values whose names start with this prefix, by the rest of their names."""
        names = (path.name for path in self.path.glob(f"{prefix}*") if not path.suffix)  # a draft has one
        return {name.removeprefix(prefix): value for name in names if (value := self.get(name)) is not None}

    def set_count(self, name: str, count: int) -> None:
        """Store a count as the length of an empty file. Replacing a file at each step would wait for the disk."""
        with suppress(FileNotFoundError), open(self.path / name, "ab") as file:
            file.truncate(count)

    def count(self, name: str) -> int:
        """Return the count that is stored under this name, or 0."""
        try:
            return (self.path / name).stat().st_size
        except FileNotFoundError:
            return 0

    def has(self, name: str) -> bool:
        """Return whether anything is stored under this name."""
        return (self.path / name).exists()

    def claim(self, name: str) -> bool:
        """Set this flag, and return True in the first process that does so."""
        with suppress(FileExistsError, FileNotFoundError):  # the second if the command is gone
            (self.path / name).touch(exist_ok=False)
            return True
        return False

    def wait(self, is_ready: Callable[[], bool], unless: str) -> bool:
        """Wait for ``is_ready()``. Return False if the flag ``unless`` came instead, or the command is gone."""
        pause = 0.0005
        while not is_ready():
            if self.has(unless) or not self.path.exists():
                return is_ready()
            pacing.sleep(pause := min(pause * 1.5, 0.02))
        return True

    def crash(self) -> Crash | None:
        """Return the first exception of the recorded run that does not merely follow from another rank's."""
        crashes: Iterable[Crash] = self.with_prefix(CRASH).values()
        first = min(crashes, key=lambda crash: (crash.is_in_collective, crash.time), default=None)
        return first and replace(first, steps=self.count(RECORDED))

    def evidence(self) -> Evidence:
        """Return what the reference last saved, with what the ranks have noted themselves."""
        return replace(self.get(EVIDENCE) or Evidence(), ranks_have_evaluated=self.has(EVALUATED))
