"""What forward writes, and whether that survives the replicas."""

import threading
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.core import trees
from dpaudit.core.numerics import Precision, norm, same_values
from dpaudit.core.paths import root
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.dp import examples
from dpaudit.dp.emulator.execution import Execution
from dpaudit.dp.emulator.line_watch import LineWatch
from dpaudit.dp.emulator.runs import Run
from dpaudit.dp.emulator.trace import WEIGHTS, Trace
from dpaudit.dp.evidence import Spot, StateWrite, WriteEffect
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.splits import Split
from dpaudit.sandbox.objects import Change


def _watched(experiment: Experiment, changes: Mapping[str, Change]) -> tuple[LineWatch, Trace]:
    with LineWatch(change.holder for change in changes.values()) as watch:
        return watch, experiment.traced_whole()


def shared_writes(experiment: Experiment, shared: Run, isolated: Run) -> list[StateWrite]:
    """Writes to objects that all replicas see. ``isolated`` is the same run with each replica's writes undone."""
    effects: dict[str, Any] = {}
    for name, change in shared.changes.items():
        single = experiment.reference.changes.get(name)
        if single is None or change.is_bookkeeping or _is_keyed(shared, name, change):
            continue
        history = [forward.changes.get(name) for forward in shared.forwards]
        if not same_values(change.value, single.value, experiment.own_precision.tolerance):
            effects[name] = "clobbered"
        elif trees.tensors(change.value, root()) and len({id(seen.value) for seen in history if seen}) > 1:
            effects[name] = "raced" if isinstance(change.holder.target, dict) else None
    for name, write in shared.writes.items():
        single_write = experiment.reference.writes.get(name)
        if single_write is None or not same_values(write.value, single_write.value, experiment.own_precision.tolerance):
            effects[name] = "clobbered"
    if not experiment.same_outcome(shared.forwards, isolated.forwards, devices=True):
        names = [name for name, effect in effects.items() if effect] or [*shared.changes, *shared.writes][:1]
        effects |= dict.fromkeys(names, "read-back")
    if not any(effects.values()):
        return []
    spots = _watched(experiment, shared.changes)[0].written_at | {
        name: write.spot for name, write in shared.writes.items()
    }
    return [StateWrite(name, effect, spots.get(name, Spot())) for name, effect in effects.items() if effect]


def _is_keyed(run: Run, name: str, change: Change) -> bool:
    """Whether each replica has an entry of its own, as under its device or its thread."""
    if change.key in (threading.get_ident(), threading.current_thread()):  # emulated replicas share one thread
        return True
    history = [forward.changes.get(name) for forward in run.forwards]
    values = [seen.value for seen in history if seen]
    if isinstance(change.holder.target, list):
        if len(set(map(len, values))) > 1:
            return False
        steps = [{at for at, (a, b) in enumerate(zip(*pair, strict=True)) if a is not b} for pair in pairwise(values)]
        return bool(steps) and all(steps) and sum(map(len, steps)) == len(set().union(*steps)) and 0 not in steps[0]
    entries = [sum(c.holder is change.holder for c in forward.changes.values()) for forward in run.forwards]
    return len(set(map(id, values))) == 1 and entries == sorted(set(entries))


def first_only_writes(experiment: Experiment, split: Split) -> list[StateWrite]:
    """Writes in place to parameters and buffers, of which replica 0's are kept."""
    if split.run.crashed or not split.run.forwards:
        return []
    found, tensors = [], experiment.emulator.tensors
    single, kept = experiment.reference.writes, split.run.forwards[0].writes
    for name in {**single, **kept}:
        # In a replica a synchronised layer keeps its statistics in a way of its own.
        if name in tensors and (name in kept or not experiment.emulator.replicas_wait):
            own, wanted = (writes[name].value if name in writes else tensors[name] for writes in (kept, single))
            precision = experiment.own_precision
            if not same_values(own, wanted, precision.tolerance) or _other_step(own, wanted, tensors[name], precision):
                found.append(StateWrite(name, "first-only", (single.get(name) or kept[name]).spot))
    return found


def _other_step(own: Tensor, wanted: Tensor, before: Tensor, precision: Precision) -> bool:
    """A slow moving average hardly changes in one call, so the steps are compared and not the results."""
    if not own.is_floating_point() or own.shape != before.shape:
        return False
    with private_dispatcher.unobserved():
        apart, step, size = (norm([values]) for values in (own - wanted, wanted - before.detach(), wanted))
    return apart > max(10 * precision.gradient_tolerance * step, 8 * torch.finfo(own.dtype).eps * size)


def _left_in_inputs(experiment: Experiment) -> list[StateWrite]:
    """Scatter gives each replica new containers and, but for the first, new tensors: the caller sees none of these."""
    if not experiment.whole.left_in_inputs or experiment.emulator.target.own_scatter:
        return []
    trace, found = experiment.whole_trace(), []
    used = {parent for node in trace.nodes for parent in node.parents}
    for path, node in trace.left_in_inputs.items():
        if node in trace.outputs.values():
            continue
        # A value that forward goes on with may be scratch. A cache is told by taking in what another input gives.
        is_cache = path in experiment.scattered and WEIGHTS in node.sources and node.sources - {WEIGHTS, path}
        is_result = node not in used and node.sources - {path}
        effect: WriteEffect = "in-input" if is_result else "input-cache" if is_cache else "input-scratch"
        found.append(StateWrite(str(path), effect, node.spot))
    return found


def lost_writes(experiment: Experiment, split: Split) -> list[StateWrite]:
    """Writes to the modules and to the inputs. Of assignments to a module, all are lost."""
    found = first_only_writes(experiment, split) + _left_in_inputs(experiment)
    assigned = (
        {
            name: change
            for name, change in experiment.reference.changes.items()
            if change.holder.per_replica and name not in split.run.forwards[0].changes
        }
        if split.run.forwards
        else {}
    )
    return found + (_assignments(experiment, split, assigned) if assigned else [])


def _assignments(experiment: Experiment, split: Split, assigned: Mapping[str, Change]) -> list[StateWrite]:
    """A lost assignment is harmless if the next call makes the same one: then it is only a cache."""
    emulator, other = experiment.emulator, examples.another(experiment.reference_inputs, split.axes, split.size)

    def first_call(execution: Execution) -> None:
        execution.on_one_device(experiment.reference_inputs)

    def first_call_forgotten(execution: Execution) -> None:
        first_call(execution)
        emulator.snapshot.restore(per_replica_only=True)

    alone = emulator.whole(other, experiment.setup)
    if alone.failure:
        other, alone = experiment.reference_inputs, experiment.reference
    remembered, forgotten = (
        emulator.whole(other, experiment.setup, before) for before in (first_call, first_call_forgotten)
    )

    def differs(name: str, first: Run, second: Run) -> bool:
        one, other = (run.changes[name].value if name in run.changes else None for run in (first, second))
        return not same_values(one, other, experiment.own_precision.tolerance)

    known = set(emulator.tensors.values())
    # A stateful model may fail when simply called twice; then the second call shows nothing.
    repeatable = not remembered.failure
    effects: dict[str, WriteEffect] = {}
    for name, change in assigned.items():
        made = change.value.parameters() if isinstance(change.value, nn.Module) else [change.value]
        is_trainable = any(isinstance(value, nn.Parameter) and value not in known for value in made)
        if is_trainable or (repeatable and differs(name, remembered, forgotten)):
            effects[name] = "carried"
        elif differs(name, alone, experiment.reference):
            effects[name] = "stashed"
    if (
        repeatable
        and "carried" not in effects.values()
        and not experiment.same_outcome(remembered.forwards, forgotten.forwards)
    ):
        effects = dict.fromkeys(assigned, "carried")
    if not effects:
        return []
    watch, trace = _watched(experiment, assigned)
    effects |= {name: _use_of(watch, trace, name) for name, effect in effects.items() if effect == "stashed"}
    return [StateWrite(name, effect, watch.written_at.get(name, Spot())) for name, effect in effects.items()]


def _use_of(watch: LineWatch, trace: Trace, name: str) -> WriteEffect:
    """Whom a value left on the module is for. A function needs no attribute to hand a value to its own next line."""
    readers, writers = watch.readers(name, trace.reaches_output), watch.writers.get(name, set())
    if not readers:
        return "stashed"
    return "scratch" if len(writers) > 1 or readers - {code for code, _ in writers} else "kept"
