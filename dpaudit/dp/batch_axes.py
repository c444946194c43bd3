"""Finds the inputs' batch axes by trying cuts until the chunks reproduce the whole batch."""

from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpaudit.core import trees
from dpaudit.core.batch import ITEMS, Axes, Axis, Batch, has_axis
from dpaudit.core.paths import KeyPath
from dpaudit.dp.divergence import Grade, grade
from dpaudit.dp.emulator.trace import WEIGHTS, Node, sketch
from dpaudit.dp.evidence import CutKind, WrongCut
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.layouts import candidates
from dpaudit.dp.splits import Fit, Layout, Split, even_rows

_MAX_LAYOUTS = 40
_MAX_OUTPUTS = 16  # that are traced, or that a first look at a layout goes by


def search(experiment: Experiment, base: Split, declared: Axes) -> Layout | None:
    """Return the layout that accounts for the outputs better than scatter's cut does, or None."""
    best, best_rank = None, (*base.score, True)
    runners_up, is_vetoed = [], False
    pinned = {**_presumed(experiment, base), **declared, **dict.fromkeys(experiment.per_replica)}
    for layout in islice(candidates(experiment.reference_inputs, experiment.dim, pinned), _MAX_LAYOUTS):
        if base.fit > Fit.CRASHED and not wrong_cuts(experiment, layout):
            continue
        # Two samples to a chunk at least, so that a squeeze does not spoil the run.
        rows = even_rows(layout.size, max(min(experiment.replicas, layout.size // 2), 2))
        last = experiment.cut(layout.axes, layout.size, rows[-1:])
        if last.run.crashed:
            continue
        runners_up.append((layout, rows))
        if not could_be_share(experiment, last, any):
            continue
        split = experiment.cut(layout.axes, layout.size, rows)
        rank = (*split.score, all(output.axis in (None, experiment.dim) for output in split.outputs))
        if rank <= best_rank or split.fit < Fit.BY_SHAPE or not _reduces_plainly(experiment, split):
            continue
        if _only_avoids_the_error(experiment, base, split):
            continue
        if _holds_back_samples(experiment, base, split):
            is_vetoed = True
        else:
            best, best_rank = layout, rank
            if rank == (Fit.BY_SAMPLES, Fit.BY_SAMPLES, True) or _leaves_only_losses(split):
                break
    if best or is_vetoed:
        return best
    guess = next((layout for layout, rows in runners_up if _helps(experiment, base, layout, rows)), None)
    if guess:
        return replace(guess, source="guessed")
    if single := _batch_of_one(experiment, base):
        return single
    if declared:
        return next(candidates(experiment.reference_inputs, experiment.dim, pinned), None)
    # No cut works, but inputs of another length than the first cannot be in step with it.
    by_size = Layout(
        {path: experiment.scatter_axes.get(path) for path in experiment.scattered}, experiment.size, "guessed"
    )
    return by_size if experiment.scatter_axes and (base.fit is Fit.CRASHED or base.is_wrong) else None


def _leaves_only_losses(split: Split) -> bool:
    """Return whether a split takes lists apart by entry, cuts every other input too, and has right per-sample outputs.

    Another cut could then do better only by chance, as a fresh model has nearly the same loss on any data.
    """
    return (
        ITEMS in split.axes.values()
        and None not in split.axes.values()
        and all(output.is_scalar or output.relation in ("equal", "joined", "items") for output in split.measured)
    )


def _presumed(experiment: Experiment, base: Split) -> Axes:
    """Return the first input's split axis, to be pinned, if the fault looks like a statistic over the batch.

    An operation on one tensor along the split axis leaves the other axes free, which does not make one of them the
    batch.

    Where the outputs keep the split axis and no layer has a time axis, the user's axis is taken at its word.
    """
    keeps_axis = all(output.is_scalar or output.axis == experiment.dim for output in base.measured)
    if (
        experiment.lead_input is None
        or base.fit is not Fit.DIFFERENT
        or not keeps_axis
        or not (fault := first_fault(experiment, base))
    ):
        return {}
    has_time_axis = any(_in_sequence_layer(experiment, node) for node in experiment.whole_trace().nodes)
    is_causal = bool(base.wrong) and (0 not in base.wrong or len(base.rows) - 1 not in base.wrong)
    is_statistic = sum(map(bool, fault.operands)) == 1 and experiment.lead_input in fault.sources and not is_causal
    return (
        {experiment.lead_input: experiment.scatter_axes[experiment.lead_input]}
        if is_statistic and not has_time_axis
        else {}
    )


def _in_sequence_layer(experiment: Experiment, node: Node) -> bool:
    """Return whether the operation's module says which axis is time, as recurrent and attention layers do."""
    return "batch_first" in vars(experiment.modules.get(node.module or "", experiment.emulator.module))


def _batch_of_one(experiment: Experiment, base: Split) -> Layout | None:
    """Return the layout of a time-major batch of one sample, or None.

    An axis of length 1 cannot be tried, but a sequence layer that was cut along time vouches for it.
    """
    axes = {path: 1 for path, tensor in experiment.scattered.items() if tensor.shape[1:2] == (1,)}
    fault = first_fault(experiment, base) if experiment.dim == 0 and experiment.lead_input in axes else None
    return Layout(axes, 1, "guessed") if fault and _in_sequence_layer(experiment, fault) else None


def with_one_input_whole(experiment: Experiment, split: Split) -> Split | None:
    """Return a split that matches one device because one input is not cut, or None.

    Code that pairs samples, or finds them by row number, works if every replica has all of one side.
    """
    trace = experiment.whole_trace()
    # Only an input that meets another can be one side of a pair.
    meeting = {path for node in trace.outputs.values() if len(node.sources - {WEIGHTS}) > 1 for path in node.sources}
    inputs = [path for path, axis in split.axes.items() if axis is not None and path in meeting]
    for path in reversed(inputs[:4]) if len(inputs) > 1 else ():
        axes = {**split.axes, path: None}
        last = experiment.cut(axes, split.size, split.rows[-1:])
        if not last.run.crashed and could_be_share(experiment, last, any):
            candidate = experiment.cut(axes, split.size)
            if candidate.chunks_are_right and any(output.axis is not None for output in candidate.outputs):
                return candidate
    return None


def could_be_share(experiment: Experiment, split: Split, quantifier: Any) -> bool:
    """Return whether the outputs of a run of one chunk could be that chunk's share of the whole batch's.

    ``quantifier`` is ``any`` or ``all``.
    """
    grades = []
    for slot in split.slots[:_MAX_OUTPUTS]:
        if isinstance(slot.whole, Tensor) and isinstance(slot.pieces[0], Tensor):
            part, whole = sketch(slot.pieces[0]), sketch(slot.whole)
            if part and whole and part.shape != whole.shape:
                grades.append(
                    grade(part, whole, split.rows[0], split.size, experiment.trace_tolerance) <= Grade.UNKNOWN
                )
    return not grades or quantifier(grades)


def first_fault(experiment: Experiment, split: Split) -> Node | None:
    """Return the operation at which the failing replica first departs from the whole batch, or None."""
    if not split.run.forwards:
        return None
    alignment = experiment.alignment(split)
    trace = alignment.trace
    if split.run.forwards[split.failing()].failure:
        return alignment.root(trace.failed) if trace.failed else None
    wrong = [
        output.path
        for output in split.measured
        if output.relation not in ("equal", "joined") and output.path in trace.outputs
    ]
    return min(
        (alignment.root(trace.outputs[path]) for path in wrong[:_MAX_OUTPUTS]),
        key=lambda node: node.number,
        default=None,
    )


def _reduces_plainly(experiment: Experiment, split: Split) -> bool:
    """Return whether the outputs that no combination recovers are losses over correct per-sample values."""
    for output in split.outputs:
        if output.relation == "reduced":
            alignment = experiment.alignment(split)
            node = alignment.trace.outputs.get(output.path)
            if not output.is_scalar or (node and alignment.mixing(node)):
                return False
    return True


def _only_avoids_the_error(experiment: Experiment, base: Split, split: Split) -> bool:
    """Return whether a split cuts the first input along another axis on no evidence but that a loss comes out.

    Almost any cut gives a loss its shape. A vector as long as the split axis, such as labels or lengths, that would
    have to stay whole speaks for the user's axis, unless it is a sequence layer that fails.
    """
    lead = experiment.lead_input
    if lead is None or split.fit is not Fit.BY_SHAPE or not base.run.crashed:
        return False
    held = (path for path, axis in split.axes.items() if axis is None and path in experiment.scatter_axes)
    return (
        split.axes.get(lead) != experiment.scatter_axes.get(lead)
        and any(path in experiment.scattered and experiment.scattered[path].dim() == 1 for path in held)
        and not ((fault := first_fault(experiment, base)) and _in_sequence_layer(experiment, fault))
    )


def _holds_back_samples(experiment: Experiment, base: Split, split: Split) -> bool:
    """Return whether a split matches only because it leaves per-sample data uncut.

    Giving every replica all of an input also mends code that pairs samples, or that finds them by row number.

    What tells such an input from a table or a mask is that the model's weights are applied to it alone, or that
    it is only summed up, as in ``lengths.max()``.
    """
    held = [
        path
        for path, axis in split.axes.items()
        if axis is None and path in experiment.scatter_axes and path in experiment.scattered
    ]
    for path in held:
        uses = [node for node in experiment.whole_trace().nodes if path in node.sources and not node.parents]
        if (
            experiment.scattered[path].shape[:1] == (split.size,)
            and uses
            and all(use.sketch and not use.sketch.shape for use in uses)
        ):
            return True
    encoded = [path for path in held if any(node.sources == {path, WEIGHTS} for node in experiment.whole_trace().nodes)]
    if not encoded:
        return False
    if base.run.crashed and (fault := first_fault(experiment, base)) and fault.takes_indices:
        return experiment.lead_input in encoded
    # Outputs that had a row for each of its rows must now be added up.
    had_rows = {output.path for output in base.outputs if output.axis is not None}
    if experiment.lead_input in encoded and any(
        output.relation == "sum" and output.path in had_rows for output in split.outputs
    ):
        return True
    shapes = [output.whole.shape or () for output in base.outputs if output.whole and output.axis is None]
    is_pairwise = any(shape.count(split.size) > 1 for shape in shapes)
    as_long_as_batch = any(experiment.scattered[path].shape[experiment.dim] == split.size for path in encoded)
    return as_long_as_batch and (is_pairwise or split.fit < Fit.BY_SAMPLES)


def _helps(experiment: Experiment, base: Split, layout: Layout, rows: list[range]) -> bool:
    """Return whether a layout gets past the first fault, though a second one keeps the outputs from matching."""
    if not wrong_cuts(experiment, layout):
        return False
    if base.run.crashed and ITEMS in layout.axes.values() and None not in layout.axes.values():
        return not experiment.cut(layout.axes, layout.size, rows).run.crashed
    if experiment.lead_input is None or layout.axes.get(experiment.lead_input) == experiment.scatter_axes.get(
        experiment.lead_input
    ):
        fault = None
        misshapen = any(output.relation == "different" and output.axis is None for output in base.outputs)
        if not (base.fit is Fit.CRASHED or misshapen or experiment.lead_input is None):
            return False
    elif not (fault := first_fault(experiment, base)) or not _in_sequence_layer(experiment, fault):
        return False  # only a layer with a known time axis can vouch for another batch axis
    split = experiment.cut(layout.axes, layout.size, rows)
    if split.run.crashed or any(output.axis is None and not output.is_scalar for output in split.measured):
        return False
    later = fault and first_fault(experiment, split)
    return not (fault and later and later.key == fault.key) and not _holds_back_samples(experiment, base, split)


def packed_inputs(batch: Batch) -> list[WrongCut]:
    """Return a wrong cut for each PackedSequence among the inputs."""
    packed = [path for path, node in batch.nodes() if isinstance(node, PackedSequence)]
    return [WrongCut(path, "packed", "guessed", type_name="PackedSequence") for path in packed]


def wrong_cuts(experiment: Experiment, layout: Layout) -> list[WrongCut]:
    """Return the inputs that scatter cuts otherwise than this layout does."""
    nodes = dict(experiment.inputs.nodes())
    cuts = {}
    for path, axis in layout.axes.items():
        if cut_kind := _difference(experiment, path, nodes[path], axis, layout.size):
            # Name the outermost object that scatter does not open.
            closed = (outer for outer, node in nodes.items() if path.is_within(outer) and not trees.is_container(node))
            place = next(closed, path) if cut_kind == "unsplit" else path
            split_on = experiment.scatter_axes.get(place) if experiment.emulator.target.takes_axes else None
            batch_axis = axis if isinstance(axis, int) else None
            cuts[place] = WrongCut(place, cut_kind, layout.source, batch_axis, type(nodes[place]).__name__, split_on)
    return list(cuts.values())


def _difference(experiment: Experiment, path: KeyPath, node: Any, axis: Axis, size: int) -> CutKind | None:
    """Return how scatter's cut of one input differs from a cut along ``axis``, or None if it does not."""
    if experiment.emulator.target.takes_axes:
        given = experiment.scatter_axes.get(path)
        return None if axis == given else "shared" if axis is None else "unsplit" if given is None else "axis"
    if axis == ITEMS:
        return "items" if any(other.is_within(path) for other in experiment.scattered) else "unsplit"
    if path not in experiment.scattered:
        return None if axis is None else "unsplit"
    if axis is None:
        return None if path in experiment.per_replica else "shared"
    if not has_axis(node, experiment.dim) or axis != experiment.dim % node.dim():
        return "axis"
    return None if experiment.is_cut_in_step(node.shape[axis], size) else "rows"
