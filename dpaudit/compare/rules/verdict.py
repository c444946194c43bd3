"""Turns the evidence into a report: one finding for each cause, from the first check that shows it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dpaudit.compare.evidence import Evidence, GradientGap, MetricGap, Recurring
from dpaudit.compare.rules import advice, coverage, crashes, schedules
from dpaudit.compare.rules.causes import Causes, Check
from dpaudit.compare.rules.coverage import Decisions
from dpaudit.compare.rules.coverage import Ending as Ending
from dpaudit.compare.rules.messages import Messages, named
from dpaudit.core import merging, tolerances
from dpaudit.core.session import Session
from dpaudit.report.catalog import finding
from dpaudit.report.ignoring import Ignore
from dpaudit.report.records import Call, Finding, Mesh, Results, Step
from dpaudit.report.report import Report
from dpaudit.report.wording import count, short_place


def judge(audit: Results, evidence: Evidence, ending: Ending, ignore: Ignore) -> Report:
    """Return the report of the comparison. ``audit`` is what ``dpaudit run`` found in the recorded run."""
    if evidence.sharded_by_hand == "cut" and len(evidence.batch_sizes) == 1:
        # The ranks are one tensor-parallel group, which is meant to share its batches and its dropout masks.
        meant = ("duplicate-data", "shared-randomness")
        audit = replace(audit, findings=tuple(known for known in audit.findings if known.rule not in meant))
    causes = Causes(audit, has_replicas=evidence.replicas > 1)
    case = _Judge(causes, evidence, ending)
    measured = list(map(case.messages.by_variables, case.findings()))
    session = Session()
    session.ignore = ignore
    skips = tuple(skip for skip in audit.not_checked if not coverage.is_settled(skip, evidence))
    audit = replace(audit, calls=_with_cut_parameters(audit.calls, evidence))
    merging.merge(session, "audit", replace(audit, findings=(), ignored=tuple(causes.ignored), not_checked=skips))
    roots = [candidate for candidate in measured if candidate.rule == "missing-data" and causes.faults]
    session.record([*roots, *causes.findings, *measured])
    covered = coverage.record(evidence)
    session.note(*coverage.skips(covered, evidence, ending, case.decisions(session.report().findings)))
    report = session.report()
    return replace(
        report,
        compared=case.messages.summary(report),
        coverage=covered if case.devices > 1 else None,
        steps=case.curve(report.findings),
    )


def _with_cut_parameters(calls: Sequence[Call], evidence: Evidence) -> tuple[Call, ...]:
    """Return the calls, with the shards of each model that is cut by hand in its first. No rank knows their places."""
    tables = {evidence.variables[key]: table for key, table in evidence.cut_parameters.items() if table}
    mesh = Mesh(tuple(range(evidence.ranks)), (evidence.ranks,))
    return tuple(
        replace(call, parameters=table, mesh=mesh) if (table := tables.pop(call.model, None)) else call
        for call in calls
    )


class _Judge:
    """Decides which gaps are findings. Call ``findings`` first: ``decisions`` and ``curve`` depend on it."""

    def __init__(self, causes: Causes, evidence: Evidence, ending: Ending) -> None:
        self.causes, self.evidence, self.ending = causes, evidence, ending
        self.messages = Messages(evidence, ending.gpus)
        self.devices, self.many = self.messages.devices, self.messages.many
        self._settings_part_at: float = math.inf  # the step of a setting's gap that became a finding
        self._has_parted = False  # the runs are at different places in the data
        self._doubts: list[str] = []  # why a gap may be the reference's fault

    def findings(self) -> Iterator[Finding]:
        """Yield the findings, causes before their consequences: data, loading, state, gradients, updates, metrics."""
        evidence = self.evidence
        if evidence.crash and evidence.crash.spares_one_device:
            yield from self._unless_explained(crashes.only_on_several(evidence.crash, self.many), Check.CRASH)
        yield from self._samples()
        yield from self._load()
        if evidence.initial_weights and not (evidence.load or self.causes.has("wrapper-misuse")):
            yield from self._unless_explained(self.messages.initial_weights(evidence.initial_weights), Check.STATE)
        if evidence.shared_draws and not self.causes.has("shared-randomness"):
            yield self.messages.shared_draws(evidence.shared_draws)
        loaded = evidence.load.step if evidence.load else math.inf
        states = [self.messages.state(gap) for gap in evidence.states.values() if gap.first.step < loaded]
        yield from (candidate for candidate in states if not self._is_explained(candidate, Check.STATE))
        yield from self._gradients(min((gap.first.step for gap in evidence.states.values()), default=math.inf))
        yield from self._updates()
        yield from self._metrics()

    def _metrics(self) -> Iterator[Finding]:
        """Yield one finding for each line that computes wrong metrics, unless they follow from another gap."""
        evidence = self.evidence
        real_gaps = [gap.first for gap in evidence.gradients.values() if evidence.is_more_than_rounding(gap)]
        has_term = any(gap.origin.kind == "term" for gap in real_gaps)
        places: dict[object, list[Recurring[MetricGap]]] = {}
        for gap in evidence.metrics.gaps.values():
            place = gap.first.computed_at or gap.first.reported_at
            # Where ranks share their batches, a forward that differs in training differs in evaluation too.
            follows_loss = (gap.first.of_training or evidence.is_tensor_parallel) and real_gaps
            # A trainer's own evaluation loss has the misweighted term too.
            follows_term = has_term and place == evidence.stepped_at
            if (load := evidence.load) and gap.first.step >= load.step:
                if load.missing.many < load.missing.one_device:
                    self._doubts.append(f"one device loads fewer tensors at {short_place(load.location)}")
            elif not (follows_loss or follows_term):
                places.setdefault(place, []).append(gap)
        for gaps in places.values():
            candidate, first = self.messages.metric(gaps), gaps[0].first
            if not (self._is_in_doubt(first.values.ratio) or self._is_explained(candidate, Check.METRIC, first)):
                yield candidate

    def _is_explained(self, candidate: Finding, check: Check, gap: GradientGap | MetricGap | None = None) -> bool:
        """Return whether a fault that the audit found explains the candidate, which then becomes a note on it."""
        return self.causes.explain(self.messages.by_variables(candidate).message, check, gap)

    def _unless_explained(self, candidate: Finding, check: Check) -> Iterator[Finding]:
        if not self._is_explained(candidate, check):
            yield candidate

    def _is_in_doubt(self, factor: float | None) -> bool:
        """Return whether the reference itself may have caused this factor in a metric, and if so note the doubt.

        A script that was not told of its one process may divide by the world size that it knows.
        """
        believed = self.evidence.believed_ranks
        if (
            believed > 1
            and factor
            and any(
                math.isclose(factor, suspect, rel_tol=tolerances.DEVICE_COUNT_FACTOR)
                for suspect in (believed, 1 / believed)
            )
        ):
            self._doubts.append(f"the script assumes {believed} processes even when it runs as one")
            return True
        return False

    def _samples(self) -> Iterator[Finding]:
        if not (unread := self.evidence.unread) or self.causes.has("missing-data"):
            return
        if not (self.causes.has("duplicate-data") if unread.of_loader else self.ending.is_cut):
            yield self.messages.unread(unread)

    def _load(self) -> Iterator[Finding]:
        gap = self.evidence.load
        if (
            gap
            and gap.missing.many > gap.missing.one_device
            and not any(fault.location == gap.location for fault in self.causes.faults)
        ):
            yield finding(
                "wrapper-misuse" if gap.is_prefixed else "state-mismatch",
                f"this leaves {count(int(gap.missing.many), 'tensor')} unloaded on {self.many}, "
                f"and {gap.missing.one_device or 'none'} on one device",
                severity="error",
                location=gap.location,
                notes=["the keys differ by the wrapper's `module.`"] if gap.is_prefixed else [],
                help="save and load the state of the model itself, not the wrapper's, and leave strict=True",
            )

    def _gradients(self, first_state: float) -> Iterator[Finding]:
        """Yield a finding for each independent gap in the gradients.

        ``first_state`` is the step at which state first differs.
        """
        evidence = self.evidence
        gaps = [gap for gap in evidence.gradients.values() if evidence.is_more_than_rounding(gap)]
        reported: list[GradientGap] = []
        for gap in sorted(gaps, key=lambda gap: (gap.first.is_short, gap.first.step)):
            first = gap.first
            related = [other for other in reported if set(other.names) & set(first.names)]
            is_new_kind = all(other.factor and not first.factor and not first.is_short for other in related)
            if related and not (is_new_kind and first.origin.kind in ("values", "term")):
                continue
            reported.append(first)
            same = [other for other in gaps if set(other.first.names) & set(first.names)]
            if first.lead:
                candidate, self._has_parted = self.messages.skipped_batches(first), True
            elif first.rank_drift:
                candidate = self.messages.rank_drift(first, first.rank_drift)
            else:
                times, only_short = sum(other.times for other in same), all(other.first.is_short for other in same)
                candidate = self.messages.gradient(first, times, only_short)
            is_scale = first.factor is not None and not (
                first.others or first.is_short or self.causes.has("gradient-mismatch")
            )
            # State that differs is given the ranks' values at each step, but may have changed the loss before that.
            follows_state = first.step + 1 >= first_state and not math.isclose(
                *first.loss, rel_tol=tolerances.LOSS_OF_SAME_INPUTS
            )
            if is_scale or not (follows_state or self._is_explained(candidate, Check.GRADIENT, first)):
                yield candidate
            if first.scaled_term and not (first.is_short or first.lead):
                yield self.messages.scaled_term(first.scaled_term, first.step)

    def _updates(self) -> Iterator[Finding]:
        """Yield the findings on trained parameters, settings, updates and the number of steps."""
        evidence = self.evidence
        if gap := evidence.trained:
            sides = (gap.only_one, "one device"), (gap.only_many, self.many)
            yield finding(
                "update-mismatch",
                "; ".join(f"{named(names)}: trained on {side} only" for names, side in sides if names),
                location=gap.location,
                notes=[f"first at step {gap.step}"],
                help=advice.for_trained(evidence),
            )
        yield from self._settings()
        has_other_settings = self._settings_part_at < math.inf
        has_own_schedule = has_other_settings or schedules.fits_the_ranks(evidence)
        if evidence.short_schedule and not (has_own_schedule or self.ending.is_cut or evidence.outlasted):
            yield self.messages.short_schedule(evidence.short_schedule)
        for update in evidence.updates.values():
            first = update.first
            candidate = finding(
                "update-mismatch",
                f"equal gradients and settings move {named(first.names)} differently on {self.many} than on one device",
                path=first.names[0],
                location=first.location,
                notes=[
                    f"at step {first.step} the update has norm {self.messages.both(first.norms)}",
                    self.messages.recurrence(update.times),
                ],
                help=advice.for_update(evidence),
            )
            yield from self._unless_explained(candidate, Check.UPDATE)
        if evidence.outlasted and not (self.ending.is_cut or self.ending.failure or self._plans_otherwise):
            ended, other = (self.many, "one device") if evidence.outlasted == "one" else ("one device", self.many)
            candidate = finding(
                "update-mismatch",
                f"training ends after {count(evidence.steps, 'step')} on {ended}, but continues on {other}",
                location=evidence.stepped_at,
                help="count steps in global batches, and decide when to stop from metrics that all ranks share",
            )
            if not (evidence.metrics.gaps or self._has_parted) and not self._is_explained(candidate, Check.STEP_COUNT):
                yield candidate

    @property
    def _plans_otherwise(self) -> bool:
        """Whether the reference would take more steps, as a script does that reckons with one rank's batch size."""
        return self.evidence.enlarged and self.evidence.outlasted == "one" and not self.ending.is_cut

    def _settings(self) -> Iterator[Finding]:
        """Yield the finding for the first setting that differs by mistake, since one schedule may drive them all."""
        evidence, gaps = self.evidence, list(self.evidence.settings.values())
        if gaps and schedules.fits_the_ranks(evidence):
            yield self.messages.schedule_by_world_size(gaps[0].first)
            return
        factor = schedules.intended_factor(evidence)
        if factor and (rate := next((gap for gap in gaps if gap.first.name == "lr"), None)):
            gaps.remove(rate)
            if parting := schedules.parting(evidence, factor):
                gaps.insert(0, Recurring(parting))
            else:
                yield self.messages.scaled_rate(rate.first, factor)
        if not gaps:
            return
        steps = gaps[0].first.scheduler_steps
        is_stepped_for_each_rank = steps and steps.many == evidence.ranks * steps.one_device and evidence.ranks > 1
        if self._plans_otherwise:
            self._doubts.append("the script plans its schedule by the batch size of one rank")
        elif not (is_stepped_for_each_rank and schedules.differ_by_rounding(evidence, factor or 1)):
            self._settings_part_at = gaps[0].first.step
            yield self.messages.setting(gaps[0], factor)

    def curve(self, findings: Sequence[Finding]) -> tuple[Step, ...]:
        """Return the points of the report's curves. A step is marked as differing only if a finding accounts for it."""
        points = self.evidence.curve
        if not any(
            known.rule.endswith(("-mismatch", "-drift", "-data")) or self.causes.has_consequences for known in findings
        ):
            return tuple(replace(point, differs=False) for point in points)
        return tuple(replace(point, differs=point.differs or point.step >= self._settings_part_at) for point in points)

    def decisions(self, findings: Sequence[Finding]) -> Decisions:
        """Return what ``coverage.py`` has to know of these findings, and of the gaps that did not become one."""
        gaps = self.evidence.gradients.values()
        return Decisions(
            has_error=any(known.severity == "error" for known in findings),
            is_all_rounding=bool(gaps) and not any(map(self.evidence.is_more_than_rounding, gaps)),
            doubts=self._doubts,
        )
