"""The audit of one call. Each fault that is found is undone for the following runs, so that the next one can show."""

from dataclasses import replace

from dpaudit.measure.split import batch_axes, departures, gradients, replica_effects, rounding, state
from dpaudit.measure.split.conclusions import evidence_from
from dpaudit.measure.split.inquiry import Inquiry
from dpaudit.measure.split.trial import Layout, Trial, even_rows
from dpaudit.records import Call
from dpaudit.rules.split.evidence import Evidence, WrongCut
from dpaudit.run import trees
from dpaudit.run.batch import Axes


def investigate(trial: Trial, seeds: gradients.Seeds | None, declared: Axes, call: Call) -> Evidence:
    """``trial`` has its reference, whose backward got ``seeds``. A correct model needs just one more run."""
    reference = trial.reference
    shares = seeds and seeds.for_replicas(lambda piece: trial.rows_in(piece.inputs) / max(trial.size, 1))
    base = trial.scatter(seed_gradient=shares)
    inquiry = Inquiry(trial, declared, base, base, Layout(trial.natural, trial.size))
    if packed := batch_axes.packed_inputs(trial.inputs):
        _add_cuts(inquiry, packed)
        inquiry.layout = Layout({}, 0, "unknown")
        inquiry.give_up()
    else:
        replica_effects.undo_known_effects(inquiry)
        _explain(inquiry)
    inquiry.keep_misplaced()
    inquiry.causes += [*inquiry.misplaced, *state.lost_writes(trial, inquiry.attempt)]
    if seeds:
        gradients.compare(inquiry, seeds, reference)
    return evidence_from(inquiry, call)


def _explain(inquiry: Inquiry) -> None:
    trial = inquiry.trial
    if not inquiry.attempt.settled and inquiry.attempt.fit[0] in (0, 1):
        rounding.allow_for_rounding(inquiry)
    replica_effects.undo_other_effects(inquiry)
    is_aligned = trial.aligned
    independent = _look_inside(inquiry) if is_aligned else None
    _mark_mixing(inquiry)
    if _may_be_miscut(inquiry, independent) and _find_layout(inquiry):
        replica_effects.undo_known_effects(inquiry)
        is_aligned = False
    if not is_aligned:
        independent = _look_inside(inquiry)
    departures.mark_ragged(inquiry.attempt, trial.dim)
    if inquiry.attempt.is_wrong:
        _add_departures(inquiry, independent)


def _look_inside(inquiry: Inquiry) -> bool | None:
    """Taking the chunks for right: undo a squeeze, and if something is still wrong, see whether samples interact."""
    trial, attempt = inquiry.trial, inquiry.attempt
    if attempt.is_wrong and (squeeze := departures.squeezed(trial, attempt)):
        inquiry.causes.append(squeeze)
        inquiry.keep_misplaced()
        rows = even_rows(attempt.size, min(trial.replicas, max(attempt.size // 2, 1)))
        inquiry.attempt = trial.cut(attempt.axes, attempt.size, rows)
        replica_effects.undo_known_effects(inquiry)
    _mark_mixing(inquiry)
    return trial.samples_are_independent(inquiry.attempt) if inquiry.attempt.is_wrong else None


def _mark_mixing(inquiry: Inquiry) -> None:
    if not inquiry.trial.whole.drew_random:
        departures.mark_mixed_reductions(inquiry.trial, inquiry.attempt)


def _may_be_miscut(inquiry: Inquiry, independent: bool | None) -> bool:
    attempt = inquiry.attempt
    target = inquiry.trial.lab.target
    if attempt.settled or (target.own_scatter and not target.takes_axes):
        return False
    if inquiry.declared or attempt.miscounted:
        return True
    has_plain_losses = attempt.fit[0] == 1 and all(o.is_scalar for o in attempt.measured if o.relation == "reduced")
    return not independent and not has_plain_losses


def _find_layout(inquiry: Inquiry) -> bool:
    """Look for a better cut than scatter's, and go on with it. True if there is one."""
    trial, before = inquiry.trial, inquiry.attempt
    layout = batch_axes.search(trial, before, inquiry.declared)
    cuts = batch_axes.wrong_cuts(trial, layout) if layout else []
    if layout is None or not (cuts or before.miscounted):
        return False
    _add_cuts(inquiry, cuts)
    if not any(cut.kind == "unsplit" for cut in cuts):  # tensors that scatter does not reach are not moved either
        inquiry.keep_misplaced()
    inquiry.layout, inquiry.attempt = layout, trial.cut(layout.axes, layout.size)
    if cuts and inquiry.attempt.run.crashed and layout.source == "guessed":
        inquiry.skip("the rest of forward", f"no way was found to split {cuts[0].path} that matches one device")
        inquiry.give_up()
    return True


def _add_cuts(inquiry: Inquiry, cuts: list[WrongCut]) -> None:
    spot = departures.fault_spot(inquiry.trial, inquiry.attempt)
    nodes = inquiry.trial.whole_trace().nodes
    for cut in cuts:
        uses = (node.spot for node in nodes if any(trees.is_within(source, cut.path) for source in node.sources))
        own = next(uses, spot) if cut.kind in ("unsplit", "packed") or not spot.location else spot
        inquiry.cuts.append(replace(cut, spot=own, source="declared" if cut.path in inquiry.declared else cut.source))


def _add_departures(inquiry: Inquiry, independent: bool | None) -> None:
    trial, attempt = inquiry.trial, inquiry.attempt
    wrong = [output for output in attempt.outputs if output.relation == "different"]
    only_values = wrong and all(output.axis is not None or output.whole in output.parts for output in wrong)
    if trial.whole.drew_random and only_values and independent is not False:
        shown = "; samples were found not to affect each other" if independent else ""
        inquiry.skip("the outputs' values", f"forward draws random numbers that cannot be matched across chunks{shown}")
        outputs = [replace(o, relation="unknown") if o in wrong else o for o in attempt.outputs]
        inquiry.attempt = replace(attempt, outputs=outputs)
        return
    inquiry.causes += departures.departures(trial, attempt, independent)
    inquiry.workaround = batch_axes.with_one_input_whole(trial, attempt)
    if not independent and inquiry.layout.source == "measured":
        inquiry.layout = replace(inquiry.layout, source="guessed")
