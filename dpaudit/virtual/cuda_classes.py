"""CUDA's classes, for a torch that has no GPU to make them on."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from dpaudit.virtual.machine import active

_RealGenerator = torch.Generator


@dataclass(frozen=True)
class Properties:
    name: str = "dpaudit virtual GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 32 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "00000000-0000-0000-0000-000000000000"


class _NeverBusy:
    """The CPU has finished each operation by the time that it returns."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Event(_NeverBusy):
    __class__ = torch.cuda.Event  # type: ignore[assignment]

    def __init__(self) -> None:
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def elapsed_time(self, end_event: "Event") -> float:
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000


class Stream(torch.Stream):
    """A stream of the CPU's, which is what ``Tensor.record_stream`` insists on."""

    __class__ = torch.cuda.Stream  # type: ignore[assignment]
    cuda_stream = priority = 0
    index = 0
    query, synchronize = _NeverBusy.query, _NeverBusy.synchronize

    @classmethod
    def on(cls, index: int) -> "Stream":
        stream = cls(device="cpu")
        stream.index = index
        return stream

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self.index)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class _PassesForGenerator(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _RealGenerator)


class Generator(_RealGenerator, metaclass=_PassesForGenerator):
    """Takes the place of ``torch.Generator``, and makes real ones for anything but a virtual GPU."""

    def __new__(cls, device: Any = "cpu") -> Any:
        machine = active()
        if machine is None or (index := machine.index_of("cpu" if device is None else device)) is None:
            return _RealGenerator(device)
        generator = super().__new__(cls, machine.backing)  # type: ignore[call-arg]
        vars(generator)["index"] = index
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", vars(self)["index"])
