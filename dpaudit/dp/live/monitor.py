"""Decides when to audit a model's calls while it trains.

Each kind of call is compared with one device at first and now and then. All other calls are only counted.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dpaudit.core import frames, guard
from dpaudit.core.batch import Batch
from dpaudit.core.options import LogMode
from dpaudit.core.session import Session
from dpaudit.dp import structure, wrappers
from dpaudit.dp.audit import COMPARISON, FailsOnOneDevice, audit_call, blank_call
from dpaudit.dp.declared_axes import declared_axes
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.live import call_kinds, call_log, last_batch, misuse, real_call, shapes
from dpaudit.dp.live.audited_call import AuditedCall, CallKind
from dpaudit.dp.live.call_errors import CallErrors, evident_cause
from dpaudit.dp.live.gathered_losses import GatheredLosses
from dpaudit.dp.live.rechecks import Rechecks
from dpaudit.dp.live.saved_attributes import SavedAttributes
from dpaudit.dp.rules import diagnosis, raised
from dpaudit.ops.op_checks import checking_ops
from dpaudit.report import wording
from dpaudit.report.records import Call, Finding, Location, NotChecked
from dpaudit.report.report import AuditError, AuditWarning
from dpaudit.virtual.machine import REFUSAL, active

__tracebackhide__ = True

MAX_COMPARISONS = 16  # kinds of call to one model, and as many different errors
MAX_LISTED_SHAPES = 32  # further shapes are counted with the first call of their kind
_MAX_KINDS, _MAX_SIGNATURES = 256, 1024
SHAPES_ONLY = NotChecked(COMPARISON, "deep=False leaves only the shape checks")


@dataclass(frozen=True)
class Settings:
    """The options of a monitor. Most are those of ``dpaudit.wrap``."""

    replicas: int | None = None
    dim: int | None = None
    batch_dims: Any = None
    deep: bool = True
    check_ops: bool = False
    log: LogMode | None = None
    last_batches: last_batch.LastBatches | None = None  # if the run may be stopped before they come
    is_new_branch: Callable[[], bool] | None = None  # whether forward is known to take one now


class _ThreadState(threading.local):
    inside: tuple["Monitor", ...] = ()


_this_thread = _ThreadState()


class Monitor:
    """Audits the calls of one model. It holds no reference to the model."""

    def __init__(self, session: Session, settings: Settings, use: misuse.WrapperUse) -> None:
        self.session, self._use = session, use
        self._losses = GatheredLosses(session, use.lifetime)
        self._saved_attributes = SavedAttributes(session, use.lifetime)
        self._log = call_log.CallLog()
        self._may_rerun = True  # until a comparison leaves a trace
        self._has_returned = False
        self._lines: dict[object, Location | None] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Take new settings, under which every kind of call is new again."""
        self.settings = settings
        self._signatures: dict[object, tuple[CallKind, object]] = {}
        self._kinds: dict[object, CallKind] = {}
        self._listed: dict[object, object] = {}
        self._errors = CallErrors(self.session, MAX_COMPARISONS)
        self._usual_sizes: dict[object, int] = {}  # for each mode, as evaluation has a batch size of its own
        self._streak: tuple[CallKind | None, int] = None, 0

    @property
    def is_running(self) -> bool:
        """Whether this thread is inside one of its calls."""
        return self in _this_thread.inside

    def call(self, run: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the call as it would have run, audit it, and return its output."""
        outer = _this_thread.inside
        if self in outer or torch.jit.is_tracing():
            return run(*args, **kwargs)
        _this_thread.inside = (*outer, self)
        try:
            self._saved_attributes.call_begins()
            with checking_ops(self.session, model=model) if self.settings.check_ops else nullcontext():
                return self._run_and_audit(run, model, Batch(args, kwargs))
        finally:
            _this_thread.inside = outer
            self._saved_attributes.call_ends()

    def _run_and_audit(self, run: Callable[..., Any], model: nn.Module, batch: Batch) -> Any:
        """Run the call between ``_before`` and ``_after``. A failure of the audit itself never reaches the script."""
        session, audited, known, logged = self.session, None, None, None
        try:
            known, audited = self._before(model, batch)
            if request := self._log.request(self.settings.log, audited):
                logged = self._log.with_inputs(request, *self._begin(model, batch), batch)
        except Exception as error:
            session.note(guard.failure("a call", error))
        observed = real_call.ObservedCall(
            bool(audited or logged), self._around_replica if self.settings.check_ops else None
        )
        try:
            output = real_call.observed(observed, run, *batch)
        except (AuditError, AuditWarning):  # from another monitor of the same call
            raise
        except Exception as error:
            with session.guarded("a call that raised"):
                if known:
                    audited = audited or self._audited_call(model, batch, *known)
                    self._explain(audited, observed, error)
                    if logged:
                        call_log.write(logged, known[0], observed, structure.MISSING, error)
            if audited and audited.new and session.on_finding == "warn":
                with suppress(AuditWarning):  # made an error by the user's filter, it must not replace this one
                    session.announce(audited.new)
            raise
        try:
            if known:
                audited = self._after(audited, known, model, batch, observed, output)
                if logged:
                    call_log.write(logged, known[0], observed, output, None)
        except Exception as error:
            session.note(guard.failure("a call", error))
        if audited or not known:
            session.announce(audited.new if audited else [])
        session.call_done()
        return output

    def _before(self, model: nn.Module, batch: Batch) -> tuple[tuple[CallKind, object], AuditedCall | None]:
        """Compare the call if that is due, before forward changes the model.

        Returns its kind and report entry, and a record of the call if it gets more than counting.
        """
        args, kwargs = batch
        autocast = torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu")
        modes = type(model), getattr(model, "training", False), torch.is_grad_enabled(), autocast
        signature = modes, call_kinds.signature(args), call_kinds.signature(kwargs) if kwargs else None
        audited, module = None, model
        if isinstance(model, nn.DataParallel):
            module = model.module
            self._use.called(module)
        if (known := self._signatures.get(signature)) is None:
            audited = self._first_of_its_shape(model, batch, modes, signature)
            known = audited.kind, audited.entry
        if (rechecks := known[0].rechecks) and self._may_rerun:
            skipped = rechecks.skipped
            if rechecks.is_due(module, args, kwargs) or (self.settings.is_new_branch and self.settings.is_new_branch()):
                audited = audited or self._audited_call(model, batch, *known)
                with rechecks.comparing():
                    self._compare(audited)
            if rechecks.skipped != skipped:
                what = f"every value of {rechecks.skipped} in {self.session.model_name(module)}"
                self.session.skip(what, "it changes often, so calls are compared only now and then")
        return known, audited

    def _after(
        self,
        audited: AuditedCall | None,
        known: tuple[CallKind, object],
        model: nn.Module,
        batch: Batch,
        observed: real_call.ObservedCall,
        output: Any,
    ) -> AuditedCall | None:
        """List or count a call that returned, and follow its losses. Returns its record, if it has or needs one."""
        kind, entry = known
        if kind.extra_comparisons_left and (
            _disagree(observed.outputs) or (kind.pending_losses and kind.pending_losses.has_left_zero(output))
        ):
            kind.extra_comparisons_left -= 1
            audited = audited or self._audited_call(model, batch, kind, entry)
            if kind.rechecks and audited.outcome is None:
                self._compare(audited)
        self._streak = kind, self._streak[1] + 1 if self._streak[0] is kind else 1
        overdue = self.session.record(kind.withheld) if self._streak[1] == last_batch.MAX_CALLS else []
        if new := overdue + self._use.assignments.settle():
            audited = audited or self._audited_call(model, batch, kind, entry)
            audited.new += new
        if audited is None:
            self.session.repeat_call(entry)
        else:
            self._conclude(audited, observed, output, None)
            if isinstance(audited.outcome, FailsOnOneDevice):
                advice = "let forward take the whole batch too, with sizes read from its inputs"
                reason = f"{audited.outcome}, though the call itself ran; {advice}"
                self.session.skip(f"{COMPARISON} for {audited.call.model}", reason, "inconclusive")
        if not self._has_returned:
            self._has_returned = True
            self.session.withdraw(raised.never_returned(self._begin(model, batch)[1].model))
        if kind.pending_losses and kind.pending_losses.outputs and torch.is_grad_enabled():
            self._losses.follow(kind.pending_losses, batch, output)
        return audited

    def _around_replica(self, replica: Any, index: int) -> Any:
        return checking_ops(self.session, model=replica, replica=index)

    def _begin(self, model: nn.Module, batch: Batch) -> tuple[wrappers.Target, Call]:
        """Return the call's target, and its record for the report with nothing measured yet."""
        is_parallel = isinstance(model, nn.DataParallel) and len(model.device_ids) > 1
        # A DataParallel that really splits is audited as it is.
        replicas, dim = (None, None) if is_parallel else (self.settings.replicas, self.settings.dim)
        target = replace(wrappers.target_of(model, replicas, dim), is_live=True)
        call = blank_call(target, self.session.model_name(target.module), batch)
        return target, replace(call, runner="virtual" if active() else "real") if is_parallel else call

    def _audited_call(self, model: nn.Module, batch: Batch, kind: CallKind, entry: object) -> AuditedCall:
        target, call = self._begin(model, batch)
        return AuditedCall(target, batch, call, kind, entry)

    def _first_of_its_shape(self, model: nn.Module, batch: Batch, modes: object, signature: object) -> AuditedCall:
        """Find or create the kind of a call with a new signature, and return the call's record."""
        target, call = self._begin(model, batch)
        is_short = (size := batch.size(target.dim)) < self._usual_sizes.setdefault(modes, size)
        key = modes, call_kinds.kind_of(batch, target.replicas, target.dim), is_short
        is_new = key not in self._kinds and len(self._kinds) < _MAX_KINDS
        is_listed = signature not in self._listed and (is_new or len(self._listed) < MAX_LISTED_SHAPES)
        if is_listed:
            self._listed[signature] = object()
        if is_new:
            self._kinds[key] = CallKind(self._listed[signature], self._rechecks_for_new_kind(call.model), is_short)
        kind = self._kinds.get(key) or next(iter(self._kinds.values()))
        if len(self._signatures) >= _MAX_SIGNATURES:
            self._signatures.clear()
        self._signatures[signature] = kind, self._listed.get(signature, kind.entry)
        return AuditedCall(target, batch, call, *self._signatures[signature], is_listed, has_new_shapes=True)

    def _rechecks_for_new_kind(self, name: str) -> Rechecks | None:
        """Return the schedule of comparisons for a new kind of call, or None if only its shapes are checked."""
        if not self.settings.deep:
            self.session.note(SHAPES_ONLY)
        elif len(self._kinds) >= MAX_COMPARISONS:
            reason = f"only shapes are checked after {MAX_COMPARISONS} kinds"
            self.session.skip(f"further kinds of call to {name}", reason)
        else:
            return Rechecks()
        return None

    def _compare(self, audited: AuditedCall) -> None:
        """Compare the call on emulated replicas with one device, and record the findings."""
        session, name = self.session, audited.call.model
        if not (self.settings.deep and self._may_rerun):
            return
        with session.guarded(f"{COMPARISON} for {name}"):
            declared = declared_axes(self.settings.batch_dims, audited.target, audited.batch)
            try:
                evidence = audited.outcome = audit_call(audited.target, name, audited.batch, declared)
            except FailsOnOneDevice as error:
                audited.outcome = FailsOnOneDevice(str(error))  # without the traceback, which holds the run's tensors
                return
            if evidence.unrestored:
                self._may_rerun = False
                reason = (
                    f"the audit could not put back {wording.listing(evidence.unrestored, 3)}, so it checks only shapes"
                )
                session.skip(f"further calls of {name}", reason)
            audited.kind.measured = evidence.call if evidence.compared else None
            # The checks on the call itself also know the replica.
            self._record(audited, replace(evidence, faults=()) if self.settings.check_ops else evidence)
            if (last := self.settings.last_batches) and self._may_rerun:
                foreseen = last.foresee(session, audited.target, audited.batch, declared, evidence)
                audited.new += session.record(map(self._with_location, foreseen))

    def _record(self, audited: AuditedCall, evidence: Evidence) -> None:
        """Turn evidence into findings, except for the losses and attributes that are judged by their later use."""
        if self.settings.deep:
            as_it_runs = replace(evidence, call=replace(evidence.call, runner=audited.call.runner))
            evidence, audited.kind.pending_losses = self._losses.take_over(as_it_runs)
            evidence = self._saved_attributes.take_over(evidence, audited.target.module)
        findings = diagnosis.findings(evidence, self.session.ignored)
        findings = list(map(self._with_location, findings))
        if audited.kind.is_short:
            reported = last_batch.worth_reporting(findings, self.session.report().findings)
            audited.kind.withheld, findings = (
                [finding for finding in findings if finding not in reported and finding.severity != "info"],
                reported,
            )
        audited.kind.findings = findings or audited.kind.findings
        audited.new += self.session.record(findings)
        self.session.note(*diagnosis.not_checked(evidence))

    def _with_location(self, finding: Finding) -> Finding:
        """Return the finding with a location.

        A fault of the call as a whole is shown, and can be accepted, at the first line whose call had it.
        """
        line = finding.location or self._lines.setdefault((finding.rule, finding.path), frames.here())
        return replace(finding, location=line)

    def _conclude(
        self, audited: AuditedCall, observed: real_call.ObservedCall, output: Any, error: Exception | None
    ) -> Evidence | None:
        """List or count the call. Returns what its shapes show, where they stand in for a comparison."""
        measured, evidence = audited.kind.measured, None
        if audited.is_listed or (measured is None and (observed.applied or output is structure.MISSING)):
            declared = declared_axes(self.settings.batch_dims, audited.target, audited.batch)
            evidence = shapes.observe(audited.target, audited.call, audited.batch, declared, observed, output, error)
            if measured is None:
                self._record(audited, evidence)
        if evidence and audited.is_listed:
            call = shapes.with_measurements(evidence.call, measured) if measured else evidence.call
            self.session.put_call(audited.entry, call)
            audited.kind.listed = call
        else:
            self.session.repeat_call(audited.entry)
        return None if measured else evidence

    def _explain(self, audited: AuditedCall, observed: real_call.ObservedCall, error: Exception) -> None:
        """Gather the evidence on a call that raised, and have the exception explained from it."""
        if hasattr(error, REFUSAL):  # the virtual GPUs have given the cause
            self._conclude(audited, observed, structure.MISSING, None)
            return
        if self._errors.needs_comparison(audited, error):
            self._compare(audited)
        cause = evident_cause(audited, observed, error)
        shape_evidence = self._conclude(audited, observed, structure.MISSING, None if cause else error)
        findings = self._errors.diagnose(audited, error, cause, shape_evidence)
        if not self._has_returned and not any(finding.severity == "error" for finding in findings):
            self.session.note(raised.never_returned(audited.call.model))
        misuse.add_notes(error, findings)


def _disagree(outputs: Any) -> bool:
    """Return whether the replicas' outputs differ in structure or dtype."""
    return outputs is not None and len({call_kinds.signature(output, shapes=False) for output in outputs}) > 1
