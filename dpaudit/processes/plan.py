"""The settings of a job, and the script that it runs. Does not import torch."""

import os
from collections.abc import Callable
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


@dataclass(frozen=True)
class Plan:
    """The settings that every process of a job reads as it joins."""

    gpus: int | None = None  # the number of virtual GPUs
    check_ops: bool = False
    steps: int | None = None  # audited calls after which a process ends
    ignore: Ignore = field(default_factory=Ignore)
    audits: bool = True  # False turns the checks off, and keeps only the virtual GPUs and the extras
    extras: tuple[Extra, ...] = ()
    quick: bool = False  # cut the script down to two short epochs
    is_paced: bool = False  # another job decides when this one ends, so `quick` only shortens its epochs
    is_rehearsal: bool = False  # it has virtual GPUs or dpaudit's own ranks; ``run_job`` also sets it
    running_ranks: tuple[int, ...] = ()  # if any, only these of dpaudit's own ranks are started
    log: LogMode | None = None  # which DataParallel calls get a line on stderr
    # CUDA_VISIBLE_DEVICES as the job began. If a process sees another value, the script has set it.
    visible: str | None = field(default_factory=lambda: os.environ.get(VISIBLE))


@dataclass(frozen=True)
class Script:
    """A script's path or a module's name, with its command-line arguments."""

    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def python_args(self) -> list[str]:
        """The arguments that follow ``python`` on a command line that runs this script."""
        return [*(["-m"] if self.is_module else []), self.name, *self.arguments]
