"""Audits a model's calls while it trains. A kind of call is compared once; after that it is only counted."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from dpaudit.api.audit import declared_axes
from dpaudit.api.op_checks import checking_ops
from dpaudit.api.session import Session, logger
from dpaudit.core import guard, taps
from dpaudit.core.batch import Batch
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private.common import data_parallel_module
from dpaudit.dp import call_kinds, real_call, shapes, structure, wrappers
from dpaudit.dp.audit import COMPARISON, FailsOnOneDevice, audit_call, blank_call
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.rules import diagnosis
from dpaudit.report import wording
from dpaudit.report.records import Call, Finding
from dpaudit.report.terminal import finding_text, heading
from dpaudit.virtual.machine import active

__tracebackhide__ = True

MAX_COMPARISONS = 16  # for one model
MAX_LISTED_SHAPES = 32  # further shapes are counted with the first call of their kind
_MAX_KINDS, _MAX_SIGNATURES = 256, 1024


@dataclass(frozen=True)
class Settings:
    replicas: int | None = None
    dim: int | None = None
    batch_dims: Any = None
    deep: bool = True
    check_ops: bool = False


@dataclass
class _Kind:
    entry: object  # the report's entry for its first call
    measured: Call | None = None
    findings: list[Finding] = field(default_factory=list)
    surprised: bool = False  # a later call of this kind went wrong, and was looked into


@dataclass
class _Visit:
    """A call that gets more than counting."""

    target: wrappers.Target
    batch: Batch
    call: Call
    kind: _Kind
    entry: object
    is_listed: bool = False
    new: list[Finding] = field(default_factory=list)


class _ThreadState(threading.local):
    inside: tuple["Monitor", ...] = ()


_this_thread = _ThreadState()


class Monitor:
    """It holds no reference to its model."""

    def __init__(self, session: Session, settings: Settings) -> None:
        self.session = session
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Under new settings every kind of call is new again."""
        self.settings = settings
        self._signatures: dict[object, tuple[_Kind, object]] = {}
        self._kinds: dict[object, _Kind] = {}
        self._listed: dict[object, object] = {}
        self._comparisons = 0
        self._usual_size: int | None = None

    def call(self, run: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the call as it would have run, and audit it."""
        outer = _this_thread.inside
        if self in outer or torch.jit.is_tracing():
            return run(*args, **kwargs)
        _this_thread.inside = (*outer, self)
        try:
            with checking_ops(self.session, model=model) if self.settings.check_ops else nullcontext():
                return self._audited(run, model, args, kwargs)
        finally:
            _this_thread.inside = outer

    def _audited(self, run: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, visit, known = self.session, None, None
        try:
            modes = (
                type(model),
                model.training,
                torch.is_grad_enabled(),
                torch.is_autocast_enabled(),
                torch.is_autocast_enabled("cpu"),
            )
            signature = modes, call_kinds.signature(args), call_kinds.signature(kwargs) if kwargs else None
            if (known := self._signatures.get(signature)) is None:
                visit = self._first_of_its_shape(model, Batch(args, kwargs), modes, signature)
        except Exception as error:
            session.note(guard.failure("a call", error))
        seen = real_call.Seen(visit is not None, self._around_replica if self.settings.check_ops else None)
        try:
            output = real_call.observed(seen, run, args, kwargs)
        except Exception as error:
            with session.guarded("a call that raised"):
                self._explain(visit or self._revisit(model, Batch(args, kwargs), known), seen, error)
            raise
        if visit is not None or (known and not known[0].surprised and _disagree(seen.outputs)):
            with session.guarded("a call"):
                visit = self._conclude(visit or self._revisit(model, Batch(args, kwargs), known), seen, output, None)
            session.announce(visit.new if visit else [])
        elif known:
            session.repeat_call(known[1])
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("%s called with %s", type(model).__name__, Batch(args, kwargs).shapes())
        session.call_done()
        return output

    def _around_replica(self, replica: Any, index: int) -> Any:
        return checking_ops(self.session, model=replica, replica=index)

    def _begin(self, model: nn.Module, batch: Batch) -> tuple[wrappers.Target, Call]:
        is_parallel = isinstance(model, nn.DataParallel) and len(model.device_ids) > 1
        # A DataParallel that really splits is audited as it is.
        replicas, dim = (None, None) if is_parallel else (self.settings.replicas, self.settings.dim)
        target = wrappers.target_of(model, replicas, dim)
        call = blank_call(target, self.session.model_name(target.module), batch)
        return target, replace(call, runner="virtual" if active() else "real") if is_parallel else call

    def _first_of_its_shape(self, model: nn.Module, batch: Batch, modes: object, signature: object) -> _Visit:
        target, call = self._begin(model, batch)
        if self._usual_size is None:
            self._usual_size = batch.size(target.dim)
        key = modes, call_kinds.kind(batch, target.replicas, target.dim, self._usual_size)
        is_new = key not in self._kinds and len(self._kinds) < _MAX_KINDS
        is_listed = signature not in self._listed and (is_new or len(self._listed) < MAX_LISTED_SHAPES)
        if is_listed:
            self._listed[signature] = object()
        if is_new:
            self._kinds[key] = _Kind(self._listed[signature])
        kind = self._kinds.get(key) or next(iter(self._kinds.values()))
        if len(self._signatures) >= _MAX_SIGNATURES:
            self._signatures.clear()
        self._signatures[signature] = kind, self._listed.get(signature, kind.entry)
        visit = _Visit(target, batch, call, *self._signatures[signature], is_listed)
        if is_new:
            self._compare(visit)
        return visit

    def _revisit(self, model: nn.Module, batch: Batch, known: tuple[_Kind, object] | None) -> _Visit | None:
        """A call of a known kind can still go wrong through its data."""
        if known is None:
            return None
        target, call = self._begin(model, batch)
        visit = _Visit(target, batch, call, *known)
        if not visit.kind.surprised and call.runner != "emulated":
            visit.kind.surprised = True
            self._compare(visit)
        return visit

    def _compare(self, visit: _Visit) -> None:
        session, name = self.session, visit.call.model
        if not self.settings.deep:
            session.skip(COMPARISON, "deep=False leaves only the shape checks")
        elif self._comparisons >= MAX_COMPARISONS:
            session.skip(
                f"further kinds of call to {name}", f"only shapes are checked after {MAX_COMPARISONS} comparisons"
            )
        else:
            self._comparisons += 1
            with session.guarded(f"{COMPARISON} for {name}"):
                declared = declared_axes(self.settings.batch_dims, visit.target, visit.batch)
                try:
                    found = audit_call(visit.target, name, visit.batch, declared)
                except FailsOnOneDevice as error:
                    session.skip(f"{COMPARISON} for {name}", f"{error}; make that call run first", "inconclusive")
                else:
                    visit.kind.measured = found.call if found.compared else None
                    # The checks on the call itself also know the replica.
                    self._record(visit, replace(found, faults=()) if self.settings.check_ops else found)

    def _record(self, visit: _Visit, found: Evidence) -> None:
        findings = diagnosis.findings(found, self.session.ignore)
        visit.kind.findings = findings or visit.kind.findings
        visit.new += self.session.record(findings)
        self.session.note(*diagnosis.not_checked(found))

    def _conclude(
        self, visit: _Visit | None, seen: real_call.Seen, output: Any, error: Exception | None
    ) -> _Visit | None:
        if visit is None:
            return None
        measured = visit.kind.measured
        if visit.is_listed or (measured is None and seen.applied):
            declared = declared_axes(self.settings.batch_dims, visit.target, visit.batch)
            found = shapes.observe(visit.target, visit.call, visit.batch, declared, seen, output, error)
            if measured is None:
                self._record(visit, found)
        if visit.is_listed:
            call = shapes.with_measurements(found.call, measured) if measured else found.call
            self.session.put_call(visit.entry, call)
            logger.info(
                "%s: %s", heading(call), "; ".join(f"{r.path} -> {wording.chunks(r.chunks)}" for r in call.inputs)
            )
        else:
            self.session.repeat_call(visit.entry)
        return visit

    def _explain(self, visit: _Visit | None, seen: real_call.Seen, error: Exception) -> None:
        """The exception stays the user's own; the diagnosis goes beside it."""
        if visit is None:
            return
        self._conclude(visit, seen, structure.MISSING, error)
        notes = [f"dpaudit: {finding_text(found)}" for found in visit.kind.findings if found.severity == "error"]
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), *notes[:3]]
        if self.session.on_finding == "warn":
            self.session.announce(visit.new)


def _disagree(outputs: Any) -> bool:
    return outputs is not None and len({call_kinds.signature(output, shapes=False) for output in outputs}) > 1


# Each returns the monitor, if any, that wants a DataParallel's calls.
finders: list[Callable[[nn.DataParallel[Any]], Monitor | None]] = []


def _on_data_parallel(run: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    monitors = [monitor for find in finders if (monitor := find(wrapper)) and monitor not in _this_thread.inside]
    for monitor in dict.fromkeys(monitors):
        run = functools.partial(_through, monitor, run, wrapper)
    if not monitors or type(wrapper).parallel_apply is nn.DataParallel.parallel_apply:
        return run(*args, **kwargs)
    with real_call.replicas_tapped(type(wrapper)):
        return run(*args, **kwargs)


def _through(monitor: Monitor, run: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return monitor.call(run, wrapper, args, kwargs)


@contextmanager
def data_parallel_tapped() -> Iterator[None]:
    """While anyone is inside, every DataParallel call is offered to the ``finders``."""
    with (
        taps.tap(nn.DataParallel, "__call__", _on_data_parallel),
        taps.tap(nn.DataParallel, "forward", _on_data_parallel),
        real_call.replicas_tapped(nn.DataParallel),
    ):
        yield


@contextmanager
def watch_data_parallel(session: Session, *, check_ops: bool = False) -> Iterator[None]:
    """Audit every DataParallel call in the block, the functional form too."""
    monitors: WeakKeyDictionary[nn.Module, Monitor] = WeakKeyDictionary()

    def find(wrapper: nn.DataParallel[Any]) -> Monitor:
        # By the inner module, as a script may build a new wrapper for every call.
        if wrapper.module not in monitors:
            monitors[wrapper.module] = Monitor(session, Settings(check_ops=check_ops))
        return monitors[wrapper.module]

    def audited(original: Any) -> Any:
        @functools.wraps(original)
        def data_parallel(
            module: nn.Module,
            inputs: Any,
            device_ids: Any = None,
            output_device: Any = None,
            dim: int = 0,
            module_kwargs: Any = None,
        ) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                return original(module, inputs, device_ids, output_device, dim, module_kwargs)

            if taps.is_paused():
                return run()
            devices = list(range(torch.cuda.device_count()) if device_ids is None else device_ids)
            wrapper = wrappers.blank(nn.DataParallel, dim=dim, device_ids=devices, training=module.training)
            wrapper.module = module
            args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
            return find(wrapper).call(run, wrapper, args, module_kwargs or {})

        return data_parallel

    with ExitStack() as stack:
        stack.enter_context(data_parallel_tapped())
        functional = [Patch(owner, "data_parallel", audited) for owner in (nn.parallel, data_parallel_module)]
        stack.enter_context(
            patched([*functional, Patch(data_parallel_module, "parallel_apply", real_call.seeing_replicas)])
        )
        finders.append(find)
        stack.callback(finders.remove, find)
        yield
