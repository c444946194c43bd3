"""The table of torch.cuda and torch.accelerator calls that the virtual GPUs answer. To emulate one more, add a row."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import cuda

from dpaudit.core import frames
from dpaudit.core.patches import Patch
from dpaudit.core.torch_private import virtual as private
from dpaudit.virtual import cuda_classes
from dpaudit.virtual.machine import Entry, Machine, seen_by_this_thread

Emulation = Callable[..., Any]

_signature = cache(inspect.signature)


def _constant(value: Any) -> Emulation:
    return lambda machine, original, *args, **kwargs: value


def _without_gpu(emulate: Emulation) -> Emulation:
    """Emulated where the CPU is the backing. A real GPU answers for itself, whichever virtual one is named."""

    def call(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
        if machine.on_cpu:
            return emulate(machine, original, *args, **kwargs)
        bound = _signature(original).bind(*args, **kwargs)
        for name in {"device", "device_index"} & bound.signature.parameters.keys():
            bound.arguments[name] = machine.backing
        with seen_by_this_thread(None):
            return original(*bound.args, **bound.kwargs)

    return call


def _refused(what: str) -> Emulation:
    def call(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
        raise machine.refuse(what)

    return call


def _refuse_caller(machine: Machine, original: Any) -> None:
    """Whatever else needs CUDA starts it first, and is named here by its outermost frame inside torch."""
    frame, name = sys._getframe(), ""
    while frame.f_back and (code_owner := frames.code_owner(frame.f_code.co_filename)) >= frames.TORCH:
        if code_owner == frames.TORCH:
            name = f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"
        frame = frame.f_back
    where = frames.here()
    raise machine.refuse(name or f"the CUDA call in `{where.source if where else 'compiled code'}`")


def _set_device(machine: Machine, original: Any, device: Any) -> None:
    index = machine.index_of(device.idx if isinstance(device, cuda.device) else device)
    if index is not None:
        machine.current = index
    elif not isinstance(device, int | cuda.device):  # a negative number means "leave it"
        raise ValueError(f"Expected a cuda device, but got: {device}")


def _enter_device(machine: Machine, original: Any, self: Any) -> None:
    self.prev_idx = machine.current
    _set_device(machine, None, self.idx)


def _exit_device(machine: Machine, original: Any, self: Any, *exception: object) -> None:
    machine.current = self.prev_idx


def _properties(machine: Machine, original: Any, device: Any = None) -> cuda_classes.Properties:
    machine.index_of(device)  # the script's GPUs reject one that is not there
    return cuda_classes.Properties()


def _stream(machine: Machine, original: Any, device: Any = None, *args: Any, **kwargs: Any) -> cuda_classes.Stream:
    return cuda_classes.Stream.on(machine.index_of(device) or 0)


def _seed_everything(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    machine.random.own = None
    return result


_NOTHING = _without_gpu(_constant(None))
_ZERO = _without_gpu(_constant(0))
_MEMORY = cuda_classes.Properties.total_memory

# Each name is replaced in every one of these modules that has it.
_MODULES = (cuda, cuda.memory, cuda.random, getattr(torch, "accelerator", None))
_CALLS: dict[str, Emulation] = {
    # Devices
    "is_available": _constant(True),
    "device_count": lambda machine, original: machine.count,
    "current_accelerator": _constant(torch.device("cuda")),
    "current_device current_device_index current_device_idx": lambda machine, original: machine.current,
    "set_device set_device_index set_device_idx": _set_device,
    "get_device_properties": _without_gpu(_properties),
    "can_device_access_peer": _constant(True),
    "is_initialized is_bf16_supported is_tf32_supported": _without_gpu(_constant(True)),
    "init ipc_collect set_sync_debug_mode": _NOTHING,
    "utilization memory_usage temperature power_draw clock_rate get_sync_debug_mode": _ZERO,
    # Streams
    "current_stream default_stream": _without_gpu(_stream),
    "synchronize set_stream": _NOTHING,
    "is_current_stream_capturing": _constant(False),
    # Memory
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved device_memory_used": _ZERO,
    "memory_stats": _without_gpu(lambda machine, original, *args, **kwargs: defaultdict(int)),
    "memory_summary list_gpu_processes": _without_gpu(_constant("virtual GPUs keep no memory statistics")),
    "memory_snapshot": _without_gpu(lambda machine, original, *args, **kwargs: []),
    "mem_get_info get_memory_info": _without_gpu(_constant((_MEMORY, _MEMORY))),
    "empty_cache set_per_process_memory_fraction reset_peak_memory_stats reset_accumulated_memory_stats": _NOTHING,
    "reset_max_memory_allocated reset_max_memory_cached": _NOTHING,
    # Random numbers
    "manual_seed manual_seed_all": _without_gpu(lambda machine, original, seed: machine.random.seed(seed)),
    "seed seed_all": _without_gpu(lambda machine, original: machine.random.seed(torch.Generator().seed())),
    "initial_seed": _without_gpu(lambda machine, original: machine.random.generator.initial_seed()),
    "get_rng_state": _without_gpu(lambda machine, original, device=None: machine.random.generator.get_state()),
    "set_rng_state": _without_gpu(lambda machine, original, new_state, device=None: machine.random.restore(new_state)),
    # What only real GPUs can do
    "make_graphed_callables graph_pool_handle": _refused("CUDA graphs"),
}


def entries() -> Iterator[Entry]:
    for names, emulate in _CALLS.items():
        yield from ((module, name, emulate) for name in names.split() for module in _MODULES if hasattr(module, name))
    for switch in filter(None, (cuda.device, getattr(_MODULES[-1], "device_index", None))):
        yield switch, "__enter__", _enter_device
        yield switch, "__exit__", _exit_device
    yield (
        cuda.Stream,
        "__new__",
        _without_gpu(lambda m, original, cls, *args, **kwargs: _stream(m, None, *args, **kwargs)),
    )
    yield cuda.Event, "__new__", _without_gpu(lambda *args, **kwargs: cuda_classes.Event())
    yield cuda.CUDAGraph, "__new__", _refused("CUDA graphs")
    yield cuda.graph, "__init__", _refused("CUDA graphs")
    yield from ((cuda.nvtx, name, _ZERO) for name in ("range_push", "range_pop", "range_start", "range_end", "mark"))
    yield from ((cuda.profiler, name, _NOTHING) for name in ("start", "stop"))
    yield from ((owner, name, _without_gpu(_refuse_caller)) for owner, name in private.START_CUDA)
    for owner in (torch, torch.random):
        yield from ((owner, name, _seed_everything) for name in ("manual_seed", "seed"))
    yield torch.backends.cudnn, "is_acceptable", _constant(False)
    yield torch.autograd.graph.save_on_cpu, "__init__", _without_gpu(lambda _, original, self, *a, **k: original(self))
    yield torch, "get_device_module", lambda machine, original, device=None: original(device or "cuda")
    yield torch, "from_numpy", lambda machine, original, array: machine.from_host(original(array))


def class_patches() -> Iterator[Patch]:
    """Classes written in C, whose methods cannot be replaced one by one."""
    yield Patch(torch, "Generator", lambda real: cuda_classes.Generator, is_class=True)
