"""What forward writes, and whether that survives the replicas."""

import threading
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from torch import nn

from dpaudit.measure.split import examples
from dpaudit.measure.split.closeness import same_values
from dpaudit.measure.split.trial import Attempt, Trial
from dpaudit.rules.split.evidence import Fate, Spot, StateWrite
from dpaudit.run import trees
from dpaudit.run.lab.execution import Execution
from dpaudit.run.lab.line_watch import LineWatch
from dpaudit.run.lab.runs import Run
from dpaudit.run.lab.snapshot import Change


def _watched(trial: Trial, changes: Mapping[str, Change]) -> LineWatch:
    with LineWatch(change.holder for change in changes.values()) as watch:
        trial.lab.whole(trial.reference_inputs, trial.setup)
    return watch


def shared_writes(trial: Trial, shared: Run, isolated: Run) -> list[StateWrite]:
    """Writes to objects that all replicas see. ``isolated`` is the same run with each replica's writes undone."""
    fates: dict[str, Any] = {}
    for name, change in shared.changes.items():
        single = trial.reference.changes.get(name)
        if single is None or _is_keyed(shared, name, change):
            continue
        history = [piece.changes.get(name) for piece in shared.pieces]
        if not same_values(change.value, single.value, trial.own_precision.tolerance):
            fates[name] = "clobbered"
        elif trees.tensors(change.value, "") and len({id(seen.value) for seen in history if seen}) > 1:
            fates[name] = "raced" if isinstance(change.holder.target, dict) else None
    for name, write in shared.writes.items():
        single_write = trial.reference.writes.get(name)
        if single_write is None or not same_values(write.value, single_write.value, trial.own_precision.tolerance):
            fates[name] = "clobbered"
    if not trial.same_outcome(shared.pieces, isolated.pieces, devices=True):
        names = [name for name, fate in fates.items() if fate] or [*shared.changes, *shared.writes][:1]
        fates |= dict.fromkeys(names, "read-back")
    if not any(fates.values()):
        return []
    spots = _watched(trial, shared.changes).written_at | {name: write.spot for name, write in shared.writes.items()}
    return [StateWrite(name, fate, spots.get(name, Spot())) for name, fate in fates.items() if fate]


def _is_keyed(run: Run, name: str, change: Change) -> bool:
    """Whether each replica has an entry of its own, as under its device or its thread."""
    if change.key in (threading.get_ident(), threading.current_thread()):  # emulated replicas share one thread
        return True
    history = [piece.changes.get(name) for piece in run.pieces]
    values = [seen.value for seen in history if seen]
    if isinstance(change.holder.target, list):
        if len(set(map(len, values))) > 1:
            return False
        steps = [{at for at, (a, b) in enumerate(zip(*pair, strict=True)) if a is not b} for pair in pairwise(values)]
        return bool(steps) and all(steps) and sum(map(len, steps)) == len(set().union(*steps)) and 0 not in steps[0]
    entries = [sum(c.holder is change.holder for c in piece.changes.values()) for piece in run.pieces]
    return len(set(map(id, values))) == 1 and entries == sorted(set(entries))


def lost_writes(trial: Trial, attempt: Attempt) -> list[StateWrite]:
    """Writes to the modules themselves: in place, of which replica 0's are kept, and by assignment, all lost."""
    found = []
    if not attempt.run.crashed and attempt.run.pieces:
        single, kept = trial.reference.writes, attempt.run.pieces[0].writes
        for name in {**single, **kept}:
            if name in trial.lab.tensors:
                own, wanted = (w[name].value if name in w else trial.lab.tensors[name] for w in (kept, single))
                if not same_values(own, wanted, trial.own_precision.tolerance):
                    found.append(StateWrite(name, "first-only", (single.get(name) or kept[name]).spot))
    assigned = (
        {
            name: change
            for name, change in trial.reference.changes.items()
            if change.holder.per_replica and name not in attempt.run.pieces[0].changes
        }
        if attempt.run.pieces
        else {}
    )
    return found + (_assignments(trial, attempt, assigned) if assigned else [])


def _assignments(trial: Trial, attempt: Attempt, assigned: Mapping[str, Change]) -> list[StateWrite]:
    """A lost assignment is harmless if the next call makes the same one: then it is only a cache."""
    lab, other = trial.lab, examples.another(trial.reference_inputs, attempt.axes, attempt.size)

    def first_call(execution: Execution) -> None:
        execution.on_one_device(trial.reference_inputs)

    def first_call_forgotten(execution: Execution) -> None:
        first_call(execution)
        lab.snapshot.restore(per_replica_only=True)

    alone = lab.whole(other, trial.setup)
    if alone.failure:
        other, alone = trial.reference_inputs, trial.reference
    remembered, forgotten = (lab.whole(other, trial.setup, before) for before in (first_call, first_call_forgotten))

    def differs(name: str, first: Run, second: Run) -> bool:
        one, other = (run.changes[name].value if name in run.changes else None for run in (first, second))
        return not same_values(one, other, trial.own_precision.tolerance)

    known = set(lab.tensors.values())
    # A stateful model may fail when simply called twice; then the second call shows nothing.
    repeatable = not remembered.failure
    fates: dict[str, Fate] = {}
    for name, change in assigned.items():
        made = change.value.parameters() if isinstance(change.value, nn.Module) else [change.value]
        is_trainable = any(isinstance(value, nn.Parameter) and value not in known for value in made)
        if is_trainable or (repeatable and differs(name, remembered, forgotten)):
            fates[name] = "carried"
        elif differs(name, alone, trial.reference):
            fates[name] = "stashed"
    if repeatable and "carried" not in fates.values() and not trial.same_outcome(remembered.pieces, forgotten.pieces):
        fates = dict.fromkeys(assigned, "carried")
    if not fates:
        return []
    watch = _watched(trial, assigned)
    fates |= {name: _use_of(watch, name, assigned[name].key) for name, fate in fates.items() if fate == "stashed"}
    return [StateWrite(name, fate, watch.written_at.get(name, Spot())) for name, fate in fates.items()]


def _use_of(watch: LineWatch, name: str, attribute: str) -> Fate:
    """Whom a value left on the module is for. A function needs no attribute to hand a value to its own next line."""
    readers, writers = watch.readers(name, attribute), watch.writers.get(name, set())
    if not readers:
        return "stashed"
    return "scratch" if len(writers) > 1 or readers - {code for code, _ in writers} else "kept"
