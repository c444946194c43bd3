"""Intercepts DataParallel calls, and hands each to the monitors that want it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from dpaudit.core import frames, taps
from dpaudit.core.options import LogMode
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import lookup
from dpaudit.core.torch_private.data_parallel import data_parallel_module
from dpaudit.dp import wrappers
from dpaudit.dp.live import gradient_probe, real_call
from dpaudit.dp.live.last_batch import LastBatches
from dpaudit.dp.live.misuse import WrapperUse
from dpaudit.dp.live.monitor import Monitor, Settings
from dpaudit.observe.loaders import observing_loaders

__tracebackhide__ = True

Finder = Callable[[nn.DataParallel[Any]], Monitor | None]  # the monitor, if any, that wants a DataParallel's calls

_finders: list[Finder] = []
_FUNCTIONAL = getattr(inspect.unwrap(lookup.find("torch.nn.parallel.data_parallel.data_parallel")), "__code__", None)


def _on_data_parallel(run: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    monitors = [monitor for find in _finders if (monitor := find(wrapper)) and not monitor.is_running]
    for monitor in dict.fromkeys(monitors):
        run = functools.partial(_through, monitor, run, wrapper)
    if not monitors or type(wrapper).parallel_apply is nn.DataParallel.parallel_apply:
        return run(*args, **kwargs)
    with real_call.replicas_tapped(type(wrapper)):
        return run(*args, **kwargs)


def _through(monitor: Monitor, run: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return monitor.call(run, wrapper, args, kwargs)


@contextmanager
def data_parallel_tapped(find: Finder) -> Iterator[None]:
    """Offer every DataParallel call in the block to ``find``."""
    with (
        taps.tap(nn.DataParallel, "__call__", _on_data_parallel),
        taps.tap(nn.DataParallel, "forward", _on_data_parallel),
        real_call.replicas_tapped(nn.DataParallel),
        gradient_probe.backward_tapped(),
    ):
        _finders.append(find)
        try:
            yield
        finally:
            _finders.remove(find)


@contextmanager
def watch_data_parallel(
    session: Session,
    *,
    deep: bool = True,
    check_ops: bool = False,
    log: LogMode | None = None,
    is_cut_short: bool = False,
    is_new_branch: Callable[[], bool] | None = None,
) -> Iterator[None]:
    """Audit every DataParallel call in the block, the functional form too.

    If the block may be cut short, the last batch of each epoch is audited in advance. Each call is compared while
    ``is_new_branch`` returns True.
    """
    settings = Settings(
        deep=deep,
        check_ops=check_ops,
        log=log,
        last_batches=LastBatches() if is_cut_short else None,
        is_new_branch=is_new_branch,
    )
    monitors: WeakKeyDictionary[nn.Module, Monitor] = WeakKeyDictionary()
    use = WrapperUse(session)

    def find(wrapper: nn.DataParallel[Any]) -> Monitor:
        # By the inner module, as a script may build a new wrapper for every call.
        module = wrapper.module
        if module not in monitors:
            monitors[module] = Monitor(session, settings, use)
        return monitors[module]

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
            wrapper = wrappers.without_init(nn.DataParallel, dim=dim, device_ids=devices, training=module.training)
            wrapper.module = module
            args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
            return find(wrapper).call(run, wrapper, args, module_kwargs or {})

        return data_parallel

    def seeing_replicas(original: Any) -> Any:
        def parallel_apply(*args: Any, **kwargs: Any) -> Any:
            is_unseen = not (real_call.is_observed() or taps.is_paused())
            if is_unseen and any(frame.f_code == _FUNCTIONAL for frame in frames.outwards()):
                reason = "it was imported by name before the watch began; call it as nn.parallel.data_parallel"
                session.skip("calls of data_parallel", reason, "inconclusive")
            return real_call.apply_replicas(original, *args, **kwargs)

        return parallel_apply

    with ExitStack() as stack:
        stack.enter_context(data_parallel_tapped(find))
        stack.enter_context(use.watching())
        if settings.last_batches:
            stack.enter_context(observing_loaders(settings.last_batches))
        functional = [Patch(owner, "data_parallel", audited) for owner in (nn.parallel, data_parallel_module)]
        stack.enter_context(patched([*functional, Patch(data_parallel_module, "parallel_apply", seeing_replicas)]))
        yield
