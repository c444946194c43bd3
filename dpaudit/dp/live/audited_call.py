"""The records that a monitor keeps: one for each kind of call, and one for a call while it is audited."""

from dataclasses import dataclass, field

from dpaudit.core.batch import Batch
from dpaudit.dp import wrappers
from dpaudit.dp.audit import FailsOnOneDevice
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.live.gathered_losses import PendingLosses
from dpaudit.dp.live.rechecks import Rechecks
from dpaudit.report.records import Call, Finding


@dataclass
class CallKind:
    """What is known of all calls with the same ``call_kinds.kind_of``, modes and rough batch size."""

    entry: object  # the report's entry for its first call
    rechecks: Rechecks | None  # None if it is not compared
    is_short: bool  # it has fewer samples than the first call in its mode
    measured: Call | None = None  # the latest that was compared
    listed: Call | None = None  # the latest that the report lists
    findings: list[Finding] = field(default_factory=list)
    pending_losses: PendingLosses | None = None
    extra_comparisons_left: int = 2  # comparisons of later calls whose data shows what that of the first did not
    withheld: list[Finding] = field(default_factory=list)  # as long as it seems to be an epoch's short last batch


@dataclass
class AuditedCall:
    """One call that is listed, compared or explained. Most calls are only counted, and get no such record."""

    target: wrappers.Target
    batch: Batch
    call: Call
    kind: CallKind
    entry: object
    is_listed: bool = False
    has_new_shapes: bool = False
    outcome: Evidence | FailsOnOneDevice | None = None  # of comparing this very call
    new: list[Finding] = field(default_factory=list)  # those that are still to be announced
