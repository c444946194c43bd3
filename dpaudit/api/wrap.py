"""The entry points ``wrap``, ``get_report`` and ``unwrap``, which audit a model in place while it trains."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from torch import nn

from dpaudit.core import axis_spec, options
from dpaudit.core.session import Session
from dpaudit.distributed import job
from dpaudit.dp.live import wrapped_models
from dpaudit.dp.live.monitor import Settings
from dpaudit.dp.wrappers import require_module
from dpaudit.report.report import Report

__tracebackhide__ = True

Model = TypeVar("Model", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])


def _keeping_earlier_options(function: Function) -> Function:
    """Return a ``wrap`` that does nothing to a wrapped model if no option is passed. Defaults would not tell that."""

    @functools.wraps(function)
    def wrap_unless_wrapped(model: Any, **given: Any) -> Any:
        return model if not given and wrapped_models.find(model) else function(model, **given)

    return cast(Function, wrap_unless_wrapped)


@_keeping_earlier_options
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
    log: str | bool | None = None,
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
        log: print a line with a call's chunks to stderr: ``"new"`` for calls with new shapes, ``"all"`` for every call.

    Wrapping a model again keeps its report. Options, if any are given, replace the earlier ones.
    """
    require_module(model)
    axis_spec.validate("batch_dims", batch_dims)
    count = None if replicas is None else options.device_count("replicas", replicas)
    dim = None if dim is None else options.integer("dim", dim)
    settings = Settings(count, dim, batch_dims, deep, check_ops, options.log_mode("log", log))
    session = Session(ignore=ignore, on_finding=on_finding, fail_on=fail_on)
    if wrapped := wrapped_models.find(model):
        wrapped.monitor.session.take_options_of(session)
        wrapped.monitor.reconfigure(settings)
        return model
    wrapped_models.register(model, session, settings, job.wrap_ddp)
    return model


def get_report(model: nn.Module) -> Report:
    """Return the report of what has been found so far in a wrapped model's calls."""
    if (wrapped := wrapped_models.find(model)) is None:
        raise ValueError(
            f"this {type(model).__name__} is not wrapped: call dpaudit.wrap on it first (copies are not wrapped)"
        )
    job.refresh(wrapped.monitor.session)
    return wrapped.report(type(model).__name__)


def unwrap(model: Model) -> Model:
    """Stop auditing a model, and return it. Does nothing to a model that is not wrapped."""
    require_module(model)
    while wrapped := wrapped_models.find(model):
        wrapped.undo.close()
    return model
