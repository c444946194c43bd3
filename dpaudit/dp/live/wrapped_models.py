"""The registry of the models under ``dpaudit.wrap``, and the taps that route their calls to a monitor.

Nothing is stored on a model, so its copies and pickles know nothing of dpaudit.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dpaudit.core import taps
from dpaudit.core.patches import Shared
from dpaudit.core.session import Session
from dpaudit.dp.live.misuse import WrapperUse
from dpaudit.dp.live.monitor import Monitor, Settings
from dpaudit.dp.live.watching import data_parallel_tapped
from dpaudit.report.records import NotChecked
from dpaudit.report.report import Report

__tracebackhide__ = True

# Starts the audit of a DistributedDataParallel, and returns the function that ends it.
WrapDdp = Callable[[DistributedDataParallel, Session], Callable[[], None]]


@dataclass
class WrappedModel:
    """The registry's entry for one model. Closing ``undo`` removes the entry and its taps."""

    monitor: Monitor
    wrap_ddp: WrapDdp
    undo: ExitStack = field(default_factory=ExitStack)
    # The parallel wrappers that have called it. While there is one, a direct call is meant for one device.
    callers: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)

    def report(self, model_name: str) -> Report:
        """Return the report so far. It is inconclusive as long as no call has been seen."""
        report = self.monitor.session.report()
        if report.ok and not report.calls:
            reason = "no call of it has been seen; call the model itself, uncompiled, and not its forward"
            return replace(report, not_checked=(NotChecked(model_name, reason, "inconclusive"), *report.not_checked))
        return report


_wrapped: dict[int, WrappedModel] = {}  # by the id of the model


def register(model: nn.Module, session: Session, settings: Settings, wrap_ddp: WrapDdp) -> None:
    """Audit a model's calls until it is unwrapped or garbage-collected.

    ``wrap_ddp`` takes over if the model is a DistributedDataParallel, or is later called by one.
    """
    use = WrapperUse(session, model)
    wrapped = _wrapped[id(model)] = WrappedModel(Monitor(session, settings, use), wrap_ddp)
    wrapped.undo.callback(_wrapped.pop, id(model))
    collected = weakref.finalize(model, wrapped.undo.close)
    collected.atexit = False
    wrapped.undo.callback(collected.detach)
    if isinstance(model, DistributedDataParallel):
        wrapped.undo.callback(wrap_ddp(model, session))
        return
    wrapped.undo.enter_context(_tapped)
    wrapped.undo.enter_context(use.watching())
    if isinstance(model, nn.DataParallel):
        use.built(model)
    else:
        wrapped.undo.enter_context(taps.tap(type(model), "__call__", _on_module))
        wrapped.undo.enter_context(taps.tap(DistributedDataParallel, "__call__", _on_distributed))


def find(model: Any) -> WrappedModel | None:
    """Return the entry of a model, or of the module inside a parallel wrapper. None if neither is wrapped."""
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
            wrapped.undo.callback(wrapped.wrap_ddp(ddp, wrapped.monitor.session))
    return run(*args, **kwargs)


def _monitor_of(wrapper: nn.DataParallel[Any]) -> Monitor | None:
    if (wrapped := find(wrapper)) is None:
        return None
    wrapped.callers.add(wrapper)
    return wrapped.monitor


_tapped = Shared(lambda: data_parallel_tapped(_monitor_of))
