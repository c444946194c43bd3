"""Audits a model's calls while it trains. A kind of call is compared at first and now and then, else counted."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dpaudit.core import frames, guard
from dpaudit.core.batch import Batch
from dpaudit.core.session import Session, logger
from dpaudit.dp import structure, wrappers
from dpaudit.dp.audit import COMPARISON, FailsOnOneDevice, audit_call, blank_call
from dpaudit.dp.declared_axes import declared_axes
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.live import call_kinds, last_batch, misuse, real_call, shapes
from dpaudit.dp.live.audited_call import AuditedCall, CallKind
from dpaudit.dp.live.call_errors import CallErrors, evident_cause
from dpaudit.dp.live.gathered_losses import GatheredLosses
from dpaudit.dp.live.rechecks import Rechecks
from dpaudit.dp.live.saved_attributes import Stashes
from dpaudit.dp.rules import diagnosis, raised
from dpaudit.ops.op_checks import checking_ops
from dpaudit.report import wording
from dpaudit.report.records import Call, Finding, Location
from dpaudit.report.report import AuditError, AuditWarning
from dpaudit.report.terminal import heading
from dpaudit.virtual.machine import REFUSAL, active

__tracebackhide__ = True

MAX_COMPARISONS = 16  # kinds of call to one model, and as many different errors
MAX_LISTED_SHAPES = 32  # further shapes are counted with the first call of their kind
_MAX_KINDS, _MAX_SIGNATURES = 256, 1024


@dataclass(frozen=True)
class Settings:
    replicas: int | None = None
    dim: int | None = None
    batch_dims: Any = None
    deep: bool = True
    check_ops: bool = False
    last_batches: last_batch.LastBatches | None = None  # if the run may be stopped before they come


class _ThreadState(threading.local):
    inside: tuple["Monitor", ...] = ()


_this_thread = _ThreadState()


class Monitor:
    """It holds no reference to its model."""

    def __init__(self, session: Session, settings: Settings, use: misuse.WrapperUse) -> None:
        self.session, self._use = session, use
        self._losses = GatheredLosses(session, use.lifetime)
        self._stashes = Stashes(session, use.lifetime)
        self._may_rerun = True  # until a comparison leaves a trace
        self._has_returned = False
        self._lines: dict[object, Location | None] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Under new settings every kind of call is new again."""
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
        """Run the call as it would have run, and audit it."""
        outer = _this_thread.inside
        if self in outer or torch.jit.is_tracing():
            return run(*args, **kwargs)
        _this_thread.inside = (*outer, self)
        try:
            self._stashes.call_begins()
            with checking_ops(self.session, model=model) if self.settings.check_ops else nullcontext():
                return self._audited(run, model, Batch(args, kwargs))
        finally:
            _this_thread.inside = outer
            self._stashes.call_ends()

    def _audited(self, run: Callable[..., Any], model: nn.Module, batch: Batch) -> Any:
        session, visit, known = self.session, None, None
        try:
            known, visit = self._before(model, batch)
        except Exception as error:
            session.note(guard.failure("a call", error))
        seen = real_call.Seen(visit is not None, self._around_replica if self.settings.check_ops else None)
        try:
            output = real_call.observed(seen, run, *batch)
        except (AuditError, AuditWarning):  # from another monitor of the same call
            raise
        except Exception as error:
            with session.guarded("a call that raised"):
                if known:
                    visit = visit or self._visit(model, batch, *known)
                    self._explain(visit, seen, error)
            if visit and visit.new and session.on_finding == "warn":
                with suppress(AuditWarning):  # made an error by the user's filter, it must not replace this one
                    session.announce(visit.new)
            raise
        try:
            if known:
                visit = self._after(visit, known, model, batch, seen, output)
        except Exception as error:
            session.note(guard.failure("a call", error))
        if visit or not known:
            session.announce(visit.new if visit else [])
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("%s called with %s", type(model).__name__, batch.shapes())
        session.call_done()
        return output

    def _before(self, model: nn.Module, batch: Batch) -> tuple[tuple[CallKind, object], AuditedCall | None]:
        """The call's kind and its entry in the report. Any comparison comes first, as forward changes the model."""
        args, kwargs = batch
        autocast = torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu")
        modes = type(model), getattr(model, "training", False), torch.is_grad_enabled(), autocast
        signature = modes, call_kinds.signature(args), call_kinds.signature(kwargs) if kwargs else None
        visit, module = None, model
        if isinstance(model, nn.DataParallel):
            module = model.module
            self._use.called(module)
        if (known := self._signatures.get(signature)) is None:
            visit = self._first_of_its_shape(model, batch, modes, signature)
            known = visit.kind, visit.entry
        if (rechecks := known[0].rechecks) and self._may_rerun:
            skipped = rechecks.skipped
            if rechecks.is_due(module, args, kwargs):
                visit = visit or self._visit(model, batch, *known)
                with rechecks.comparing():
                    self._compare(visit)
            if rechecks.skipped != skipped:
                what = f"every value of {rechecks.skipped} in {self.session.model_name(module)}"
                self.session.skip(what, "it changes often, so calls are compared only now and then")
        return known, visit

    def _after(
        self,
        visit: AuditedCall | None,
        known: tuple[CallKind, object],
        model: nn.Module,
        batch: Batch,
        seen: real_call.Seen,
        output: Any,
    ) -> AuditedCall | None:
        kind, entry = known
        if kind.second_looks and (_disagree(seen.outputs) or (kind.awaited and kind.awaited.has_left_zero(output))):
            kind.second_looks -= 1
            visit = visit or self._visit(model, batch, kind, entry)
            if kind.rechecks and visit.outcome is None:
                self._compare(visit)
        self._streak = kind, self._streak[1] + 1 if self._streak[0] is kind else 1
        overdue = self.session.record(kind.withheld) if self._streak[1] == last_batch.MOST_CALLS else []
        if new := overdue + self._use.sets.settle():
            visit = visit or self._visit(model, batch, kind, entry)
            visit.new += new
        if visit is None:
            self.session.repeat_call(entry)
        else:
            self._conclude(visit, seen, output, None)
            if isinstance(visit.outcome, FailsOnOneDevice):
                advice = "let forward take the whole batch too, with sizes read from its inputs"
                reason = f"{visit.outcome}, though the call itself ran; {advice}"
                self.session.skip(f"{COMPARISON} for {visit.call.model}", reason, "inconclusive")
        if not self._has_returned:
            self._has_returned = True
            self.session.withdraw(raised.never_returned(self._begin(model, batch)[1].model))
        if kind.awaited and kind.awaited.outputs and torch.is_grad_enabled():
            self._losses.follow(kind.awaited, batch, output)
        return visit

    def _around_replica(self, replica: Any, index: int) -> Any:
        return checking_ops(self.session, model=replica, replica=index)

    def _begin(self, model: nn.Module, batch: Batch) -> tuple[wrappers.Target, Call]:
        is_parallel = isinstance(model, nn.DataParallel) and len(model.device_ids) > 1
        # A DataParallel that really splits is audited as it is.
        replicas, dim = (None, None) if is_parallel else (self.settings.replicas, self.settings.dim)
        target = wrappers.target_of(model, replicas, dim)
        call = blank_call(target, self.session.model_name(target.module), batch)
        return target, replace(call, runner="virtual" if active() else "real") if is_parallel else call

    def _visit(self, model: nn.Module, batch: Batch, kind: CallKind, entry: object) -> AuditedCall:
        target, call = self._begin(model, batch)
        return AuditedCall(target, batch, call, kind, entry)

    def _first_of_its_shape(self, model: nn.Module, batch: Batch, modes: object, signature: object) -> AuditedCall:
        target, call = self._begin(model, batch)
        is_short = (size := batch.size(target.dim)) < self._usual_sizes.setdefault(modes, size)
        key = modes, call_kinds.kind(batch, target.replicas, target.dim), is_short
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
        return AuditedCall(target, batch, call, *self._signatures[signature], is_listed)

    def _rechecks_for_new_kind(self, name: str) -> Rechecks | None:
        if not self.settings.deep:
            self.session.skip(COMPARISON, "deep=False leaves only the shape checks")
        elif len(self._kinds) >= MAX_COMPARISONS:
            reason = f"only shapes are checked after {MAX_COMPARISONS} kinds"
            self.session.skip(f"further kinds of call to {name}", reason)
        else:
            return Rechecks()
        return None

    def _compare(self, visit: AuditedCall) -> None:
        session, name = self.session, visit.call.model
        if not (self.settings.deep and self._may_rerun):
            return
        with session.guarded(f"{COMPARISON} for {name}"):
            declared = declared_axes(self.settings.batch_dims, visit.target, visit.batch)
            try:
                found = visit.outcome = audit_call(visit.target, name, visit.batch, declared)
            except FailsOnOneDevice as error:
                visit.outcome = FailsOnOneDevice(str(error))  # without the traceback, which holds the run's tensors
                return
            if found.unrestored:
                self._may_rerun = False
                reason = (
                    f"the audit could not put back {wording.listing(found.unrestored, 3)}, so it checks only shapes"
                )
                session.skip(f"further calls of {name}", reason)
            visit.kind.measured = found.call if found.compared else None
            # The checks on the call itself also know the replica.
            self._record(visit, replace(found, faults=()) if self.settings.check_ops else found)
            if (last := self.settings.last_batches) and self._may_rerun:
                foreseen = last.foresee(session, visit.target, visit.batch, declared, found)
                visit.new += session.record(map(self._with_a_line, foreseen))

    def _record(self, visit: AuditedCall, found: Evidence) -> None:
        if self.settings.deep:
            as_it_runs = replace(found, call=replace(found.call, runner=visit.call.runner))
            found, visit.kind.awaited = self._losses.take_over(as_it_runs)
            found = self._stashes.take_over(found, visit.target.module)
        findings = diagnosis.findings(found, self.session.ignored)
        findings = list(map(self._with_a_line, findings))
        if visit.kind.is_short:
            told = last_batch.worth_telling(findings, self.session.report().findings)
            visit.kind.withheld, findings = (
                [one for one in findings if one not in told and one.severity != "info"],
                told,
            )
        visit.kind.findings = findings or visit.kind.findings
        visit.new += self.session.record(findings)
        self.session.note(*diagnosis.not_checked(found))

    def _with_a_line(self, finding: Finding) -> Finding:
        """A fault of the call as a whole is shown, and can be accepted, at the first line whose call had it."""
        line = finding.location or self._lines.setdefault((finding.rule, finding.path), frames.here())
        return replace(finding, location=line)

    def _conclude(
        self, visit: AuditedCall, seen: real_call.Seen, output: Any, error: Exception | None
    ) -> Evidence | None:
        """List or count the call. Returns what its shapes show, where they stand in for a comparison."""
        measured, found = visit.kind.measured, None
        if visit.is_listed or (measured is None and (seen.applied or output is structure.MISSING)):
            declared = declared_axes(self.settings.batch_dims, visit.target, visit.batch)
            found = shapes.observe(visit.target, visit.call, visit.batch, declared, seen, output, error)
            if measured is None:
                self._record(visit, found)
        if found and visit.is_listed:
            call = shapes.with_measurements(found.call, measured) if measured else found.call
            self.session.put_call(visit.entry, call)
            logger.info(
                "%s: %s", heading(call), "; ".join(f"{r.path} -> {wording.chunks(r.chunks)}" for r in call.inputs)
            )
        else:
            self.session.repeat_call(visit.entry)
        return None if measured else found

    def _explain(self, visit: AuditedCall, seen: real_call.Seen, error: Exception) -> None:
        """Gather the evidence on a call that raised, and have the exception explained from it."""
        if hasattr(error, REFUSAL):  # the virtual GPUs have given the cause
            self._conclude(visit, seen, structure.MISSING, None)
            return
        if self._errors.needs_comparison(visit, error):
            self._compare(visit)
        cause = evident_cause(visit, seen, error)
        shape_evidence = self._conclude(visit, seen, structure.MISSING, None if cause else error)
        findings = self._errors.diagnose(visit, error, cause, shape_evidence)
        if not self._has_returned and not any(finding.severity == "error" for finding in findings):
            self.session.note(raised.never_returned(visit.call.model))
        misuse.add_notes(error, findings)


def _disagree(outputs: Any) -> bool:
    return outputs is not None and len({call_kinds.signature(output, shapes=False) for output in outputs}) > 1
