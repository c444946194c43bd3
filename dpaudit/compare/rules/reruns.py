"""Makes the report from all comparisons: those that change no shape decide what one device could not. No torch."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from dpaudit.compare.evidence import Evidence, GradientGap, MetricResults, Recurring, SettingGap
from dpaudit.compare.rerun_evidence import Reshuffle
from dpaudit.compare.rules import doubts, reshuffle, widened
from dpaudit.compare.rules.causes import Causes, Check
from dpaudit.compare.rules.coverage import COMPARISON, Ending
from dpaudit.compare.rules.messages import Messages
from dpaudit.compare.rules.reshuffle import ReshuffledStep
from dpaudit.compare.rules.verdict import judge
from dpaudit.core import tolerances
from dpaudit.report.ignoring import Ignore, Ignored
from dpaudit.report.records import Finding, NotChecked, Results, Step
from dpaudit.report.report import Report
from dpaudit.report.wording import count, listing, short_place

ONE_DEVICE, RESHUFFLE, SAME_BATCH, WIDENED = "one device", "reshuffle", "same batch", "one device in float32"
_OTHER_ARGUMENTS = "to compare those, give one device arguments of its own with --one-device-args"
_LET_IT_RUN = (
    "let the script run on one device, or give that its own option for the batch size or the process count with "
    "--one-device-args"
)


@dataclass(frozen=True)
class Reruns:
    """What the comparisons that change no shape have measured. They are empty if they were not made."""

    reshuffle: Reshuffle = field(default_factory=Reshuffle)
    same_batch: Evidence | None = None  # None also if its reference failed
    widened: Evidence | None = None  # of the repeat with half precision computed in float32


def judge_all(audit: Results, evidence: Evidence, ending: Ending, reruns: Reruns, ignore: Ignore, seed: int) -> Report:
    """Return the report, with the comparisons that were made and the seed in its record of coverage."""
    open_gradient = list(widened.skips(evidence, reruns.widened))
    evidence = widened.settled(evidence, reruns.widened)
    case = _Case(evidence, ending, reruns)
    causes = Causes(audit, has_replicas=case.replicas > 1)
    measured = [candidate for candidate, check in case.findings if not causes.explain(candidate.message, check)]
    explanations, ignored = list(case.explanations()), Ignored(ignore)
    open_scale = doubts.undecided_scale(evidence, [info for info in explanations if info not in ignored])
    settled_evidence, settled_ending = case.settled()
    is_explained = causes.may_explain(Check.METRIC)
    open_numbers = () if is_explained else doubts.unsettled_numbers(settled_evidence, ending, ignored)
    audit = replace(
        audit,
        findings=(*causes.findings, *measured, *doubts.divided_twice(evidence), *explanations),
        ignored=tuple(causes.ignored),
        not_checked=(*audit.not_checked, *case.skips(), *open_scale, *open_gradient, *open_numbers),
    )
    report = judge(audit, settled_evidence, settled_ending, ignore)
    if case.is_decided:
        report = replace(report, compared=case.summary(report))
    if (covered := report.coverage) is None:
        return report
    unseen = ["an evaluation"] if case.has_unseen_evaluation else []
    covered = replace(covered, comparisons=case.made, seed=seed, not_compared=(*covered.not_compared, *unseen))
    return replace(report, coverage=covered)


class _Case:
    """The three comparisons together."""

    def __init__(self, evidence: Evidence, ending: Ending, reruns: Reruns) -> None:
        self.evidence, self.ending, self.same_batch = evidence, ending, reruns.same_batch
        self.widened = reruns.widened
        self.has_failed = doubts.has_failed(evidence, ending)
        original = reruns.reshuffle.original
        self.ranks = max(evidence.ranks, len(original))
        self.replicas = max([evidence.replicas, *(rank.replicas for rank in original)])
        self.many = count(self.ranks, "rank") if self.ranks > 1 else count(self.replicas, "GPU")

        self.steps = reshuffle.steps_of(reruns.reshuffle) if self.ranks * self.replicas > 1 else []
        self.open_steps = [step for step in self.steps if step.is_open]
        self.findings = [*reshuffle.findings(self.steps, self.many), *self._same_batch_findings()]
        self.open_questions = list(self._open_questions())
        has_agreed = len(self.steps) > len(self.open_steps) or self._agreed_on_same_batch
        self.is_decided = bool(self.findings) or (has_agreed and not self.open_questions)

    @property
    def made(self) -> tuple[str, ...]:
        """The names of the comparisons that have compared something."""
        has_run = {
            ONE_DEVICE: self.evidence.steps or self.evidence.metrics.compared,
            RESHUFFLE: self.steps,
            SAME_BATCH: self.same_batch and self.same_batch.steps,
            WIDENED: self.widened and self.widened.steps,
        }
        return tuple(name for name in has_run if has_run[name])

    # The same batch.

    @property
    def _same_batch_gaps(self) -> list[Recurring[GradientGap]]:
        """The gradient gaps that neither a constant nor a kink explains."""
        if self.same_batch is None:
            return []
        gaps, steps = doubts.without_doubted(self.same_batch).gradients.values(), self.same_batch.steps
        return [gap for gap in gaps if not gap.first.is_slight or tolerances.is_recurring(gap.times, steps)]

    @property
    def _agreed_on_same_batch(self) -> int:
        """The number of steps that agree on the same batch, or would but for a constant."""
        if not (self.same_batch and self.same_batch.nonzero_steps):
            return 0
        explained = (self.same_batch.gradients[key].times for key in doubts.doubted_gradients(self.same_batch))
        return self.same_batch.equal_steps + sum(explained)

    def _same_batch_findings(self) -> Iterator[tuple[Finding, Check]]:
        """Yield a finding for a factor, or for another gradient of the same loss."""
        if self.same_batch and (gap := next((gap for gap in self._same_batch_gaps if _is_clear(gap.first)), None)):
            messages = Messages(self.same_batch, self.ending.gpus)
            candidate = messages.by_variables(messages.gradient(gap.first, gap.times, False))
            notes = [*candidate.notes, "all ranks were given rank 0's batch, and one device that batch"]
            if math.isclose(gap.first.factor or 0, self.ranks, rel_tol=tolerances.DEVICE_COUNT_FACTOR):
                notes.append("that is a fault if the loss is a mean over the samples, and right if it is their sum")
                candidate = replace(candidate, severity="warning")
            # A factor is not what the audit's findings on the weights of samples cause.
            yield replace(candidate, notes=tuple(notes)), Check.STATE if gap.first.factor else Check.GRADIENT

    # What stays open.

    def _open_questions(self) -> Iterator[str]:
        if 2 * len(self.open_steps) > len(self.steps):
            yield "a reshuffle changes the step, but that may come from the samples' places in the batch"
        if any(not _is_clear(gap.first) for gap in self._same_batch_gaps):
            yield "with one batch on all ranks the loss differs too, as it rightly does if it pools their samples"
        if self._possible_factor:
            yield self._possible_factor
        if self.steps and self.has_unseen_evaluation:
            yield "the script evaluates, and a reshuffle cannot see a wrong metric"

    @property
    def _has_compared_scale(self) -> bool:
        """Whether some step's gradient has the size of one device's, or would have but for a constant."""
        return bool(self.evidence.equal_steps or doubts.doubted_gradients(self.evidence) or self._agreed_on_same_batch)

    @property
    def _possible_factor(self) -> str:
        """The sentence on the lines that may scale the gradient unseen, or "" if there are none."""
        places = (short_place(line) for step in self.steps for rank in step.original for line in rank.scaled_at)
        if self._has_compared_scale or not (lines := listing(dict.fromkeys(places))):
            return ""
        return f"{lines} may bring in a factor of the world size, which a reshuffle cannot see"

    @property
    def has_unseen_evaluation(self) -> bool:
        """Whether the ranks evaluate, and no reference has got that far."""
        has_compared = self.same_batch or self.evidence.metrics.evaluations
        return self.has_failed and self.evidence.ranks_have_evaluated and not has_compared

    def explanations(self) -> Iterator[Finding]:
        """Yield both explanations of what only a constant's meaning can decide."""
        is_superseded = self.has_failed and self.same_batch
        yield from doubts.both_explanations(self.same_batch if is_superseded and self.same_batch else self.evidence)

    def skips(self) -> Iterator[NotChecked]:
        """Yield why one device did not decide, and what the other comparisons cannot see."""
        if not self.is_decided:
            reasons = self.open_questions
            if doubts.doubted_gradients(self.evidence):
                reasons = ["the gradients differ, but a constant in the script may be why", *reasons]
            if reasons:
                yield NotChecked(COMPARISON, f"{'; '.join(reasons)}; {_LET_IT_RUN}", "inconclusive")
            return
        if self.open_steps:
            reason = (
                f"it changes {count(len(self.open_steps), 'step')}, perhaps through the samples' places in the batch"
            )
            yield NotChecked("a part of the reshuffle", reason)
        is_scale_unseen = not (self._has_compared_scale or self.evidence.gradients or self._same_batch_gaps)
        if is_scale_unseen and self._possible_factor:  # another finding has decided, and the user may ignore it
            yield NotChecked("the gradient's scale", f"{self._possible_factor}; {_LET_IT_RUN}", "inconclusive")
        if cause := self._why_not_one_device():
            unseen = [
                "" if self.steps else "what depends on the division of the batch",
                "a summed loss",
                "a constant factor in the gradient" if is_scale_unseen else "",
                "a gather without a backward",
                "schedules" if self.has_failed else "",
                "metrics" if self.has_failed and not self.same_batch else "",
            ]
            *others, last = filter(None, unseen)
            reason = f"{cause}. The other comparisons cannot see {', '.join(others)} or {last}; {_OTHER_ARGUMENTS}"
            yield NotChecked("the global batch on one device", reason)

    def _why_not_one_device(self) -> str:
        """Return why the reference could not do the ranks' work, or "" if it could."""
        if self.has_failed:
            if self.evidence.is_split_by_hand:
                return "the pipeline's stages do not match the whole model by name"
            return (
                f"the script failed there: {self.ending.failure}" if self.ending.failure else "it called no model there"
            )
        return next(iter(self.evidence.unequal)).value if doubts.is_mostly_unequal(self.evidence) else ""

    # The evidence for the usual rules.

    def settled(self) -> tuple[Evidence, Ending]:
        """Return the evidence without the reference's own mistakes, and with what the other comparisons add."""
        evidence = doubts.without_doubted(self.evidence)
        if not self.is_decided:
            return evidence, self.ending
        same_batch = self.same_batch and doubts.without_doubted(self.same_batch)
        if self.has_failed and same_batch:
            evidence = replace(
                evidence,
                variables={**same_batch.variables, **evidence.variables},
                initial_weights=evidence.initial_weights or same_batch.initial_weights,
                load=evidence.load or same_batch.load,
                trained=evidence.trained or same_batch.trained,
                # The same batch is one rank's, so a schedule's length may rightly differ, but not its pace.
                settings=evidence.settings or _with_other_pace(same_batch),
                rates=same_batch.rates if not evidence.settings else evidence.rates,
                loose_length=max(evidence.loose_length, same_batch.loose_length),
                updates=evidence.updates or same_batch.updates,
                metrics=_of_evaluations(same_batch.metrics),
                checkpoints_saved=same_batch.checkpoints_saved,
                checkpoints_loaded=same_batch.checkpoints_loaded,
            )
        agreed = max(evidence.equal_steps, self._agreed_on_same_batch, len(self.steps) - len(self.open_steps))
        steps = max(agreed, len(self.steps), same_batch.steps if same_batch else 0)
        parameters = {name for step in self.steps for rank in step.original for name in rank.parameters}
        evidence = replace(
            evidence,
            ranks=self.ranks,
            replicas=self.replicas,
            steps=steps,
            equal_steps=agreed,
            nonzero_steps=max(len(self.steps), min(steps, (same_batch or evidence).nonzero_steps)),
            samples_per_step=max([evidence.samples_per_step, *(step.worst.samples for step in self.steps)]),
            parameters=(same_batch or evidence).parameters or frozenset(parameters),
            curve=same_batch.curve if same_batch else evidence.curve or tuple(map(_point, self.steps)),
            unequal={},
            is_split_by_hand=False,
            outlasted=None if self.has_failed else evidence.outlasted,
        )
        return evidence, replace(self.ending, failure="", reference_finished=True)

    def summary(self, report: Results) -> str:
        """Return the line under the verdict, which says what each comparison has shown."""
        if not report.ok:
            return f"compared {self.many} by {' and by '.join(self.made)}"
        parts = []
        if agreed := self._agreed_on_same_batch:
            parts.append(f"{count(agreed, 'step')} on {self.many} equal one device's on the same batch")
        elif not (self.has_failed or doubts.is_mostly_unequal(self.evidence)):
            parts.append(
                f"{count(self.evidence.steps, 'step')} on {self.many} equal one device's except for a constant"
            )
        if agreed := len(self.steps) - len(self.open_steps):
            parts.append(f"{count(agreed, 'step')} on {self.many} stay the same when each batch is divided another way")
        return "; ".join(parts)


def _is_clear(gap: GradientGap) -> bool:
    """Return whether a gap on the same batch cannot come from a loss that pools the ranks' samples."""
    return gap.factor is not None or math.isclose(*gap.loss, rel_tol=tolerances.LOSS_OF_SAME_INPUTS)


def _with_other_pace(evidence: Evidence) -> Mapping[Hashable, Recurring[SettingGap]]:
    """Return the gaps in the settings if the runs step their schedulers at another pace, and otherwise none."""
    counts = (steps[-1].scheduler_steps for steps in evidence.rates.values())
    return evidence.settings if any(pair and pair.many != pair.one_device for pair in counts) else {}


def _of_evaluations(metrics: MetricResults) -> MetricResults:
    """Return the results without the training's metrics, which count rank 0's samples once for each rank."""
    return replace(metrics, gaps={key: gap for key, gap in metrics.gaps.items() if not gap.first.of_training})


def _point(step: ReshuffledStep) -> Step:
    """Return a point of the report's curves, which have no run on one device to show."""
    ranks: Sequence[float] = [rank.loss for rank in step.original]
    return Step(step.number, (fmean(ranks), None), (step.original[0].gradient_norm, None), (None, None))
