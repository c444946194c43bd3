"""Auditing a model in place. Nothing is stored on the model, so its copies and pickles know nothing of dpaudit."""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dpaudit.core import axis_spec, options, taps
from dpaudit.core.patches import Shared
from dpaudit.core.session import Session
from dpaudit.distributed import job
from dpaudit.dp.live.misuse import WrapperUse
from dpaudit.dp.live.monitor import Monitor, Settings
from dpaudit.dp.live.watching import data_parallel_tapped
from dpaudit.dp.wrappers import require_module
from dpaudit.report.records import NotChecked
from dpaudit.report.report import Report

__tracebackhide__ = True

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class _Wrapped:
    monitor: Monitor
    undo: ExitStack = field(default_factory=ExitStack)
    # The parallel wrappers that have called it. While there is one, a direct call is meant for one device.
    callers: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)


_wrapped: dict[int, _Wrapped] = {}  # by the id of the model


def wrap(
    model: Model,
    *,
    replicas: int | None = None,
    dim: int | None = None,
    batch_dims: Any = None,
    ignore: str | Iterable[str] = (),
    on_finding: str = "warn",
    fail_on: str = "warning",
    deep: bool = True,
    check_ops: bool = False,
) -> Model:
    """Audit a model's calls from now on. Works in place and returns ``model``, which trains exactly as before.

    Args:
        model: a module, an ``nn.DataParallel`` or a ``DistributedDataParallel``.
        replicas, dim: how a model that runs on one device is split for the audit.
        batch_dims, ignore: as for ``audit``.
        on_finding: ``"warn"`` once for each finding, ``"raise"`` an ``AuditError``, or only ``"record"``.
        fail_on: the mildest severity that ``"raise"`` raises for.
        deep: False leaves only the shape checks, and never runs forward again.
        check_ops: also check indices and values before each operation that may fail only on a GPU.

    Wrapping a model again keeps its report. Options, if any are given, replace the earlier ones.
    """
    require_module(model)
    axis_spec.validate("batch_dims", batch_dims)
    count = None if replicas is None else options.device_count("replicas", replicas)
    settings = Settings(count, None if dim is None else options.integer("dim", dim), batch_dims, deep, check_ops)
    session = Session(ignore=ignore, on_finding=on_finding, fail_on=fail_on)
    if known := _find(model):
        if settings != Settings() or ignore or (on_finding, fail_on) != ("warn", "warning"):
            known.monitor.session.take_options_of(session)
            known.monitor.reconfigure(settings)
        return model
    use = WrapperUse(session, model)
    wrapped = _wrapped[id(model)] = _Wrapped(Monitor(session, settings, use))
    wrapped.undo.callback(_wrapped.pop, id(model))
    collected = weakref.finalize(model, wrapped.undo.close)
    collected.atexit = False
    wrapped.undo.callback(collected.detach)
    if isinstance(model, DistributedDataParallel):
        wrapped.undo.callback(job.wrap_ddp(model, session))
        return model
    wrapped.undo.enter_context(_tapped)
    wrapped.undo.enter_context(use.watching())
    if isinstance(model, nn.DataParallel):
        use.built(model)
    else:
        wrapped.undo.enter_context(taps.tap(type(model), "__call__", _on_module))
        wrapped.undo.enter_context(taps.tap(DistributedDataParallel, "__call__", _on_distributed))
    return model


def get_report(model: nn.Module) -> Report:
    """What has been found so far in a wrapped model's calls."""
    if (wrapped := _find(model)) is None:
        raise ValueError(
            f"this {type(model).__name__} is not wrapped: call dpaudit.wrap on it first (copies are not wrapped)"
        )
    job.refresh(wrapped.monitor.session)
    report = wrapped.monitor.session.report()
    if report.ok and not report.calls:
        reason = "no call of it has been seen; call the model itself, uncompiled, and not its forward"
        return replace(
            report, not_checked=(NotChecked(type(model).__name__, reason, "inconclusive"), *report.not_checked)
        )
    return report


def unwrap(model: Model) -> Model:
    """Stop auditing a model, and return it. Does nothing to a model that is not wrapped."""
    require_module(model)
    while wrapped := _find(model):
        wrapped.undo.close()
    return model


def _find(model: Any) -> _Wrapped | None:
    """The audit of a model, or of the module inside a parallel wrapper."""
    if id(model) not in _wrapped and isinstance(model, nn.DataParallel | DistributedDataParallel):
        model = model.module
    return _wrapped.get(id(model))


def _on_module(run: Any, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wrapped = _wrapped.get(id(model))
    if wrapped is None or wrapped.callers:
        return run(*args, **kwargs)
    return wrapped.monitor.call(run, model, args, kwargs)


def _on_distributed(run: Any, ddp: DistributedDataParallel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wrapped = _wrapped.get(id(ddp.module))
    if wrapped and ddp not in wrapped.callers:
        wrapped.callers.add(ddp)
        with wrapped.monitor.session.guarded("DistributedDataParallel"):
            wrapped.undo.callback(job.wrap_ddp(ddp, wrapped.monitor.session))
    return run(*args, **kwargs)


def _monitor_of(wrapper: nn.DataParallel[Any]) -> Monitor | None:
    if (wrapped := _find(wrapper)) is None:
        return None
    wrapped.callers.add(wrapper)
    return wrapped.monitor


_tapped = Shared(lambda: data_parallel_tapped(_monitor_of))
