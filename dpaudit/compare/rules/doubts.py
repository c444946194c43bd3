"""Says where the comparison with one device cannot decide by itself. Does not import torch."""

import math
import shlex
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import replace

from dpaudit.compare.evidence import Constant, Evidence, GradientGap, MetricGap, Unequal
from dpaudit.compare.rules.coverage import Ending
from dpaudit.core import tolerances
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location, NotChecked
from dpaudit.report.wording import short_place


def has_failed(evidence: Evidence, ending: Ending) -> bool:
    """Return whether the reference could not follow ranks that did train."""
    is_unfinished = not ending.reference_finished and bool(ending.failure or not ending.is_cut)
    return ending.was_recorded and (is_unfinished or (ending.is_pipelined and evidence.is_split_by_hand))


def is_mostly_unequal(evidence: Evidence) -> bool:
    """Return whether more steps had unequal work than were found equal."""
    return any(reason is not Unequal.NOT_FINITE and evidence.is_mostly(reason) for reason in evidence.unequal)


def suspect_constant(evidence: Evidence) -> Constant | None:
    """Return a constant in the training that may be right for the ranks and wrong for the reference."""
    return evidence.constants.batch_size or evidence.constants.world_size


def doubted_gradients(evidence: Evidence) -> set[Hashable]:
    """Return the keys of the gradient gaps that such a constant may have caused."""

    def is_within_reach(gap: GradientGap) -> bool:
        most = max(evidence.ranks, evidence.believed_ranks) * (1 + tolerances.DEVICE_COUNT_FACTOR)
        return not (gap.rank_drift or gap.lead) and (gap.factor is None or 1 / most <= gap.factor <= most)

    gaps = evidence.gradients.items() if suspect_constant(evidence) else ()
    return {key for key, gap in gaps if is_within_reach(gap.first)}


def needs_reruns(evidence: Evidence, ending: Ending) -> bool:
    """Return whether to make the comparisons that change no shape."""
    return has_failed(evidence, ending) or is_mostly_unequal(evidence) or bool(doubted_gradients(evidence))


def may_follow_same_batch(evidence: Evidence, ending: Ending) -> bool:
    """Return whether the reference's trouble may have come from the global batch, so that one rank's is worth a try."""
    has_joined = evidence.enlarged or len(evidence.batch_sizes) > 1 or is_mostly_unequal(evidence)
    has_trouble = has_failed(evidence, ending) or is_mostly_unequal(evidence) or evidence.constants.batch_size
    return bool(has_joined and has_trouble) and not ending.is_pipelined


def without_doubted(evidence: Evidence) -> Evidence:
    """Return the evidence without the gaps that the reference's constants explain, and the losses that show those."""
    doubted, believed = doubted_gradients(evidence), evidence.believed_ranks
    metric_gaps = {
        key: gap
        for key, gap in evidence.metrics.gaps.items()
        if not (doubted and gap.first.of_training)
        and not (evidence.constants.in_metrics and _is_world_size(gap.first.values.ratio, believed))
    }
    gradients = {key: gap for key, gap in evidence.gradients.items() if key not in doubted}
    is_all_explained = doubted and not gradients
    return replace(
        evidence,
        gradients=gradients,
        curve=tuple(replace(point, differs=False) for point in evidence.curve) if is_all_explained else evidence.curve,
        metrics=replace(evidence.metrics, gaps=metric_gaps),
    )


def _is_world_size(factor: float | None, believed_ranks: int) -> bool:
    return math.isclose(factor or 0, believed_ranks, rel_tol=tolerances.DEVICE_COUNT_FACTOR)


def undecided_scale(evidence: Evidence, explanations: Sequence[Finding]) -> Iterator[NotChecked]:
    """Yield an entry if the gradients agree although both runs divide their loss by the fixed number of processes.

    That is what ``loss / world_size`` under DDP looks like. ``explanations`` are those that the user has not ignored.
    """
    division = evidence.constants.loss_divisor
    if (
        division
        and evidence.constants.is_loss_divisor_the_count is None
        and not doubted_gradients(evidence)
        and any(info.location == division.location for info in explanations)
    ):
        reason = (
            f"both runs divide the loss by {division.divisor:g}, which is also the script's fixed number of processes. "
            "If it stands for that number, remove the division, since DDP averages the gradients itself; "
            "if not, add # dpaudit: ignore[gradient-mismatch] to its line"
        )
        yield NotChecked("the scale of the gradient", reason, "inconclusive")


def unsettled_numbers(evidence: Evidence, ending: Ending, ignored: Container[Finding]) -> Iterator[NotChecked]:
    """Yield an entry for each line with a number that differs, and may or may not be a metric."""
    by_place: dict[Location | None, MetricGap] = {}
    for gap in evidence.metrics.unsettled:
        place = gap.computed_at or gap.reported_at
        if finding("metric-mismatch", "", path=gap.label, location=place) not in ignored:
            by_place.setdefault(gap.reported_at, gap)
    why = "the runs that measure whether it depends on the evaluation's outputs gave no answer"
    if ending.is_out_of_time:
        why = "the time ran out before it was measured whether it is a metric; give more with --time-budget SECONDS"
    for place, gap in by_place.items():
        option = shlex.quote(f"metric-mismatch:{gap.label}" if gap.label else "metric-mismatch")
        values = f"is {gap.values.many:.6g} on several devices and {gap.values.one_device:.6g} on one"
        doubt = f"works out from rank {gap.rank}'s share of the samples alone" if gap.is_tie else values
        reason = (
            f"it follows an evaluation, and {doubt}; {why}. "
            f"If it is a metric, compute it from the samples of all ranks; if not, add --ignore {option}"
        )
        what = f"`{gap.label}`" if gap.label else "the number"
        yield NotChecked(f"{what} at {short_place(place)}", reason, "inconclusive")


def divided_twice(evidence: Evidence) -> Iterator[Finding]:
    """Yield the finding for averaged gradients of a loss that is itself divided by the number of processes."""
    if (division := evidence.constants.loss_divisor) and evidence.constants.is_loss_divisor_the_count:
        yield finding(
            "gradient-mismatch",
            f"the gradient on {evidence.ranks} ranks is {1 / division.divisor:.3f} times one device's for every "
            "parameter, which is 1/world size",
            location=division.location,
            notes=[
                f"the gradients agree only if one device also divides by {division.divisor:g} here",
                "a run with that variable set to 1 has shown that it is the script's number of processes",
            ],
            help="DDP averages the gradients already: remove the division, or divide only a detached copy for the log",
        )


def both_explanations(evidence: Evidence) -> Iterator[Finding]:
    """Yield an info for each constant whose meaning decides whether the script is right."""
    constants, believed = evidence.constants, evidence.believed_ranks
    differs = bool(doubted_gradients(evidence))
    fixed_count = f"the script assumes {believed} processes even when it runs as one"
    check = "to check it, give one device the script's own option for that number with --one-device-args"
    if constants.batch_size and differs:
        yield finding(
            "gradient-mismatch",
            f"this divides a sum over the samples by {constants.batch_size.divisor:g}, also for the global batch",
            severity="info",
            location=constants.batch_size.location,
            notes=[
                "if that number grows with a rank's batch size, the loss is a mean and the script is right",
                f"if it does not, the loss is a sum, and on {evidence.ranks} ranks its gradient is {evidence.ranks} "
                "times too small",
            ],
            help="divide by the number of samples in the batch, such as len(inputs)",
        )
    division = constants.loss_divisor or constants.world_size
    if division and constants.is_loss_divisor_the_count is None and (differs or evidence.equal_steps):
        if_count, if_not = ("right", "wrong") if differs else ("wrong", "right")
        yield finding(
            "gradient-mismatch",
            f"this divides by {division.divisor:g} on one device too, since {fixed_count}",
            severity="info",
            location=division.location,
            notes=[
                f"if it stands for the number of processes, the gradient's scale is {if_count}; if not, it is {if_not}"
            ],
            help=check,
        )
    ratios = (gap.first.values.ratio for gap in evidence.metrics.gaps.values())
    if constants.in_metrics and any(_is_world_size(ratio, believed) for ratio in ratios):
        yield finding(
            "metric-mismatch",
            f"a metric is {believed} times one device's, where {fixed_count}",
            severity="info",
            location=constants.in_metrics.location,
            notes=["if this divides by the number of processes, the metric is right; if by something else, it is not"],
            help=check,
        )
