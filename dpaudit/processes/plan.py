"""The settings of a job, and the script that it runs. Does not import torch."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from dpaudit.core.environment import VISIBLE
from dpaudit.core.options import LogMode
from dpaudit.core.session import Session
from dpaudit.report.ignoring import Ignore

# Makes a context manager that each process enters once it has imported torch, and leaves at its end unless a signal
# ends it. It must pickle.
Extra = Callable[[Session], AbstractContextManager[Any]]

DEFAULT_SECONDS, DEFAULT_STEPS = 60.0, 64  # the default budget of --quick is spent once both are
QUICK = "--quick"


@dataclass(frozen=True)
class Jumps:
    """How ``--quick`` takes a job through its script."""

    seconds: float | None = None  # of training, after which the script is ended; None for the default budget
    folder: str | None = None  # through which the runs of a comparison make the same jumps
    leads: bool = True  # False for a run that reads its jumps from that folder
    asked_by: str = QUICK  # the option or the command, as the report names it


@dataclass(frozen=True)
class Plan:
    """The settings that every process of a job reads as it joins."""

    gpus: int | None = None  # the number of virtual GPUs
    check_ops: bool = False
    steps: int | None = None  # audited calls after which a process ends
    ignore: Ignore = field(default_factory=Ignore)
    audits: bool = True  # False turns the checks off, and keeps only the virtual GPUs and the extras
    extras: tuple[Extra, ...] = ()
    quick: Jumps | None = None
    is_paced: bool = False  # another job decides when this one ends, so `quick` only shortens it
    is_rehearsal: bool = False  # it has virtual GPUs or dpaudit's own ranks; ``run_job`` also sets it
    running_ranks: tuple[int, ...] = ()  # if any, only these of dpaudit's own ranks are started
    log: LogMode | None = None  # which DataParallel calls get a line on stderr
    # CUDA_VISIBLE_DEVICES as the job began. If a process sees another value, the script has set it.
    visible: str | None = field(default_factory=lambda: os.environ.get(VISIBLE))


@dataclass(frozen=True)
class Script:
    """A script's path, a module's name or any other program, with its command-line arguments."""

    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    is_command: bool = False  # a program, such as bash or torchrun, whose Python processes join the job

    @property
    def python_args(self) -> list[str]:
        """The arguments that follow ``python`` on a command line that runs this script."""
        return [*(["-m"] if self.is_module else []), self.name, *self.arguments]

    def command(self, python: Sequence[str]) -> list[str]:
        """Return the command line that runs it. ``python`` is the interpreter with its flags."""
        return [self.name, *self.arguments] if self.is_command else [*python, *self.python_args]

    @property
    def words(self) -> list[str]:
        """The arguments from which ``from_words`` makes it again in another process."""
        return ["--", self.name, *self.arguments] if self.is_command else self.python_args

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Script":
        """Return the script whose ``words`` these are."""
        name, *arguments = words[1:] if words[0] in ("-m", "--") else words
        return cls(name, tuple(arguments), is_module=words[0] == "-m", is_command=words[0] == "--")
