"""Tests whether samples affect each other, by running one device on batches in which the other samples are replaced."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dpaudit.core import numerics, trees
from dpaudit.core.batch import Batch, has_axis
from dpaudit.core.paths import ARGS, OUTPUT
from dpaudit.dp.emulator.runs import Run
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.splits import Split


def samples_are_independent(experiment: Experiment, split: Split) -> bool | None:
    """Return whether a chunk's rows of the one-device output stay the same when the other samples are replaced.

    None if the outputs have no such rows. The replacements are the chunk's own samples, so they are valid.
    """
    size, tensors = split.size, trees.tensors(experiment.whole.output, OUTPUT)
    suspects = {
        output.path: output.axis for output in split.outputs if output.relation == "different"
    } or dict.fromkeys(tensors)
    axes = {
        path: axis
        for path, known in suspects.items()
        if path in tensors and has_axis(tensors[path], axis := experiment.dim if known is None else known)
        if size and tensors[path].shape[axis] % size == 0
    }
    if not axes or not split.axes or len(split.rows) < 2:
        return None
    # Dependence may run one way only, as in a causal model, so both ends are tried.
    failing = split.failing()
    ends = split.rows[failing], split.rows[0 if failing else -1]
    runs: Iterable[Run | None] = (filled_with(experiment, split, rows) for rows in ends)
    # A sampler that takes more draws for some values shifts the draws of all the samples after them.
    runs = list(runs) if experiment.whole.drew_random else runs
    draws_shifted = experiment.whole.drew_random and any(
        run and run.forwards[0].draws != experiment.whole.draws for run in runs
    )
    # Routing by value, as to experts, hands a sample other draws even if their number stays the same.
    is_in_doubt = draws_shifted or (experiment.whole.drew_random and experiment.whole.reads_values)
    for rows, run in zip(ends, runs, strict=True):
        if run is None or run.failure:
            return None
        if draws_shifted and rows[0]:
            continue
        changed = trees.tensors(run.output, OUTPUT)
        for path, axis in axes.items():
            if path not in changed or changed[path].shape != tensors[path].shape:
                return None if is_in_doubt else False
            pair = Batch((changed[path], tensors[path]), {})
            chunk_values = pair.select({ARGS / 0: axis, ARGS / 1: axis}, size, rows).args
            if numerics.gap(chunk_values[0], chunk_values[1], experiment.tolerance).outliers:
                return None if is_in_doubt else False
    return True


def filled_with(experiment: Experiment, split: Split, rows: Sequence[int]) -> Run | None:
    """Run one device on a full-size batch that holds only these samples, each also in its own place."""
    if not rows or not split.axes:
        return None
    filled = [rows[(row - rows[0]) % len(rows)] for row in range(split.size)]
    return experiment.emulator.whole(
        experiment.reference_inputs.select(split.axes, split.size, filled), replace(experiment.setup, rows=[filled])
    )
