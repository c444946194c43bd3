"""What each process of a job is to do. Does not import torch."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from dpaudit.core.environment import VISIBLE
from dpaudit.core.session import Session
from dpaudit.report.ignoring import Ignore

# Must pickle. Entered in each process once it has imported torch, and left at its end unless a signal ends it.
Extra = Callable[[Session], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Plan:
    gpus: int | None = None
    check_ops: bool = False
    steps: int | None = None  # audited calls after which a process ends
    ignore: Ignore = field(default_factory=Ignore)
    audits: bool = True  # False leaves the virtual GPUs and the extras
    extras: tuple[Extra, ...] = ()
    quick: bool = False  # two short epochs
    is_paced: bool = False  # by another job, so `quick` shortens its passes but does not end it
    private_files: bool = False  # what the job writes goes to its temporary folder
    visible: str | None = field(default_factory=lambda: os.environ.get(VISIBLE))  # any other value is the script's


@dataclass(frozen=True)
class Script:
    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def words(self) -> list[str]:
        """What follows ``python``."""
        return [*(["-m"] if self.is_module else []), self.name, *self.arguments]
