"""The table of torch.cuda and torch.accelerator calls that the virtual GPUs answer. To emulate one more, add a row."""

import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import cuda

from dpaudit.core import frames
from dpaudit.core.torch_private import cuda as private_cuda
from dpaudit.core.torch_private.lookup import find
from dpaudit.report.records import NotChecked
from dpaudit.virtual import cuda_classes, outside_mode
from dpaudit.virtual.machine import EmulatedCall, Machine, seen_by_this_thread

__tracebackhide__ = True

Emulation = Callable[..., Any]

_signature = cache(inspect.signature)


def _constant(value: Any) -> Emulation:
    """Return an emulation that always returns this value."""
    return lambda machine, original, *args, **kwargs: value


def _index(machine: Machine, device: Any) -> int | None:
    """Return the index of the GPU that an argument of torch.cuda names, or None for a negative number."""
    index = machine.index_of(device.idx if isinstance(device, cuda.device) else device)
    if index is None and not isinstance(device, int | cuda.device):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


def _without_gpu(emulate: Emulation) -> Emulation:
    """Return an emulation that uses ``emulate`` only where the CPU is the backing device.

    A real GPU answers for itself, whichever virtual one is named.
    """

    def call(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
        bound = _signature(original).bind(*args, **kwargs)
        _index(machine, bound.arguments.get("device"))
        if machine.on_cpu:
            return emulate(machine, original, *args, **kwargs)
        for name in {"device", "device_index"} & bound.signature.parameters.keys():
            bound.arguments[name] = machine.backing
        with seen_by_this_thread(None):
            return original(*bound.args, **bound.kwargs)

    return call


def _refused(what: str) -> Emulation:
    """Return an emulation that raises, because only a real GPU can do ``what``."""

    def call(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
        raise machine.refuse(what)

    return call


def _refuse_caller(machine: Machine, original: Any) -> None:
    """Raise for a call that initializes CUDA and has no emulation, named by its outermost frame inside torch."""
    frame, name = sys._getframe(), ""
    while frame.f_back and (code_owner := frames.code_owner(frame.f_code.co_filename)) >= frames.TORCH:
        if code_owner == frames.TORCH:
            name = f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"
        frame = frame.f_back
    where = frames.here()
    raise machine.refuse(name or f"the CUDA call in `{where.source if where else 'compiled code'}`")


def _set_device(machine: Machine, original: Any, device: Any) -> None:
    index = _index(machine, device)
    if isinstance(device, str | torch.device) and torch.device(device).index is None:
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got: {device}")
    if index is not None:
        machine.current, machine.has_chosen_gpu, machine.has_set_device = index, True, True


def _is_initialized(machine: Machine, original: Any) -> bool:
    """Return True, except to a DeviceMesh before the script has chosen a GPU: the mesh then picks the rank's."""
    is_for_mesh = frames.caller().f_globals.get("__name__") == "torch.distributed.device_mesh"
    return machine.has_chosen_gpu or not is_for_mesh


def _enter_device(machine: Machine, original: Any, self: Any) -> None:
    self.prev_idx = machine.current
    _set_device(machine, None, self.idx)


def _exit_device(machine: Machine, original: Any, self: Any, *exception: object) -> None:
    machine.current = self.prev_idx


def _current_stream(machine: Machine, original: Any, device: Any = None) -> Any:
    return machine.streams.get(machine.index_of(device) or 0) or _default_stream(machine, None, device)


def _default_stream(machine: Machine, original: Any, device: Any = None) -> Any:
    return cuda_classes.default_stream(machine.index_of(device) or 0)


def _new_stream(machine: Machine, original: Any, cls: Any, device: Any = None, priority: int = 0, **ids: Any) -> Any:
    return cuda_classes.Stream.on(machine.index_of(device) or 0, priority)


def _memory_stats(machine: Machine, original: Any, device: Any = None) -> dict[str, int]:
    """Return the keys of ``torch.cuda.memory_stats``, all with the value 0."""
    statistics = (
        "allocation",
        "segment",
        "active",
        "allocated_bytes",
        "reserved_bytes",
        "active_bytes",
        "requested_bytes",
    )
    keys = itertools.product(statistics, ("all", "small_pool", "large_pool"), ("current", "peak", "allocated", "freed"))
    return defaultdict(int, dict.fromkeys([*map(".".join, keys), "num_alloc_retries", "num_ooms"], 0))


def _set_memory_fraction(machine: Machine, original: Any, fraction: Any, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")


def _set_rng_state(machine: Machine, original: Any, new_state: torch.Tensor, device: Any = None) -> None:
    outside_mode.check_rng_state(machine, new_state)
    machine.random.restore(new_state)


def _host_profiler(machine: Machine, original: Any, self: Any, *args: Any, **options: Any) -> None:
    """Initialize the autograd profiler for the CPU only."""
    options.pop("use_cuda", None)
    original(self, *args, **options | {"use_cpu": True, "use_device": None})


def _seed_everything(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Run ``torch.manual_seed`` or ``torch.seed``, after which the GPUs share the host's RNG state again."""
    result = original(*args, **kwargs)
    machine.random.separate = None
    return result


def _use_deterministic(machine: Machine, original: Any, mode: bool, *, warn_only: bool = False) -> None:
    """Run ``torch.use_deterministic_algorithms``, and list its refusals as not checked where the CPU computes."""
    original(mode, warn_only=warn_only)
    if mode and not warn_only and machine.on_cpu:
        reason = "CUDA raises for some operations that are deterministic on the CPU"
        machine.note(NotChecked("torch.use_deterministic_algorithms", reason))


_NOTHING = _without_gpu(_constant(None))
_ZERO = _without_gpu(_constant(0))
_MEMORY = cuda_classes.Properties.total_memory
_ACCELERATOR = getattr(torch, "accelerator", None)

# Each name is replaced in every one of these modules that has it.
_MODULES = [getattr(package, name, None) for package in (cuda, _ACCELERATOR) for name in ("memory", "random")]
_MODULES += [cuda, _ACCELERATOR]
_CALLS: dict[str, Emulation] = {
    # Devices
    "is_available": lambda machine, original: machine.count > 0,
    "device_count": lambda machine, original: machine.count,
    "current_accelerator": _constant(torch.device("cuda")),
    "current_device current_device_index current_device_idx": lambda machine, original: machine.current,
    "set_device set_device_index set_device_idx": _set_device,
    "get_device_properties": _without_gpu(_constant(cuda_classes.Properties())),
    "get_arch_list": _without_gpu(_constant(["sm_80"])),
    "can_device_access_peer": _constant(True),
    "is_initialized": _is_initialized,
    "is_bf16_supported is_tf32_supported": _without_gpu(_constant(True)),
    "init ipc_collect set_sync_debug_mode": _NOTHING,
    "utilization memory_usage temperature power_draw clock_rate get_sync_debug_mode": _ZERO,
    # Streams
    "current_stream": _without_gpu(_current_stream),
    "default_stream": _without_gpu(_default_stream),
    "set_stream": _without_gpu(lambda machine, original, stream: stream and stream.make_current()),
    "synchronize": _NOTHING,
    "is_current_stream_capturing": _constant(False),
    # Memory
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved device_memory_used": _ZERO,
    "memory_stats host_memory_stats": _without_gpu(_memory_stats),
    "set_per_process_memory_fraction": _without_gpu(_set_memory_fraction),
    "memory_summary list_gpu_processes": _without_gpu(_constant("virtual GPUs keep no memory statistics")),
    "memory_snapshot": _without_gpu(lambda machine, original, *args, **kwargs: []),
    "mem_get_info get_memory_info": _without_gpu(_constant((_MEMORY, _MEMORY))),
    "empty_cache reset_peak_memory_stats reset_accumulated_memory_stats": _NOTHING,
    "empty_host_cache reset_peak_host_memory_stats reset_accumulated_host_memory_stats": _NOTHING,
    "reset_max_memory_allocated reset_max_memory_cached": _NOTHING,
    # Random numbers
    "manual_seed manual_seed_all": _without_gpu(lambda machine, original, seed: machine.random.seed(seed)),
    "seed seed_all": _without_gpu(lambda machine, original: machine.random.seed(torch.Generator().seed())),
    "initial_seed": _without_gpu(lambda machine, original, device=None: machine.random.generator.initial_seed()),
    "get_rng_state": _without_gpu(lambda machine, original, device=None: machine.random.generator.get_state()),
    "set_rng_state": _without_gpu(_set_rng_state),
    # What only real GPUs can do
    "make_graphed_callables graph_pool_handle": _refused("CUDA graphs"),
}


def other_accelerators_hidden() -> Iterator[EmulatedCall]:
    """Yield emulations that hide Apple's, Intel's and Meta's accelerators, which a CUDA server does not have.

    Lightning and transformers would choose them before the virtual GPUs.
    """
    modules = (torch.backends.mps, *(getattr(torch, name, None) for name in ("mps", "xpu", "mtia")))
    for name, answer in (("is_available", False), ("is_built", False), ("device_count", 0)):
        yield from ((module, name, _constant(answer)) for module in modules if hasattr(module, name))


def rows_of(calls: dict[str, Emulation]) -> Iterator[EmulatedCall]:
    """Yield the emulation of each of these space-separated names, for every module that has it."""
    for names, emulate in calls.items():
        yield from ((module, name, emulate) for name in names.split() for module in _MODULES if hasattr(module, name))


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the rows of the table, then the emulations of CUDA's classes and of related calls elsewhere in torch."""
    yield from rows_of(_CALLS)
    for switch in (find("torch.cuda.device"), find("torch.accelerator.device_index")):
        yield switch, "__enter__", _enter_device
        yield switch, "__exit__", _exit_device
    yield cuda.streams.Stream, "__new__", _without_gpu(_new_stream)
    yield cuda.Event, "__new__", _without_gpu(lambda machine, original, cls, *a, **k: cuda_classes.Event(*a, **k))
    yield find("torch.cuda.CUDAGraph"), "__new__", _refused("CUDA graphs")
    yield find("torch.cuda.graph"), "__init__", _refused("CUDA graphs")
    yield find("torch.accelerator.Graph"), "__new__", _refused("CUDA graphs")
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        yield find("torch.cuda.nvtx"), name, _ZERO
    yield from ((find("torch.cuda.profiler"), name, _NOTHING) for name in ("start", "stop"))
    yield from ((owner, name, _without_gpu(_refuse_caller)) for owner, name in private_cuda.LAZY_INIT)
    for owner in (torch, torch.random):
        yield from ((owner, name, _seed_everything) for name in ("manual_seed", "seed"))
    yield find("torch.autograd.profiler.profile"), "__init__", _without_gpu(_host_profiler)
    yield find("torch.backends.cudnn"), "is_acceptable", _constant(False)
    save_on_cpu = find("torch.autograd.graph.save_on_cpu")
    yield save_on_cpu, "__init__", _without_gpu(lambda _, original, self, *a, **k: original(self))
    yield torch, "get_device_module", lambda machine, original, device=None: original(device or "cuda")
    yield torch, "use_deterministic_algorithms", _use_deterministic
    yield torch, "from_numpy", lambda machine, original, array: machine.from_host(original(array))
