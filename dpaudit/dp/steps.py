"""The audit of one call. Each fault that is found is undone for the following runs, so that the next one can show."""

from dataclasses import replace

from dpaudit.core.batch import Axes
from dpaudit.dp import batch_axes, departures, gradients, replica_effects, rounding, state
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.conclusions import evidence_from
from dpaudit.dp.evidence import Evidence, WrongCut
from dpaudit.dp.experiment import Experiment, Layout, even_rows
from dpaudit.report.records import Call


def run_steps(experiment: Experiment, seeds: gradients.Seeds | None, declared: Axes, call: Call) -> Evidence:
    """``experiment`` has its reference, whose backward got ``seeds``. A correct model needs just one more run."""
    reference = experiment.reference
    shares = seeds and seeds.for_replicas(lambda forward: experiment.rows_in(forward.inputs) / max(experiment.size, 1))
    base = experiment.scatter(seed_gradient=shares)
    audit = AuditState(experiment, declared, base, base, Layout(experiment.natural, experiment.size))
    if packed := batch_axes.packed_inputs(experiment.inputs):
        _add_cuts(audit, packed)
        audit.layout = Layout({}, 0, "unknown")
        audit.give_up()
    else:
        replica_effects.undo_known_effects(audit)
        _explain(audit)
    audit.keep_misplaced()
    audit.causes += [*audit.misplaced, *state.lost_writes(experiment, audit.split)]
    if seeds:
        gradients.compare(audit, seeds, reference)
    return evidence_from(audit, call)


def _explain(audit: AuditState) -> None:
    experiment = audit.experiment
    if not audit.split.settled and audit.split.fit[0] in (0, 1):
        rounding.allow_for_rounding(audit)
    replica_effects.undo_other_effects(audit)
    is_aligned = experiment.aligned
    independent = _look_inside(audit) if is_aligned else None
    _mark_mixing(audit)
    if _may_be_miscut(audit, independent) and _find_layout(audit):
        replica_effects.undo_known_effects(audit)
        is_aligned = False
    if not is_aligned:
        independent = _look_inside(audit)
    departures.mark_ragged(audit.split, experiment.dim)
    if audit.split.is_wrong:
        _add_departures(audit, independent)


def _look_inside(audit: AuditState) -> bool | None:
    """Taking the chunks for right: undo a squeeze, and if something is still wrong, see whether samples interact."""
    experiment, split = audit.experiment, audit.split
    if split.is_wrong and (squeeze := departures.squeezed(experiment, split)):
        audit.causes.append(squeeze)
        audit.keep_misplaced()
        rows = even_rows(split.size, min(experiment.replicas, max(split.size // 2, 1)))
        audit.split = experiment.cut(split.axes, split.size, rows)
        replica_effects.undo_known_effects(audit)
    _mark_mixing(audit)
    return experiment.samples_are_independent(audit.split) if audit.split.is_wrong else None


def _mark_mixing(audit: AuditState) -> None:
    if not audit.experiment.whole.drew_random:
        departures.mark_mixed_reductions(audit.experiment, audit.split)


def _may_be_miscut(audit: AuditState, independent: bool | None) -> bool:
    split = audit.split
    target = audit.experiment.emulator.target
    if split.settled or (target.own_scatter and not target.takes_axes):
        return False
    if audit.declared or split.miscounted:
        return True
    has_plain_losses = split.fit[0] == 1 and all(o.is_scalar for o in split.measured if o.relation == "reduced")
    return not independent and not has_plain_losses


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


def _add_departures(audit: AuditState, independent: bool | None) -> None:
    experiment, split = audit.experiment, audit.split
    wrong = [output for output in split.outputs if output.relation == "different"]
    only_values = wrong and all(output.axis is not None or output.whole in output.parts for output in wrong)
    if experiment.whole.drew_random and only_values and independent is not False:
        shown = "; samples were found not to affect each other" if independent else ""
        audit.skip("the outputs' values", f"forward draws random numbers that cannot be matched across chunks{shown}")
        outputs = [replace(o, relation="unknown") if o in wrong else o for o in split.outputs]
        audit.split = replace(split, outputs=outputs)
        return
    audit.causes += departures.departures(experiment, split, independent)
    audit.workaround = batch_axes.with_one_input_whole(experiment, split)
    if not independent and audit.layout.source == "measured":
        audit.layout = replace(audit.layout, source="guessed")
