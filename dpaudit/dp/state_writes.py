"""Finds the state that forward writes, and whether each write survives replication."""

import threading
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.core import tolerances, trees
from dpaudit.core.numerics import norm, same_values
from dpaudit.core.paths import root
from dpaudit.core.tolerances import Precision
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
    """Trace the whole batch while watching the changed objects line by line. Returns the watch and the trace."""
    with LineWatch(change.holder for change in changes.values()) as watch:
        return watch, experiment.traced_whole()


def shared_writes(experiment: Experiment, shared: Run, isolated: Run) -> list[StateWrite]:
    """Return the harmful writes to objects that all replicas see.

    ``isolated`` is the same run with each replica's writes undone.
    """
    effects: dict[str, Any] = {}
    for name, change in shared.changes.items():
        single = experiment.reference.changes.get(name)
        if single is None or change.is_bookkeeping or _is_keyed(shared, name, change):
            continue
        history = [forward.changes.get(name) for forward in shared.forwards]
        if not same_values(change.value, single.value, experiment.native_precision.tolerance):
            effects[name] = "clobbered"
        elif trees.tensors(change.value, root()) and len({id(seen.value) for seen in history if seen}) > 1:
            effects[name] = "raced" if isinstance(change.holder.target, dict) else None
    for name, write in shared.writes.items():
        single_write = experiment.reference.writes.get(name)
        if single_write is None or not same_values(
            write.value, single_write.value, experiment.native_precision.tolerance
        ):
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
    """Return whether each replica writes to an entry of its own, such as one keyed by its device or thread."""
    if change.key in (threading.get_ident(), threading.current_thread()):  # emulated replicas share one thread
        return True
    history = [forward.changes.get(name) for forward in run.forwards]
    values = [seen.value for seen in history if seen]
    if isinstance(change.holder.target, list):
        if len(set(map(len, values))) > 1:
            return False
        steps = [
            {index for index, (a, b) in enumerate(zip(*pair, strict=True)) if a is not b} for pair in pairwise(values)
        ]
        return bool(steps) and all(steps) and sum(map(len, steps)) == len(set().union(*steps)) and 0 not in steps[0]
    entries = [sum(other.holder is change.holder for other in forward.changes.values()) for forward in run.forwards]
    return len(set(map(id, values))) == 1 and entries == sorted(set(entries))


def first_only_writes(experiment: Experiment, split: Split) -> list[StateWrite]:
    """Return the parameters and buffers that replica 0's in-place writes leave different from one device's."""
    if split.run.crashed or not split.run.forwards:
        return []
    lost, tensors = [], experiment.emulator.tensors
    single, kept = experiment.reference.writes, split.run.forwards[0].writes
    for name in {**single, **kept}:
        # In a replica a synchronised layer keeps its statistics in a way of its own.
        if name in tensors and (name in kept or not experiment.emulator.replicas_wait):
            actual, wanted = (writes[name].value if name in writes else tensors[name] for writes in (kept, single))
            precision = experiment.native_precision
            if not same_values(actual, wanted, precision.tolerance) or _update_differs(
                actual, wanted, tensors[name], precision
            ):
                lost.append(StateWrite(name, "first-only", (single.get(name) or kept[name]).spot))
    return lost


def _update_differs(actual: Tensor, wanted: Tensor, before: Tensor, precision: Precision) -> bool:
    """Return whether an update differs from one device's by more than rounding.

    A slow moving average hardly changes in one call, so the updates are compared and not the results.
    """
    if not actual.is_floating_point() or actual.shape != before.shape:
        return False
    with private_dispatcher.unobserved():
        apart, step, size = (norm([values]) for values in (actual - wanted, wanted - before.detach(), wanted))
    allowed = tolerances.DP_UPDATE_TOLERANCE_FACTOR * precision.gradient_tolerance * step
    rounding = tolerances.DP_UPDATE_ROUNDING_FACTOR * torch.finfo(actual.dtype).eps * size
    return apart > max(allowed, rounding)


def _left_in_inputs(experiment: Experiment) -> list[StateWrite]:
    """Return the writes to arguments, which the caller will not see.

    Scatter gives each replica new containers and, but for the first, new tensors.
    """
    if not experiment.whole.left_in_inputs or experiment.emulator.target.custom_scatter:
        return []
    trace, lost = experiment.whole_trace(), []
    used = {parent for node in trace.nodes for parent in node.parents}
    for path, node in trace.left_in_inputs.items():
        if node in trace.outputs.values():
            continue
        # A value that forward goes on with may be scratch. A cache is told by taking in what another input gives.
        is_cache = path in experiment.scattered and WEIGHTS in node.sources and node.sources - {WEIGHTS, path}
        is_result = node not in used and node.sources - {path}
        effect: WriteEffect = "input-cache" if is_cache else "input-scratch"
        if is_result:
            effect = "in-input"
        lost.append(StateWrite(str(path), effect, node.spot))
    return lost


def lost_writes(experiment: Experiment, split: Split) -> list[StateWrite]:
    """Return the writes to modules and inputs that DataParallel loses. Every assignment to a module is lost."""
    lost = first_only_writes(experiment, split) + _left_in_inputs(experiment)
    assigned = (
        {
            name: change
            for name, change in experiment.reference.changes.items()
            if change.holder.per_replica and name not in split.run.forwards[0].changes
        }
        if split.run.forwards
        else {}
    )
    return lost + (_assignments(experiment, split, assigned) if assigned else [])


def _assignments(experiment: Experiment, split: Split, assigned: Mapping[str, Change]) -> list[StateWrite]:
    """Return the lost assignments that matter. One that the next call repeats with the same value is only a cache."""
    emulator, other = (
        experiment.emulator,
        examples.with_other_values(experiment.reference_inputs, split.axes, split.size),
    )

    def first_call(execution: Execution) -> None:
        execution.on_one_device(experiment.reference_inputs)

    def first_call_forgotten(execution: Execution) -> None:
        first_call(execution)
        emulator.snapshot.restore(per_replica_only=True)

    reference = experiment.reference
    is_all_lost = not reference.writes and all(change.holder.per_replica for change in reference.changes.values())
    alone = emulator.whole(other, experiment.setup)
    if alone.failure:
        other, alone = experiment.reference_inputs, reference
    remembered = emulator.whole(other, experiment.setup, first_call)
    # A first call of which nothing is kept leaves the second as if it ran alone.
    is_as_alone = is_all_lost and alone is not reference
    forgotten = alone if is_as_alone else emulator.whole(other, experiment.setup, first_call_forgotten)

    def differs(name: str, first: Run, second: Run) -> bool:
        first_value, second_value = (
            run.changes[name].value if name in run.changes else None for run in (first, second)
        )
        return not same_values(first_value, second_value, experiment.native_precision.tolerance)

    known = set(emulator.tensors.values())
    # A stateful model may fail when simply called twice; then the second call shows nothing.
    repeatable = not remembered.failure
    effects: dict[str, WriteEffect] = {}
    for name, change in assigned.items():
        made = change.value.parameters() if isinstance(change.value, nn.Module) else [change.value]
        is_trainable = any(isinstance(value, nn.Parameter) and value not in known for value in made)
        if is_trainable or (repeatable and differs(name, remembered, forgotten)):
            effects[name] = "carried"
        elif differs(name, alone, reference):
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
    """Return the effect of losing an attribute, going by which functions read it.

    A function needs no attribute to hand a value to its own next line.
    """
    readers, writers = watch.readers(name, trace.reaches_output), watch.writers.get(name, set())
    if not readers:
        return "stashed"
    return "scratch" if len(writers) > 1 or readers - {code for code, _ in writers} else "kept"
