"""The temporary folder through which the two runs and the command talk. Does not import torch."""

import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpaudit.compare.evidence import Evidence

LEAD = 2  # steps that the ranks may have on tape and the reference not yet behind it


@dataclass(frozen=True)
class Way:
    """How the reference takes the ranks' batches. Until its first step, it can start again in another way."""

    deals: bool = False  # one after another, as the script accumulates more of them on one device
    batch_sizes: tuple[int, ...] = ()  # joined, with the script's option for one rank's batch size set to their sum
    # For a script that refuses to run on one device: the numbers that its own code is told.
    gpus: int = 0
    ranks: int = 0


@dataclass(frozen=True)
class Folder:
    path: Path
    seed: int  # for what the script leaves unseeded
    shares_chance: bool = False  # draws that are made once per step are the same on every rank

    def put(self, name: str, value: Any = None) -> None:
        draft = self.path / f"{name}.{os.getpid()}.tmp"
        with suppress(FileNotFoundError):  # the command is gone, and its folder with it
            draft.write_bytes(pickle.dumps(value))
            draft.replace(self.path / name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return pickle.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return default

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def claim(self, name: str) -> bool:
        """True for the first process that asks."""
        with suppress(FileExistsError):
            (self.path / name).touch(exist_ok=False)
            return True
        return False

    def wait(self, is_ready: Callable[[], bool], unless: str) -> bool:
        """False if the mark ``unless`` came instead, or the command is gone."""
        pause = 0.0005
        while not is_ready():
            if self.has(unless) or not self.path.exists():
                return is_ready()
            time.sleep(pause := min(pause * 1.5, 0.02))
        return True

    def evidence(self) -> Evidence:
        return self.get(EVIDENCE) or Evidence()


# Names in the folder.
EVIDENCE = "evidence"
FOLLOWED = "followed"  # the number of steps that the reference has behind it
RECORDED = "recorded"  # and the first rank
RANKS_ENDED, REFERENCE_ENDED = "ranks-ended", "reference-ended"
PIPELINED = "pipelined"  # a rank has called a stage of a pipeline
