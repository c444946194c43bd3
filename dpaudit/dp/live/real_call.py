"""Watches a DataParallel call as it really runs, on real or virtual GPUs."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from dpaudit.core import taps
from dpaudit.core.paths import KeyPath
from dpaudit.dp import wrappers
from dpaudit.report.records import Shape

__tracebackhide__ = True

AroundReplica = Callable[[Any, int], AbstractContextManager[Any]]


@dataclass
class ObservedCall:
    """The chunks and outputs that passed between scatter and gather. It stays empty if the call ran on one device."""

    wants_chunks: bool
    around_replica: AroundReplica | None = None
    chunks: list[dict[KeyPath, Shape]] | None = None
    applied: bool = False
    outputs: Sequence[Any] | None = None


class _ThreadState(threading.local):
    waiting: tuple[ObservedCall, ...] = ()


_this_thread = _ThreadState()


def observed(seen: ObservedCall, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call and return its output, while ``seen`` is filled in by the next ``parallel_apply`` in this thread."""
    before = _this_thread.waiting
    _this_thread.waiting = (*before, seen)
    try:
        return call(*args, **kwargs)
    finally:
        _this_thread.waiting = before


def apply_replicas(apply: Callable[..., Any], replicas: Sequence[Any], inputs: Any, kwargs: Any, *more: Any) -> Any:
    """Run ``parallel_apply`` and return its outputs, recording it for each observer in this thread."""
    waiting = [seen for seen in _this_thread.waiting if not seen.applied]
    for seen in waiting:
        seen.applied = True
        if seen.wants_chunks:
            seen.chunks = [chunk.shapes() for chunk in wrappers.chunks_of(inputs, kwargs)]
        if seen.around_replica:  # torch's modes do not reach the replicas' threads
            replicas = [
                wrappers.ReplicaInContext(replica, functools.partial(seen.around_replica, replica, index))
                for index, replica in enumerate(replicas)
            ]
    outputs = apply(replicas, inputs, kwargs, *more)
    for seen in waiting:
        seen.outputs = outputs
    return outputs


def is_observed() -> bool:
    """Return whether this thread is inside an observed call."""
    return bool(_this_thread.waiting)


def _on_parallel_apply(call: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not kwargs and len(args) == 3:
        return apply_replicas(call, *args)
    outputs = call(*args, **kwargs)  # a subclass's own arguments, in which the chunks cannot be told
    for seen in _this_thread.waiting:
        if not seen.applied and isinstance(outputs, list):
            seen.applied, seen.outputs = True, outputs
    return outputs


def replicas_tapped(wrapper_class: type) -> AbstractContextManager[None]:
    """Return a context manager that observes ``parallel_apply`` of this DataParallel class."""
    return taps.tap(wrapper_class, "parallel_apply", _on_parallel_apply)
