"""Starts the runs of the reshuffle, one after another. Does not import torch."""

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dpaudit.compare import entry_points
from dpaudit.compare.folder import RANKS_ENDED, Folder, rerun_name
from dpaudit.compare.rerun_evidence import Division, RankRerun, Reshuffle
from dpaudit.isolation.cleanup import removed_afterwards
from dpaudit.processes.plan import Extra
from dpaudit.processes.supervisor import POLL, Outcome

# Runs the script on several devices with this extra and this shared folder, until it ends or the event is set.
Launch = Callable[[Extra, Path, threading.Event], Outcome]


class Interrupted(Exception):
    """A signal has ended one of the runs."""


def reshuffle(launch: Launch, seed: int, is_pipelined: bool) -> Reshuffle:
    """Run the original, the reshuffle and, if those differ, the control. Return their records."""
    with removed_afterwards(tempfile.mkdtemp(prefix="dpaudit-")) as path:
        folder = Folder(Path(path).resolve(), seed)

        def run(division: Division) -> list[RankRerun]:
            extra = partial(entry_points.in_reshuffle_process, folder, division, is_pipelined)
            return _run(launch, extra, folder, division)

        runs = {Division.ORIGINAL: run(Division.ORIGINAL)}
        folder.put(RANKS_ENDED)
        if runs[Division.ORIGINAL]:
            runs[Division.RESHUFFLED] = run(Division.RESHUFFLED)
        if Reshuffle(runs).differs:
            runs[Division.CONTROL] = run(Division.CONTROL)
        return Reshuffle(runs)


def _run(launch: Launch, extra: Extra, folder: Folder, division: Division) -> list[RankRerun]:
    """Run the script until every rank has compared its last step, and return the ranks' records."""
    stop = threading.Event()

    def stop_when_done() -> None:
        while not stop.wait(POLL):
            if (records := _records(folder, division)) and all(record.is_done for record in records):
                stop.set()

    with ThreadPoolExecutor(1) as threads:
        threads.submit(stop_when_done)
        try:
            if launch(extra, folder.path, stop).interrupted and not stop.is_set():
                raise Interrupted
        finally:
            stop.set()
    return _records(folder, division)


def _records(folder: Folder, division: Division) -> list[RankRerun]:
    """Return the record of each rank, or [] if one has none."""
    first: RankRerun | None = folder.get(rerun_name(division, 0))
    records = [folder.get(rerun_name(division, rank)) for rank in range(first.world_size if first else 0)]
    return records if all(records) else []
