"""The order of an audit's steps. Each fault that is found is undone for the later steps, so that the next one can show.

The whole batch has been run, and so has the DataParallel. Few correct models need another run; batch norm does.
"""

from collections.abc import Callable
from dataclasses import replace

from dpaudit.core.batch import ITEMS, Axes
from dpaudit.core.paths import ARGS
from dpaudit.dp import (
    batch_axes,
    departures,
    gradients,
    independence,
    later_faults,
    reductions,
    replica_effects,
    rounding,
    state_writes,
    subclasses,
    uncut_inputs,
    unmatched_draws,
)
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.conclusions import evidence_from
from dpaudit.dp.evidence import Departure, Evidence, WrongCut
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.grad_outputs import BackwardRuns, GradOutputs
from dpaudit.dp.splits import Fit, Layout, even_rows
from dpaudit.report.records import Call


def _steps() -> list[Callable[[AuditState], None]]:
    return [
        _stop_at_unusable_chunks,
        rounding.allow_for_synchronised_layers,
        replica_effects.undo_known_effects,
        rounding.allow_for_rounding,
        replica_effects.undo_other_effects,
        _find_batch_axes,
        unmatched_draws.leave_losses_undecided,
        reductions.confirm_extrema,
        _name_departures,
        reductions.find_dropped_outputs,
        later_faults.find_later_faults,
    ]


def run_steps(experiment: Experiment, grad_outputs: GradOutputs | None, declared: Axes, call: Call) -> Evidence:
    """Run the DataParallel and every step, and return the evidence.

    The experiment's reference has run already, and its backward got ``grad_outputs``.
    """
    base = experiment.scatter(grad_output_for=grad_outputs and grad_outputs.for_replicas(experiment.share_of))
    audit = AuditState(experiment, declared, base, base, Layout(experiment.scatter_axes, experiment.size))
    audit.backward_runs = BackwardRuns(grad_outputs, experiment.reference, base.run) if grad_outputs else None
    for step in _steps():
        if not audit.gave_up:
            step(audit)
    audit.keep_misplaced()
    writes = state_writes.lost_writes(experiment, audit.split)
    if any(isinstance(cause, Departure) and cause.kind == "weight-write" for cause in audit.causes):
        writes = [write for write in writes if write.name not in dict(experiment.emulator.module.named_parameters())]
    audit.causes += [*audit.misplaced, *writes]
    gradients.compare(audit)
    return evidence_from(audit, call)


def _stop_at_unusable_chunks(audit: AuditState) -> None:
    """Give up if scatter cuts a PackedSequence or cannot cut a nested tensor, or a subclass's scatter drops samples."""
    has_nested = any(tensor.is_nested for tensor in audit.experiment.scattered.values())
    if packed := batch_axes.packed_inputs(audit.experiment.inputs):
        _add_cuts(audit, packed)
        audit.layout = Layout({}, 0, "unknown")
        audit.give_up()
    elif (has_nested and not audit.base.run.forwards) or audit.experiment.subclass_drops_samples(audit.base):
        audit.give_up()


def _find_batch_axes(audit: AuditState) -> None:
    """Find the inputs' batch axes.

    Where the sizes suggest that scatter cut rightly, look inside the replicas before searching for a better cut.
    """
    experiment, run = audit.experiment, audit.base.run
    if experiment.setup.through_wrapper and subclasses.collated_counts(experiment.inputs, run.chunks, experiment.dim):
        audit.layout = Layout({ARGS / 0: ITEMS}, audit.base.size)
    looked_inside = experiment.cuts_by_sample
    if looked_inside:
        _look_inside(audit)
    else:
        _mark_mixing(audit)
    if _may_be_miscut(audit) and _find_layout(audit):
        replica_effects.undo_known_effects(audit)
        looked_inside = False
    if not looked_inside:
        _look_inside(audit)


def _look_inside(audit: AuditState) -> None:
    """Assuming that the chunks are right, undo a squeeze.

    If something is still wrong, test whether samples interact.
    """
    experiment, split = audit.experiment, audit.split
    if split.is_wrong and (squeeze := departures.squeezed(experiment, split)):
        audit.causes.append(squeeze)
        audit.keep_misplaced()
        rows = even_rows(split.size, min(experiment.replicas, max(split.size // 2, 1)))
        audit.split = experiment.cut(split.axes, split.size, rows)
        replica_effects.undo_known_effects(audit)
    _mark_mixing(audit)
    audit.independent = independence.samples_are_independent(experiment, audit.split) if audit.split.is_wrong else None


def _mark_mixing(audit: AuditState) -> None:
    """Mark losses and reordered outputs that mix samples as different, unless forward draws random numbers."""
    if not audit.experiment.whole.drew_random:
        departures.mark_mixed_reductions(audit.experiment, audit.split)
        departures.mark_mixed_rows(audit.experiment, audit.split)


def _may_be_miscut(audit: AuditState) -> bool:
    """Return whether another cut of the inputs could explain what is wrong."""
    split = audit.split
    target = audit.experiment.emulator.target
    if split.chunks_are_right or (target.custom_scatter and not target.takes_axes):
        return False
    # The rows of a list's first entry may be no samples at all, as an image's channels are not.
    starts_with_list = any(type(key) is int for key in (audit.experiment.lead_input or ())[2:])
    if audit.declared or split.miscounted or (starts_with_list and split.run.crashed):
        return True
    has_plain_losses = split.fit is Fit.BY_SHAPE and all(
        output.is_scalar for output in split.measured if output.relation == "reduced"
    )
    return not audit.independent and not has_plain_losses


def _find_layout(audit: AuditState) -> bool:
    """Search for a better cut than scatter's and go on with it. Returns whether there is one."""
    experiment, before = audit.experiment, audit.split
    layout = batch_axes.search(experiment, before, audit.declared)
    if not _is_convincing(experiment, layout) and _blame_uncut_inputs(audit):
        return True
    cuts = batch_axes.wrong_cuts(experiment, layout) if layout else []
    if layout is None or not (cuts or before.miscounted):
        return False
    _add_cuts(audit, cuts)
    if not any(cut.kind == "unsplit" for cut in cuts):  # tensors that scatter does not reach are not moved either
        audit.keep_misplaced()
    audit.layout, audit.split = layout, experiment.cut(layout.axes, layout.size)
    if audit.split.run.crashed and not before.run.forwards:  # scatter had raised, so no replica has run until now
        replica_effects.restore_parameters(audit)
        if audit.split.chunks_are_right:
            audit.layout = replace(layout, source="measured")
            audit.cuts = [replace(cut, source="measured") if cut.source == "guessed" else cut for cut in audit.cuts]
    if cuts and audit.split.run.crashed and layout.source == "guessed":
        audit.cuts = [replace(cut, fails_uncut=cut.kind == "shared") for cut in audit.cuts]
        audit.skip("the rest of forward", f"no way was found to split {cuts[0].path} that matches one device")
        audit.give_up()
    return True


def _is_convincing(experiment: Experiment, layout: Layout | None) -> bool:
    """Return whether a layout cuts every input, or was borne out by values. Almost any cut gives a loss its shape."""
    if layout is None or layout.source == "guessed":
        return False
    return None not in layout.axes.values() or experiment.cut(layout.axes, layout.size).fit > Fit.BY_SHAPE


def _blame_uncut_inputs(audit: AuditState) -> bool:
    """Give up if an object or a list holds the samples and no cut of it works. Returns whether that is so."""
    cuts = [] if audit.declared else uncut_inputs.suspected_cuts(audit.experiment, audit.split)
    if cuts:
        _add_cuts(audit, cuts)
        audit.layout = uncut_inputs.guessed_layout(audit.experiment, cuts)
        audit.skip("the rest of forward", f"no way was found to split {cuts[0].path} that matches one device")
        audit.give_up()
    return bool(cuts)


def _add_cuts(audit: AuditState, cuts: list[WrongCut]) -> None:
    """Record wrong cuts, each with the line at which it first matters."""
    spot = departures.fault_spot(audit.experiment, audit.split)
    nodes = audit.experiment.whole_trace().nodes
    for cut in cuts:
        uses = (node.spot for node in nodes if any(source.is_within(cut.path) for source in node.sources))
        cut_spot = next(uses, spot) if cut.kind in ("unsplit", "packed") or not spot.location else spot
        audit.cuts.append(replace(cut, spot=cut_spot, source="declared" if cut.path in audit.declared else cut.source))


def _name_departures(audit: AuditState) -> None:
    """Record where the replicas go wrong, or leave the outputs undecided if random draws may be the reason."""
    experiment, split, independent = audit.experiment, audit.split, audit.independent
    departures.mark_ragged(split, experiment.dim)
    if not split.is_wrong or unmatched_draws.leave_values_undecided(audit):
        return
    audit.causes += departures.departures(experiment, split, independent)
    audit.workaround = batch_axes.with_one_input_whole(experiment, split)
    if not independent and audit.layout.source == "measured":
        audit.layout = replace(audit.layout, source="guessed")
