"""Before a difference is blamed on the split, measures how much of it rounding or hidden state alone can cause."""

from dataclasses import replace

from dpaudit.core import tolerances, trees
from dpaudit.core.batch import shape_of
from dpaudit.core.numerics import gap, same_values
from dpaudit.core.paths import OUTPUT
from dpaudit.dp import independence
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.emulator.runs import HALF
from dpaudit.dp.splits import Fit

_OFF_IN_VALUE = (Fit.CRASHED, Fit.DIFFERENT, Fit.BY_SHAPE)  # after a crash, the other cuts that are tried may be


def allow_for_rounding(audit: AuditState) -> None:
    """If values differ, rerun half precision in float32, then allow for the rounding noise that is measured."""
    if audit.split.fit in _OFF_IN_VALUE and audit.experiment.whole.dtypes & HALF:
        _widen(audit)
    if audit.split.fit in _OFF_IN_VALUE:
        _measure_noise(audit)


def allow_for_synchronised_layers(audit: AuditState) -> None:
    """Count the difference that a synchronised batch norm's own formula makes as rounding.

    In a replica such a layer may treat ``eps`` otherwise.
    """
    experiment = audit.experiment
    if experiment.emulator.replicas_wait and audit.split.fit in _OFF_IN_VALUE:
        setup = replace(experiment.setup, jitter_in_replica=True)
        lone = experiment.emulator.whole(experiment.reference_inputs, replace(setup, jitter=experiment.jitter))
        if not lone.failure and same_values(lone.output, experiment.whole.output, tolerances.DP_SYNC_NORM_TOLERANCE):
            experiment.setup = setup
            allow_for_rounding(audit)


def _widen(audit: AuditState) -> None:
    """Compute half precision in float32 from now on, if the model allows it.

    In half precision an argmax or a routing can tip over. In float32 it does not, and a real fault stays.
    """
    experiment, crashed = audit.experiment, audit.split.run.crashed
    statistics, widened = (
        experiment.setup.norm_statistics,
        replace(experiment.setup, widened=True, norm_statistics=None),
    )
    # A crash may come from half precision itself, and must not be mended by accident.
    if not crashed and not experiment.emulator.whole(experiment.reference_inputs, widened).failure:
        audit.switch(both_sides=True, widened=True, norm_statistics=statistics and dict.fromkeys(statistics))
    else:
        experiment.can_widen = False
        audit.switch(both_sides=True)


def _measure_noise(audit: AuditState) -> None:
    """Measure how far noise of rounding's size moves each output, and judge the split again with that allowed."""
    experiment, split = audit.experiment, audit.split
    jittered = experiment.emulator.whole(
        experiment.reference_inputs, replace(experiment.setup, jitter=experiment.jitter)
    )
    before, after = (trees.tensors(output, OUTPUT) for output in (experiment.whole.output, jittered.output))
    for path in before.keys() & after.keys():
        if shape_of(before[path]) == shape_of(after[path]):
            experiment.noise[path] = gap(after[path], before[path], experiment.tolerance)
    if experiment.same_outcome([experiment.whole], jittered.forwards) or not _is_repeatable(audit):
        return
    allowed = experiment.measure(split.run, split.size, split.rows, split.axes, split.by_scatter)
    drowned = [
        new
        for old, new in zip(split.outputs, allowed.outputs, strict=True)
        if old.relation != new.relation and (noise := experiment.noise.get(new.path))
        if noise.largest > tolerances.DP_CHAOTIC_NOISE
        and noise.outliers > before[new.path].numel() * tolerances.DP_CHAOTIC_SHARE
    ]
    # Runs of one size round alike, so mixing shows even through this much noise.
    independent = independence.samples_are_independent(experiment, split) if drowned else True
    if independent is False:
        experiment.noise.clear()
        return
    audit.split, reason = allowed, "rounding alone changes them as much"
    if drowned and independent:
        audit.leave_undecided(drowned, f"{reason}; samples were found not to affect each other", "limit")
    elif drowned:
        audit.leave_undecided(drowned, f"{reason}; audit the model in float64, or on a shorter input")


def _is_repeatable(audit: AuditState) -> bool:
    """Return whether two equal runs agree, and leave the outputs undecided if not.

    With nothing drawn, such a difference is not rounding: some state was not restored between them.
    """
    experiment = audit.experiment
    again = experiment.emulator.whole(experiment.reference_inputs, experiment.setup)
    if experiment.same_outcome([experiment.whole], again.forwards):
        return True
    reason = (
        "two equal runs on one device differ, so forward uses a clock, entropy or state that the audit cannot put "
        "back and may have changed; keep such state in attributes of the model, or switch it off for the audit"
    )
    audit.leave_undecided(
        [output for output in audit.split.outputs if output.relation in ("different", "reduced")], reason
    )
    audit.unrepeatable, audit.gave_up = True, not audit.split.run.crashed
    return False
