"""Words each kind of gap as a finding. Does not import torch."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from dpaudit.compare.evidence import (
    Evidence,
    GradientGap,
    InitialWeightsGap,
    MetricGap,
    Origin,
    Pair,
    Recurring,
    SettingGap,
    SharedDraws,
    ShortSchedule,
    StateGap,
    TensorGap,
    UnreadSamples,
)
from dpaudit.compare.rules import advice
from dpaudit.core import tolerances
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Results
from dpaudit.report.wording import count, listing, short_place


class Messages:
    """Makes the finding for each kind of gap. ``many`` is the phrase for the recorded run, such as "2 ranks"."""

    def __init__(self, evidence: Evidence, gpus: int | None) -> None:
        self.evidence = evidence
        self.devices = evidence.ranks * evidence.replicas
        if evidence.ranks > 1:
            self.many = count(evidence.ranks, "rank")
        else:
            self.many = count(max(evidence.replicas, gpus or 1), "GPU")

    def by_variables(self, original: Finding) -> Finding:
        """Return the finding with the script's variables for the models' keys: ``teacher.weight`` for ``Net#2.weight``.

        The keys are the same in both runs, and the variables may not be.
        """

        def renamed(text: str) -> str:
            return re.sub(r"(?:^|(?<=`))[\w#]+(?=\.)", lambda key: self.evidence.variables.get(key[0], key[0]), text)

        path = original.path and renamed(original.path)
        return replace(
            original, message=renamed(original.message), notes=tuple(map(renamed, original.notes)), path=path
        )

    def unread(self, unread: UnreadSamples) -> Finding:
        """Return the finding for samples that no rank trains on."""
        if unread.of_loader:
            note = f"in a whole pass the ranks' loaders give {unread.total - unread.count} samples between them"
            fix = "shard the data once: in the dataset or in the sampler, and not in both"
        else:
            note = f"both read the same samples at first; the first that no rank reads belongs to step {unread.step}"
            fix = "let all ranks move through the data together: judge the end of a shard by the global position"
        message = f"{unread.count} of the {unread.total} samples that one device reads reach none of {self.many}"
        return finding("missing-data", message, location=unread.location, notes=[note], help=fix)

    def skipped_batches(self, gap: GradientGap) -> Finding:
        """Return the finding for ranks that are at another place in the data, as after a wrong resume."""
        where = "further in" if gap.lead > 0 else "less far in"
        return finding(
            "missing-data" if gap.lead > 0 else "duplicate-data",
            f"at step {gap.step} the run on {self.many} is {where} the data than one device",
            location=gap.origin.location,
            notes=[f"the number of batches that the script skips, as when it resumes, differs by {abs(gap.lead)}"],
            help="count the batches to skip in global batches: samples / (batch size * world size)",
        )

    def shared_draws(self, draws: SharedDraws) -> Finding:
        """Return the finding for ranks that draw the same random numbers."""
        return finding(
            "shared-randomness",
            f"all {self.many} draw the same random numbers from {draws.generator} for their samples",
            location=draws.seeded_at,
            notes=[f"at step {draws.step} they draw the same, and one device draws more for the global batch"],
            help="add the rank to the seed",
        )

    def initial_weights(self, gap: InitialWeightsGap) -> Finding:
        """Return the finding for weights that start otherwise."""
        if gap.is_repeated:
            return finding(
                "state-mismatch",
                f"every rank's part of `{gap.names[0]}` starts with the same values",
                path=gap.names[0],
                location=gap.location,
                notes=[f"also {named(gap.names[1:])}" if gap.names[1:] else ""],
                help="draw the whole weight and keep this rank's slice, or seed the draw of each part by the rank",
            )
        return finding(
            "state-mismatch",
            f"`{gap.names[0]}` does not start as it does on one device",
            path=gap.names[0],
            location=gap.location,
            notes=[
                f"its norm is {self.both(gap.norms)}, and other random numbers do not explain the difference",
                f"also {named(gap.names[1:])}" if gap.names[1:] else "",
            ],
            help="set starting values before the model is wrapped, and from all the data, not one rank's share",
        )

    def rank_drift(self, gradient: GradientGap, gap: TensorGap) -> Finding:
        """Return the finding for a gradient that differs because the ranks' weights do."""
        is_trained = gap.names[0] in (*gradient.names, *gradient.others)
        return finding(
            "rank-drift" if is_trained else "state-mismatch",
            f"at step {gap.step} the ranks compute with different values of {named(gap.names)}",
            path=gap.names[0],
            location=gap.location,
            notes=[
                f"`{gap.names[0]}` has norm {gap.norms.many:.6g} on rank 0 and {gap.norms.one_device:.6g} on another",
                f"so the gradient is not one device's; the mean loss is {self.both(gradient.loss)}",
            ],
            help="broadcast them from rank 0 at the start, and change them alike on every rank",
        )

    def state(self, gap: Recurring[StateGap]) -> Finding:
        """Return the finding for a buffer or weight that is changed otherwise outside the optimizer."""
        first = gap.first
        others = f"also {named(first.names[1:])}" if first.names[1:] else ""
        extent = f"its norm is {self.both(first.norms)}"
        if first.outliers:
            extent = f"it differs in {first.outliers} of {count(first.size, 'element')}; {extent}"
        return finding(
            "state-mismatch",
            f"`{first.names[0]}` is not what one device has, from step {first.step} on",
            path=first.names[0],
            location=first.location,
            notes=[extent, others, self.recurrence(gap.times)],
            help=advice.for_state(self.evidence),
        )

    def gradient(self, gap: GradientGap, times: int, only_short: bool) -> Finding:
        """Return the finding for a gradient that differs in ``times`` steps, perhaps only on short batches."""
        where = f"only in {named(gap.names, gap.others)}" if gap.others else "for every parameter"
        if gap.factor is None:
            message = f"the gradient on {self.many} is not one device's"
            if gap.others:
                message += f", {where}"
        else:
            message = f"the gradient on {self.many} is {gap.factor:.3f} times one device's {where}"
            message += self._in_terms_of_devices(gap.factor)
        if only_short:
            message += ", only on the short last batch"
        distance = f"; they are {gap.gap:.1%} apart" if gap.gap < 10 else ""  # or else the norms say it all
        is_loss_equal = math.isclose(*gap.loss, rel_tol=1e-3)
        return finding(
            "gradient-mismatch",
            message,
            severity="warning" if only_short else None,
            path=gap.names[0],
            location=gap.origin.location,
            notes=[
                f"at step {gap.step}, on the same samples and from the same weights, the gradient of `{gap.names[0]}` "
                f"has norm {self.both(gap.norms)}{distance}",
                f"the loss is the same, {gap.loss.one_device:.6g}"
                if is_loss_equal
                else f"the mean loss is {self.both(gap.loss)}",
                f"the ranks have {listing(gap.sizes)} samples" if len(set(gap.sizes)) > 1 else "",
                advice.about_line(gap.origin),
                "the global batch has more padding than a rank's, which changes a result that does not mask all of it; "
                "pad to a fixed size to rule that out"
                if gap.is_padded and gap.factor is None and gap.origin.kind == "values" and not gap.origin.is_statistic
                else "",
                "rounding can hide so small a difference, so it was measured with half precision computed in float32"
                if gap.widened_steps
                else "",
                self.recurrence(times, gap.widened_steps),
            ],
            help=advice.for_gradient(gap, self.evidence, only_short),
        )

    def scaled_term(self, term: Origin, step: int) -> Finding:
        """Return the finding for a term of the loss that is off by the world size, beside another fault."""
        factor = term.ratio or 1.0
        return finding(
            "gradient-mismatch",
            f"the samples of this term count {factor:.3f} times as much on {self.many} as on one device"
            + self._in_terms_of_devices(factor),
            location=term.location,
            notes=[f"measured at step {step}; this holds whatever else makes the gradient differ"],
            help="DDP averages the ranks' gradients: make the term a mean over this rank's samples, or multiply it by "
            "the world size if it is a sum or is divided by the count of all ranks"
            if factor < 1
            else "DDP averages the ranks' gradients: do not multiply a mean by the world size",
        )

    def _in_terms_of_devices(self, factor: float) -> str:
        """Return a clause such as ", which is world size", or "" for any other factor."""
        size = "world size" if self.evidence.ranks > 1 else "the number of GPUs"
        devices = self.devices
        if self.evidence.is_tensor_parallel and len(self.evidence.batch_sizes) > 1:
            size, devices = "the number of data-parallel ranks", len(self.evidence.batch_sizes)
        names = {devices: size, 1 / devices: f"1/{size.removeprefix('the ')}"}
        return next(
            (
                f", which is {name}"
                for value, name in names.items()
                if math.isclose(factor, value, rel_tol=tolerances.DEVICE_COUNT_FACTOR)
            ),
            "",
        )

    def scaled_rate(self, gap: SettingGap, factor: float) -> Finding:
        """Return the info on a learning rate that seems to be scaled on purpose."""
        return finding(
            "update-mismatch",
            f"the learning rate is {factor:.3g} times one device's, as if scaled on purpose",
            severity="info",
            path="lr",
            location=gap.location,
            notes=[f"at step {gap.step} it is {self.both(gap.values)}; the updates were compared at the first rate"],
        )

    def short_schedule(self, schedule: ShortSchedule) -> Finding:
        """Return the finding for a schedule that training leaves at 1/N of its length."""
        return finding(
            "update-mismatch",
            f"on {self.many} training ends after {schedule.steps} of the schedule's {schedule.planned} steps",
            severity="warning",
            path="lr",
            location=schedule.location,
            notes=[
                f"the learning rate ends at {schedule.last_rate:.3g}, and not at {schedule.planned_rate:.3g}",
                "the schedule has a step for each batch of the whole dataset, but each rank reads only its shard",
            ],
            help=advice.for_schedule(self.evidence, has_other_pace=False),
        )

    def schedule_by_world_size(self, gap: SettingGap) -> Finding:
        """Return the info on a schedule that fits the ranks' steps, and is too long for the reference's."""
        return finding(
            "update-mismatch",
            f"the schedule is sized by the world size, and fits the training on {self.many}",
            severity="info",
            path=gap.name,
            location=gap.location,
            notes=["one device plans for a rank's batch size, so the updates were compared at the ranks' rates"],
        )

    def setting(self, gap: Recurring[SettingGap], factor: float | None) -> Finding:
        """Return the finding for a setting that differs. The learning rate seems to be scaled by ``factor``, if any."""
        first, steps = gap.first, gap.first.scheduler_steps
        name = "the learning rate" if first.name == "lr" else f"the optimizer's `{first.name}`"
        has_other_pace = steps is not None and steps.many != steps.one_device
        return finding(
            "update-mismatch",
            f"at step {first.step} {name} is {self.both(first.values)}",
            path=first.name,
            location=first.location,
            notes=[
                f"by then the scheduler has been stepped {self.both(steps, 'times ')}"
                if steps and has_other_pace
                else "",
                f"the rate is scaled by {factor:.3g} as if on purpose, but the schedules differ by more than that"
                if factor and first.name == "lr"
                else "",
                self.recurrence(gap.times),
            ],
            help=advice.for_schedule(self.evidence, has_other_pace),
        )

    def metric(self, gaps: Sequence[Recurring[MetricGap]]) -> Finding:
        """Return one finding for the wrong metrics of one line."""
        first = gaps[0].first
        samples, place = first.samples, first.computed_at or first.reported_at
        factor = first.values.ratio
        others = list(dict.fromkeys(gap.first.label for gap in gaps))[1:]
        name = f"`{first.label}`" if first.label else "a reported figure"
        return finding(
            "metric-mismatch",
            f"{name} covers only rank {first.rank}'s share of the samples"
            if first.is_tie
            else f"{name} is {self.both(first.values)}",
            path=first.label,
            location=place,
            notes=[
                f"reported at {short_place(first.reported_at)}, "
                f"after {count(first.step - 1, 'step')} with the same weights",
                f"rank {first.rank} evaluated {samples.many} of the {samples.one_device} samples"
                if 0 < samples.many < samples.one_device
                else "",
                f"no collective went into it; it is {self.both(first.values)} only because the shares score alike here"
                if first.is_tie
                else "",
                f"that is {factor:.3f} times as much{terms}"
                if factor and not first.is_tie and (terms := self._in_terms_of_devices(factor))
                else "",
                f"also {listing(f'`{label}`' for label in others)}" if others else "",
            ],
            help=advice.for_metric(first, self.evidence),
        )

    def both(self, values: Pair, unit: str = "") -> str:
        """Return a phrase with the value in each run."""
        return f"{values.many:.6g} {unit}on {self.many} and {values.one_device:.6g} {unit}on one device"

    def recurrence(self, times: int, steps: int = 0) -> str:
        """Return a note on how often a gap came in so many steps, by default all, or "" if it came once."""
        steps = steps or self.evidence.steps
        return f"this is so in {min(times, steps)} of {count(steps, 'step')}" if times > 1 else ""

    def summary(self, report: Results) -> str:
        """Return the line under the verdict, which says what was compared."""
        evidence = self.evidence
        if self.devices == 1 or not (evidence.steps or evidence.metrics.compared):
            return ""
        steps = evidence.equal_steps if report.ok else evidence.steps
        parts = [count(steps, "step"), count(len(evidence.parameters), "parameter")] if evidence.steps else []
        parts += [count(len(evidence.metrics.compared), "reported figure")] if evidence.metrics.compared else []
        if not report.ok:
            return f"compared {listing(parts)} on {self.many} with one device's"
        closeness = f", to {evidence.largest_equal_gap:.0e}".replace("e-0", "e-") if evidence.largest_equal_gap else ""
        return f"{listing(parts)} on {self.many} equal one device's{closeness}"


def named(names: Sequence[str], others: Sequence[str] = ()) -> str:
    """Return the names as a list, or as ``head.*`` where that covers all of them and none of the others."""
    prefix = ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names]))  # noqa: RUF071
    if len(names) > 1 and prefix and others and not any(other.startswith(f"{prefix}.") for other in others):
        return f"`{prefix}.*`"
    return listing((f"`{name}`" for name in names), 4)
