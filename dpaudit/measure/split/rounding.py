"""Before a difference is blamed on the split, measures how much of it rounding alone can cause."""

from dataclasses import replace

from dpaudit.measure.split.closeness import gap
from dpaudit.measure.split.inquiry import Inquiry
from dpaudit.run import trees
from dpaudit.run.batch import shape_of
from dpaudit.run.lab.runs import HALF

_CHAOTIC = 0.1


def allow_for_rounding(inquiry: Inquiry) -> None:
    if inquiry.trial.whole.dtypes & HALF:
        _widen(inquiry)
    if not inquiry.attempt.settled:
        _measure_noise(inquiry)


def _widen(inquiry: Inquiry) -> None:
    """In half precision an argmax or a routing can tip over. In float32 it does not, and a real fault stays."""
    trial = inquiry.trial
    statistics = trial.setup.norm_statistics
    if not trial.lab.whole(trial.reference_inputs, replace(trial.setup, widened=True, norm_statistics=None)).failure:
        inquiry.switch(both_sides=True, widened=True, norm_statistics=statistics and dict.fromkeys(statistics))
    else:
        trial.can_widen = False
        inquiry.switch(both_sides=True)


def _measure_noise(inquiry: Inquiry) -> None:
    trial, attempt = inquiry.trial, inquiry.attempt
    shaken = trial.lab.whole(trial.reference_inputs, replace(trial.setup, jitter=2 * trial.precision.rounding))
    before, after = (trees.tensors(output, "output") for output in (trial.whole.output, shaken.output))
    for path in before.keys() & after.keys():
        if shape_of(before[path]) == shape_of(after[path]):
            trial.noise[path] = gap(after[path], before[path], trial.tolerance)
    if not any(noise.outliers for noise in trial.noise.values()):
        return
    inquiry.attempt = trial.measure(attempt.run, attempt.size, attempt.rows, attempt.axes, attempt.by_scatter)
    for old, new in zip(attempt.outputs, inquiry.attempt.outputs, strict=True):
        noise = trial.noise.get(new.path)
        is_excused = noise is not None and old.relation != new.relation
        if is_excused and noise and noise.largest > _CHAOTIC and noise.outliers > before[new.path].numel() / 2:
            inquiry.skip(f"the values of {new.path}", "rounding or chance alone changes them as much")
