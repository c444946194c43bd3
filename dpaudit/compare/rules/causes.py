"""Decides whether a finding of the audit explains a measured gap, which then becomes a note on it. No torch.

The reference takes the ranks' values after each check. So a fault shows only in the checks that it touches directly:
a wrongly weighted loss changes the gradient, but not an update from equal gradients, nor a metric from equal weights.
"""

from dataclasses import replace
from enum import Enum, auto

from dpaudit.compare.evidence import GradientGap, MetricGap
from dpaudit.core import tolerances
from dpaudit.report.catalog import rule_named
from dpaudit.report.records import Finding, Results


class Check(Enum):
    """The part of the comparison in which a gap shows."""

    STATE = auto()
    GRADIENT = auto()
    UPDATE = auto()
    STEP_COUNT = auto()
    METRIC = auto()
    CRASH = auto()


_ALL = frozenset(Check)
_TRAINING = frozenset([Check.GRADIENT, Check.STEP_COUNT])
_NONE: frozenset[Check] = frozenset()

# The checks in which each rule's fault shows. A rule that is not listed changes forward, and so may show in all.
_SHOWS_IN = {
    "biased-mean": _TRAINING,
    "gradient-mismatch": _TRAINING,
    "unused-parameter": _TRAINING | {Check.UPDATE, Check.CRASH},
    "detached-gather": _TRAINING,
    "padded-eval": frozenset([Check.METRIC]),
    "missing-data": frozenset([Check.METRIC]),
    "metric-mismatch": frozenset([Check.METRIC]),
    "wrapper-misuse": frozenset([Check.METRIC, Check.CRASH]),
    **dict.fromkeys(["shared-file", "wrong-gpu", "nccl-refusal", "unsupported-on-cuda"], frozenset([Check.CRASH])),
    **dict.fromkeys(["duplicate-data", "stale-shuffle", "shared-randomness"], _NONE),
    **dict.fromkeys(["per-replica-norm", "idle-replica"], _NONE),
}


class Causes:
    """What the audit found in the recorded run.

    An ignored finding explains as much as any other. If it did not, its gap would come back as a finding of its own,
    and ignoring a warning would give an error.
    """

    def __init__(self, audit: Results, has_replicas: bool) -> None:
        self.findings, self.ignored = list(audit.findings), list(audit.ignored)
        self.has_consequences = False  # a gap has become a note on a finding that is not ignored
        self._has_replicas = has_replicas

    @property
    def faults(self) -> list[Finding]:
        """The errors and warnings, ignored or not."""
        return [finding for finding in (*self.findings, *self.ignored) if finding.severity != "info"]

    def has(self, rule: str) -> bool:
        """Return whether the audit has an error or a warning of this rule."""
        return any(fault.rule == rule for fault in self.faults)

    def may_explain(self, check: Check) -> bool:
        """Return whether one of the faults shows in this check."""
        return any(self._shows_in(fault, check, None) for fault in self.faults)

    def explain(self, message: str, check: Check, gap: GradientGap | MetricGap | None = None) -> bool:
        """Return whether a fault explains a gap in this check. If so, the gap's message becomes a note on it."""
        for findings in (self.findings, self.ignored):
            for position, cause in enumerate(findings):
                if cause.severity != "info" and self._shows_in(cause, check, gap):
                    findings[position] = replace(cause, notes=(*cause.notes, f"measured: {message}"))
                    self.has_consequences |= findings is self.findings
                    return True
        return False

    def _shows_in(self, cause: Finding, check: Check, gap: GradientGap | MetricGap | None) -> bool:
        checks = _SHOWS_IN.get(cause.rule, _ALL)
        if isinstance(gap, MetricGap):
            if gap.of_training:
                return Check.GRADIENT in checks
            if cause.rule == "padded-eval" and gap.padding:
                reach = gap.padding * tolerances.PADDING_OUTLIER * max(map(abs, gap.values))
                return not abs(gap.values.many - gap.values.one_device) > reach
            if self._has_replicas and rule_named(cause.rule).stage == "gather":
                return True  # DataParallel gathers an evaluation's loss in the same way
        if isinstance(gap, GradientGap) and cause.rule == "biased-mean" and not self._has_replicas:
            # Weighing the samples otherwise turns a gradient as backward runs. It neither scales nor edits it.
            return gap.factor is None and gap.origin.kind not in ("edit", "norm")
        return check in checks
