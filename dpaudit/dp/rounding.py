"""Before a difference is blamed on the split, measures how much of it rounding alone can cause."""

from dataclasses import replace

from dpaudit.core import trees
from dpaudit.core.batch import shape_of
from dpaudit.core.numerics import gap
from dpaudit.core.paths import OUTPUT
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.emulator.runs import HALF

_CHAOTIC = 0.1


def allow_for_rounding(audit: AuditState) -> None:
    if audit.experiment.whole.dtypes & HALF:
        _widen(audit)
    if not audit.split.settled:
        _measure_noise(audit)


def _widen(audit: AuditState) -> None:
    """In half precision an argmax or a routing can tip over. In float32 it does not, and a real fault stays."""
    experiment = audit.experiment
    statistics = experiment.setup.norm_statistics
    if not experiment.emulator.whole(
        experiment.reference_inputs, replace(experiment.setup, widened=True, norm_statistics=None)
    ).failure:
        audit.switch(both_sides=True, widened=True, norm_statistics=statistics and dict.fromkeys(statistics))
    else:
        experiment.can_widen = False
        audit.switch(both_sides=True)


def _measure_noise(audit: AuditState) -> None:
    experiment, split = audit.experiment, audit.split
    shaken = experiment.emulator.whole(
        experiment.reference_inputs, replace(experiment.setup, jitter=2 * experiment.precision.rounding)
    )
    before, after = (trees.tensors(output, OUTPUT) for output in (experiment.whole.output, shaken.output))
    for path in before.keys() & after.keys():
        if shape_of(before[path]) == shape_of(after[path]):
            experiment.noise[path] = gap(after[path], before[path], experiment.tolerance)
    if not any(noise.outliers for noise in experiment.noise.values()):
        return
    audit.split = experiment.measure(split.run, split.size, split.rows, split.axes, split.by_scatter)
    for old, new in zip(split.outputs, audit.split.outputs, strict=True):
        noise = experiment.noise.get(new.path)
        is_excused = noise is not None and old.relation != new.relation
        if is_excused and noise and noise.largest > _CHAOTIC and noise.outliers > before[new.path].numel() / 2:
            audit.skip(f"the values of {new.path}", "rounding or chance alone changes them as much")
