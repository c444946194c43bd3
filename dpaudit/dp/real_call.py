"""Watches a DataParallel call as it really runs, on real or virtual GPUs."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from dpaudit.core import taps
from dpaudit.core.batch import Batch
from dpaudit.core.paths import KeyPath
from dpaudit.dp import wrappers
from dpaudit.report.records import Shape
from dpaudit.virtual.gpus import VirtualGpus

__tracebackhide__ = True

AroundReplica = Callable[[Any, int], AbstractContextManager[Any]]


@dataclass
class Seen:
    """What passed between scatter and gather. It stays empty if the call ran on one device."""

    wants_chunks: bool
    around_replica: AroundReplica | None = None
    chunks: list[dict[KeyPath, Shape]] | None = None
    applied: bool = False
    outputs: Sequence[Any] | None = None


class _ThreadState(threading.local):
    waiting: tuple[Seen, ...] = ()


_this_thread = _ThreadState()


def observed(seen: Seen, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    before = _this_thread.waiting
    _this_thread.waiting = (*before, seen)
    try:
        return call(*args, **kwargs)
    finally:
        _this_thread.waiting = before


def apply_replicas(apply: Callable[..., Any], replicas: Sequence[Any], inputs: Any, kwargs: Any, *more: Any) -> Any:
    """Run ``parallel_apply`` for whoever is waiting to see it."""
    waiting = [seen for seen in _this_thread.waiting if not seen.applied]
    for seen in waiting:
        seen.applied = True
        if seen.wants_chunks:
            seen.chunks = [chunk.shapes() for chunk in wrappers.chunks_of(inputs, kwargs)]
        if seen.around_replica:  # torch's modes do not reach the replicas' threads
            replicas = [
                wrappers.Inside(replica, functools.partial(seen.around_replica, replica, at))
                for at, replica in enumerate(replicas)
            ]
    outputs = apply(replicas, inputs, kwargs, *more)
    for seen in waiting:
        seen.outputs = outputs
    return outputs


def seeing_replicas(apply: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(apply_replicas, apply)


def _on_parallel_apply(call: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call(*args, **kwargs) if kwargs or len(args) != 3 else apply_replicas(call, *args)


def replicas_tapped(kind: type) -> AbstractContextManager[None]:
    return taps.tap(kind, "parallel_apply", _on_parallel_apply)


def scattered_shapes(target: wrappers.Target, batch: Batch) -> list[Mapping[KeyPath, Shape]]:
    """The chunks that the target's scatter would make, without running the model."""
    twin = wrappers.on_devices(target.wrapper, target.module, target.replicas, target.dim)
    with torch.no_grad(), VirtualGpus(target.replicas):
        return [chunk.shapes() for chunk in wrappers.chunks_of(*twin.scatter(*batch, twin.device_ids))]
