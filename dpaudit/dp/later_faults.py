"""Looks for faults behind one that no switch undoes: an operation that mixes samples, or that raises in a replica.

In ``y = x - x.mean(0); z = y.view(8, -1)`` every replica is given its rows of the one-device ``y``. What then still
goes wrong, here the view, is a fault of its own.
"""

from dataclasses import replace

from dpaudit.dp import departures, independence, state_writes
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.emulator.corrections import Correction, OperationKey
from dpaudit.dp.evidence import Departure
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.splits import Split

_MAX_ROUNDS = 6


def find_later_faults(audit: AuditState) -> None:
    """Correct the first wrong operation in every replica, and add what still goes wrong to the audit's causes."""
    experiment, first, setup = audit.experiment, audit.split, audit.experiment.setup
    if not first.is_wrong or not first.axes or not audit.has(Departure) or experiment.whole.drew_random:
        return
    split = first
    known = {cause.spot.location for cause in audit.causes if isinstance(cause, Departure)}
    for _ in range(_MAX_ROUNDS):
        if not (new := _corrections(experiment, split)):
            break
        experiment.setup = replace(experiment.setup, corrections={**experiment.setup.corrections, **new})
        experiment.emulator.whole(experiment.reference_inputs, experiment.setup)
        split = experiment.cut(first.axes, first.size, first.rows)
        departures.mark_mixed_reductions(experiment, split)
        departures.mark_ragged(split, experiment.dim)
        audit.misplaced += [fault for forward in split.run.forwards for fault in forward.misplaced]
        if not split.is_wrong:
            _keep_outcome(audit, split)
            break
        for departure in departures.departures(
            experiment, split, independence.samples_are_independent(experiment, split)
        ):
            if departure.spot.location not in known:
                known.add(departure.spot.location)
                audit.causes.append(replace(departure, is_later=True))
    experiment.setup = setup


def _corrections(experiment: Experiment, split: Split) -> dict[OperationKey, Correction]:
    """Return a correction for each wrong operation that has later operations to hide."""
    alignment = experiment.alignment(split)
    trace = alignment.trace
    wrong = {trace.outputs.get(output.path): output for output in departures.wrong_outputs(split)}
    corrections = {}
    for start in filter(None, [trace.failed] if split.run.crashed else wrong):
        node, axis = alignment.first_wrong_per_sample(start) or (None, 0)
        has_sequel = node is not start or split.run.crashed or wrong[start].axis != experiment.dim
        if node and has_sequel and node.key[:3] not in experiment.setup.corrections:
            corrections[node.key[:3]] = Correction(axis, split.size)
    return corrections


def _keep_outcome(audit: AuditState, split: Split) -> None:
    """Keep the outputs and state writes that the corrections made it possible to judge.

    A loss that was wrong has its finding already.
    """
    crashed = audit.split.run.crashed
    hidden = {output.path for output in audit.split.outputs if output.relation == "different" and not output.is_scalar}
    outputs = [output for output in split.outputs if crashed or output.path in hidden]
    audit.later_outputs = departures.with_spots(audit.experiment, split, outputs)
    if crashed:
        audit.causes += state_writes.first_only_writes(audit.experiment, split)
