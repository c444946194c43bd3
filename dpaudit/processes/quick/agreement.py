"""Makes the ranks of a job, and the runs of a comparison, shorten a script alike."""

import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.distributed.phrases import line
from dpaudit.processes import pickles
from dpaudit.processes.folder import program_name
from dpaudit.report.records import Location, NotChecked

MEETING = 3.0  # seconds for which a rank waits for the others' lengths
STEP_MEETING = 20.0  # the same after a step, which ranks seldom take alone

running_ranks: tuple[int, ...] = ()  # if only these stand for all, as under `fit`


@dataclass(frozen=True)
class Decision:
    """What to do after one optimizer step. A rank proposes one, and all carry out what ``combined`` makes of those."""

    begins_epoch: bool = False  # the jump is then in epochs, and otherwise in steps
    jump: int | None = None  # None: there is nowhere to jump to
    moved: Mapping[str, int] = field(default_factory=dict)  # counters to move, with their growth in one unit
    unmoved: frozenset[str] = frozenset()  # counters whose growth varies
    loops: Mapping[str, int] = field(default_factory=dict)  # the loops' growth in one unit
    ending_loops: frozenset[int] = frozenset()  # the growth of the iterators that have an end
    is_idle: bool = False  # nothing is expected, and nothing new has happened for a while
    end: NotChecked | None = None  # why the script is to be ended


def combined(proposals: Sequence[Decision]) -> Decision:
    """Return the decision that suits all ranks: the shortest jump, and none unless their loops advance alike."""
    moved = {key: growth for proposal in proposals for key, growth in proposal.moved.items()}
    loops = {key: growth for proposal in proposals for key, growth in proposal.loops.items()}
    disputed = {key for proposal in proposals for key, growth in proposal.moved.items() if growth != moved[key]}
    first = proposals[0]
    are_alike = all(
        (proposal.begins_epoch, proposal.ending_loops) == (first.begins_epoch, first.ending_loops)
        and proposal.loops.items() <= loops.items()
        for proposal in proposals
    )
    jump = min((proposal.jump for proposal in proposals if proposal.jump is not None), default=None)
    return Decision(
        first.begins_epoch,
        jump if are_alike else 0,
        moved,
        frozenset(disputed).union(*(proposal.unmoved for proposal in proposals)),
        is_idle=all(proposal.is_idle for proposal in proposals),
        end=_end_of(proposals),
    )


def _end_of(proposals: Sequence[Decision]) -> NotChecked | None:
    """Return why to end the script: the budget is spent on any rank, or no rank has anything left to reach."""
    ends = [proposal.end for proposal in proposals if proposal.end]
    spent = next((end for end in ends if end.kind == "inconclusive"), None)
    return spent or (ends[0] if len(ends) == len(proposals) else None)


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _ranks() -> Sequence[int]:
    return running_ranks or range(dist.get_world_size())


def _meet(prefix: str, value: object, awaited: Sequence[int], seconds: float) -> dict[int, Any]:
    """Publish this rank's value, wait for those of the ``awaited`` ranks, and return all that are there, by rank."""
    store, deadline, pause = private_c10d.base_store(), time.monotonic() + seconds, 0.0002
    store.set(f"{prefix}/{dist.get_rank()}", pickle.dumps(value).hex())
    while awaited and not store.check([f"{prefix}/{rank}" for rank in awaited]) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.01))
    keys = {rank: f"{prefix}/{rank}" for rank in _ranks()}
    return {rank: _decoded(store.get(key)) for rank, key in keys.items() if store.check([key])}


def _decoded(text: bytes) -> Any:
    return pickle.loads(bytes.fromhex(text.decode()))


def user_stack() -> tuple[Location, ...]:
    """Return the user's lines in this thread's stack, innermost first."""
    return frames.locations(frames.stack_of(threading.get_ident()))


class LengthExchange:
    """Exchanges DataLoader lengths through the store, so that the ranks' short passes differ where whole ones would."""

    def __init__(self, name: str) -> None:
        """``name`` keeps the exchanges of one kind of length apart from another's."""
        self._name = name
        self._passes: Counter[str] = Counter()
        self._unshared_loops: set[str] = set()  # loops that some rank does not run

    def of_all_ranks(self, length: int) -> set[int]:
        """Publish this rank's length, and return the lengths of the ranks that reach the same loop in time."""
        if not _has_other_ranks():
            return {length}
        loop = " ".join(map(line, user_stack()))
        self._passes[loop] += 1
        awaited = () if loop in self._unshared_loops else _ranks()
        lengths = _meet(f"dpaudit/quick/{self._name}/{loop}/{self._passes[loop]}", length, awaited, MEETING)
        if len(lengths) < len(awaited):
            self._unshared_loops.add(loop)
        return set(lengths.values())


class Leader:
    """Decides together with the other ranks, and leaves the decisions in a folder if other runs are to follow."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._absent: set[int] = set()  # ranks that have not come to the latest step

    def decide(self, step: int, proposal: Decision) -> Decision:
        """Return the decision on this step. A rank that comes late takes over what the others have decided."""
        if _has_other_ranks():
            ranks, prefix = _ranks(), f"dpaudit/quick/{_name(step)}"
            proposals = _meet(prefix, proposal, [rank for rank in ranks if rank not in self._absent], STEP_MEETING)
            self._absent = set(ranks) - proposals.keys()
            suggestion = pickle.dumps(combined(list(proposals.values()))).hex()
            decision = _decoded(private_c10d.base_store().compare_set(prefix, "", suggestion))
            is_writer = dist.get_rank() == min(proposals)
        else:
            decision, is_writer = proposal, os.environ.get("RANK", "0") == "0"
        if self._folder and is_writer and (decision.jump or decision.begins_epoch or decision.is_idle or decision.end):
            with suppress(FileNotFoundError):  # the command is gone
                pickles.write(Path(self._folder, _name(step)), decision)
        return decision


def followed(folder: str, step: int) -> Decision:
    """Return what the leader has decided on this step. It is always ahead."""
    try:
        return pickles.read(Path(folder, _name(step)))
    except FileNotFoundError:
        return Decision()


def _name(step: int) -> str:
    """Return a step's name. A command may train with one script after another."""
    return f"{program_name()}-{step}"
