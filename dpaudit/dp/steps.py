"""The order of an audit's steps. Each fault that is found is undone for the later steps, so that the next one can show.

The whole batch has been run, and so has the DataParallel. Few correct models need another run; batch norm does.
"""

from collections.abc import Callable
from dataclasses import replace

from dpaudit.core.batch import Axes
from dpaudit.dp import batch_axes, departures, gradients, later_faults, replica_effects, rounding, state
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.conclusions import evidence_from
from dpaudit.dp.evidence import Departure, Evidence, WrongCut
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.seeds import Seeds, Sent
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
        _name_departures,
        later_faults.look_behind,
    ]


def run_steps(experiment: Experiment, seeds: Seeds | None, declared: Axes, call: Call) -> Evidence:
    """``experiment`` has its reference, whose backward got ``seeds``."""
    base = experiment.scatter(seed_gradient=seeds and seeds.for_replicas(experiment.share_of))
    audit = AuditState(experiment, declared, base, base, Layout(experiment.natural, experiment.size))
    audit.sent = Sent(seeds, experiment.reference, base.run) if seeds else None
    for step in _steps():
        if not audit.gave_up:
            step(audit)
    audit.keep_misplaced()
    writes = state.lost_writes(experiment, audit.split)
    if any(isinstance(cause, Departure) and cause.kind == "weight-write" for cause in audit.causes):
        writes = [write for write in writes if write.name not in dict(experiment.emulator.module.named_parameters())]
    audit.causes += [*audit.misplaced, *writes]
    gradients.compare(audit)
    return evidence_from(audit, call)


def _stop_at_unusable_chunks(audit: AuditState) -> None:
    if packed := batch_axes.packed_inputs(audit.experiment.inputs):
        _add_cuts(audit, packed)
        audit.layout = Layout({}, 0, "unknown")
        audit.give_up()
    elif audit.experiment.subclass_drops_samples(audit.base):
        audit.give_up()


def _find_batch_axes(audit: AuditState) -> None:
    """Where the sizes suggest that scatter cut rightly, look inside the replicas first, and else for a better cut."""
    looked_inside = audit.experiment.aligned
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
    """Taking the chunks for right: undo a squeeze, and if something is still wrong, see whether samples interact."""
    experiment, split = audit.experiment, audit.split
    if split.is_wrong and (squeeze := departures.squeezed(experiment, split)):
        audit.causes.append(squeeze)
        audit.keep_misplaced()
        rows = even_rows(split.size, min(experiment.replicas, max(split.size // 2, 1)))
        audit.split = experiment.cut(split.axes, split.size, rows)
        replica_effects.undo_known_effects(audit)
    _mark_mixing(audit)
    audit.independent = experiment.samples_are_independent(audit.split) if audit.split.is_wrong else None


def _mark_mixing(audit: AuditState) -> None:
    if not audit.experiment.whole.drew_random:
        departures.mark_mixed_reductions(audit.experiment, audit.split)
        departures.mark_mixed_rows(audit.experiment, audit.split)


def _may_be_miscut(audit: AuditState) -> bool:
    split = audit.split
    target = audit.experiment.emulator.target
    if split.settled or (target.own_scatter and not target.takes_axes):
        return False
    if audit.declared or split.miscounted:
        return True
    has_plain_losses = split.fit is Fit.BY_SHAPE and all(o.is_scalar for o in split.measured if o.relation == "reduced")
    return not audit.independent and not has_plain_losses


def _find_layout(audit: AuditState) -> bool:
    """Look for a better cut than scatter's, and go on with it. True if there is one."""
    experiment, before = audit.experiment, audit.split
    layout = batch_axes.search(experiment, before, audit.declared)
    cuts = batch_axes.wrong_cuts(experiment, layout) if layout else []
    if layout is None or not (cuts or before.miscounted):
        return False
    _add_cuts(audit, cuts)
    if not any(cut.kind == "unsplit" for cut in cuts):  # tensors that scatter does not reach are not moved either
        audit.keep_misplaced()
    audit.layout, audit.split = layout, experiment.cut(layout.axes, layout.size)
    if cuts and audit.split.run.crashed and layout.source == "guessed":
        audit.skip("the rest of forward", f"no way was found to split {cuts[0].path} that matches one device")
        audit.give_up()
    return True


def _add_cuts(audit: AuditState, cuts: list[WrongCut]) -> None:
    spot = departures.fault_spot(audit.experiment, audit.split)
    nodes = audit.experiment.whole_trace().nodes
    for cut in cuts:
        uses = (node.spot for node in nodes if any(source.is_within(cut.path) for source in node.sources))
        own = next(uses, spot) if cut.kind in ("unsplit", "packed") or not spot.location else spot
        audit.cuts.append(replace(cut, spot=own, source="declared" if cut.path in audit.declared else cut.source))


def _name_departures(audit: AuditState) -> None:
    experiment, split, independent = audit.experiment, audit.split, audit.independent
    departures.mark_ragged(split, experiment.dim)
    if not split.is_wrong:
        return
    wrong = [output for output in split.outputs if output.relation == "different"]
    only_values = wrong and all(output.axis is not None or output.whole in output.parts for output in wrong)
    if experiment.whole.drew_random and only_values and independent is not False:
        reason = "forward draws random numbers that cannot be matched across chunks"
        if independent:
            audit.leave_undecided(wrong, f"{reason}; samples were found not to affect each other", "limit")
        else:
            audit.leave_undecided(wrong, f"{reason}; draw them with torch, or audit the model with them switched off")
        return
    audit.causes += departures.departures(experiment, split, independent)
    audit.workaround = batch_axes.with_one_input_whole(experiment, split)
    if not independent and audit.layout.source == "measured":
        audit.layout = replace(audit.layout, source="guessed")
