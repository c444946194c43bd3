"""The table of torch calls that are answered by the virtual GPUs. Each entry takes the machine and the original."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from dpaudit.run.virtual.machine import Machine

Entry = tuple[Any, str, Callable[..., Any]]


def _constant(value: Any) -> Callable[..., Any]:
    return lambda machine, original, *args, **kwargs: value


def _on_backing(without_gpu: Callable[..., Any]) -> Callable[..., Any]:
    """For calls whose last argument is a device: the real GPU answers if there is one."""

    def call(machine: Machine, original: Any, device: Any = None) -> Any:
        return without_gpu() if machine.backing.type == "cpu" else original(machine.backing)

    return call


def _properties() -> SimpleNamespace:
    return SimpleNamespace(name="dpaudit virtual GPU", major=8, minor=0, total_memory=2**35, multi_processor_count=1)


def _backing_kind(machine: Machine, kind: str) -> str:
    return machine.backing.type if kind == "cuda" else kind


def _autocast(
    machine: Machine, original: Any, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    kind = _backing_kind(machine, device_type)
    if dtype is None and kind != device_type:
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float16
    original(self, kind, dtype, *args, **kwargs)


def _ask_autocast(machine: Machine, original: Any, device_type: str = "cuda") -> Any:
    return original(_backing_kind(machine, device_type))


def _enter_device(machine: Machine, original: Any, self: Any) -> None:
    self.switch = machine.on(self.idx) if self.idx >= 0 else nullcontext()
    self.switch.__enter__()


def _set_rng_state(machine: Machine, original: Any, state: torch.Tensor, device: Any = None) -> None:
    if machine.backing.type == "cpu":
        torch.set_rng_state(state)
    else:
        original(state, machine.backing)


def entries() -> Iterator[Entry]:
    cuda = torch.cuda
    yield cuda, "is_available", _constant(True)
    yield cuda, "device_count", lambda machine, original: machine.count
    yield cuda, "current_device", lambda machine, original: machine.current
    yield cuda, "set_device", lambda machine, original, device: setattr(machine, "current", machine.index_of(device))
    yield cuda.device, "__enter__", _enter_device
    yield cuda.device, "__exit__", lambda machine, original, self, *error: self.switch.__exit__(*error)
    yield cuda, "get_device_properties", _on_backing(_properties)
    yield cuda, "synchronize", _on_backing(lambda: None)
    yield cuda, "get_rng_state", _on_backing(torch.get_rng_state)
    yield cuda, "set_rng_state", _set_rng_state
    yield cuda, "is_bf16_supported", _constant(True)
    yield cuda, "is_current_stream_capturing", _constant(False)
    yield torch.backends.cudnn, "is_acceptable", _constant(False)
    yield torch.autocast, "__init__", _autocast
    yield torch, "is_autocast_enabled", _ask_autocast
    yield torch, "get_autocast_dtype", _ask_autocast
    yield torch, "from_numpy", lambda machine, original, array: machine.from_host(original(array))
