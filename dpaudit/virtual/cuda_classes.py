"""Replacements for CUDA's streams, events, generators and device properties, which torch makes only on a GPU."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from dpaudit.core.patches import Patch
from dpaudit.core.torch_private.lookup import find
from dpaudit.virtual.machine import Machine, active

__tracebackhide__ = True

_RealGenerator = torch.Generator
_RealStream = torch.Stream
_RealEvent: Any = find("torch.Event")


@dataclass(frozen=True)
class Properties:
    """What ``torch.cuda.get_device_properties`` returns for a virtual GPU."""

    name: str = "dpaudit virtual GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 32 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 166912
    shared_memory_per_multiprocessor: int = 167936
    L2_cache_size: int = 40 * 2**20
    clock_rate: int = 1_410_000
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = "dpaudit virtual GPU"
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "00000000-0000-0000-0000-000000000000"


class _NeverBusy:
    """The methods of a stream or event that is always done, since the CPU's operations are synchronous."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Event(_NeverBusy):
    """A ``torch.cuda.Event`` that measures time on the host's clock."""

    __class__ = torch.cuda.Event  # type: ignore[assignment]

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._is_timed = enable_timing
        self._time: float | None = None
        self.device: torch.device | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()
        self.device = (stream or torch.cuda.current_stream()).device

    def wait(self, stream: Any = None) -> None:
        pass

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000


class Stream(torch.Stream):
    """A ``torch.cuda.Stream``. Underneath it is a CPU stream, as ``Tensor.record_stream`` accepts only real ones."""

    __class__ = torch.cuda.Stream  # type: ignore[assignment]
    cuda_stream = priority = 0
    index = 0
    _outer: list[Any]
    query, synchronize = _NeverBusy.query, _NeverBusy.synchronize
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    @classmethod
    def on(cls, index: int, priority: int = 0) -> "Stream":
        """Return a new stream on this virtual GPU."""
        stream = cls(device="cpu")
        stream.index, stream.priority, stream._outer = index, priority, []
        return stream

    def make_current(self) -> None:
        """Make this the current stream, and its GPU the current device."""
        if (machine := active()) is not None:
            machine.current, machine.streams[self.index] = self.index, self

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
        self._outer.append(context := torch.cuda.stream(self))  # type: ignore[arg-type]
        context.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._outer.pop().__exit__(*exception)


@cache
def default_stream(index: int) -> Stream:
    """Return a virtual GPU's default stream, the same object each time."""
    return Stream.on(index)


def _passing_for(real: type, *others: type) -> Any:
    """Return a metaclass for a subclass that replaces ``real``, so that ``isinstance`` accepts real instances too."""
    accepted = (real, *others)

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, accepted) if cls.__base__ is real else super().__instancecheck__(instance)

    return Meta


def _gpu_named(device: Any) -> tuple[Machine, int] | None:
    """Return this thread's machine and the index of the virtual GPU that ``device`` names, or None if it names none."""
    machine = active()
    return None if machine is None or (index := machine.index_of(device)) is None else (machine, index)


class Generator(_RealGenerator, metaclass=_passing_for(_RealGenerator)):  # type: ignore[metaclass]
    """The replacement of ``torch.Generator``. For anything but a virtual GPU it makes a real one."""

    __module__ = "torch"  # the name that pickles have

    def __new__(cls, device: Any = "cpu") -> Any:
        if (gpu := _gpu_named("cpu" if device is None else device)) is None:
            return _RealGenerator(device)
        generator = super().__new__(cls, gpu[0].backing)  # type: ignore[call-arg]
        vars(generator)["index"] = gpu[1]
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    def __reduce__(self) -> Any:
        return Generator, (self.device,), super().__reduce__()[2]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", vars(self)["index"])


class _DefaultGenerator(Generator):
    """An item of ``torch.cuda.default_generators``: the RNG state that ``torch.cuda.manual_seed`` sets."""

    is_default = True

    def manual_seed(self, seed: int) -> Any:
        torch.cuda.manual_seed(seed)
        return self

    def initial_seed(self) -> int:
        return torch.cuda.initial_seed()

    def get_state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state()

    def set_state(self, state: torch.Tensor) -> Any:
        torch.cuda.set_rng_state(state)
        return self


class _DefaultGenerators(Sequence[Any]):
    """The replacement of ``torch.cuda.default_generators``."""

    def __init__(self, real: Sequence[Any]) -> None:
        self._real = real

    def __len__(self) -> int:
        return machine.count if (machine := active()) else len(self._real)

    def __getitem__(self, index: Any) -> Any:
        return _DefaultGenerator(range(len(self))[index]) if active() else self._real[index]


class AnyStream(_RealStream, metaclass=_passing_for(_RealStream)):  # type: ignore[metaclass]
    """The replacement of ``torch.Stream``, where no device means the accelerator."""

    __module__ = "torch"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not AnyStream:
            return super().__new__(cls, *args, **kwargs)
        is_by_id = len(args) > 1 or "stream_id" in kwargs
        if is_by_id or (gpu := _gpu_named(args[0] if args else kwargs.get("device"))) is None:
            return _RealStream(*args, **kwargs)
        return torch.cuda.Stream(gpu[1], kwargs.get("priority", 0))


class AnyEvent(_RealEvent, metaclass=_passing_for(_RealEvent, Event)):  # type: ignore[metaclass]
    """The replacement of ``torch.Event``, where no device means the accelerator."""

    __module__ = "torch"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not AnyEvent:
            return super().__new__(cls, *args, **kwargs)
        if (gpu := _gpu_named(args[0] if args else kwargs.get("device"))) is None:
            return _RealEvent(*args, **kwargs)
        kwargs.pop("device", None)
        if not gpu[0].on_cpu:
            return _RealEvent(gpu[0].backing, **kwargs)
        event = Event(**kwargs)
        event.device = torch.device("cuda")
        return event


class CudaStream(torch.cuda.Stream, metaclass=_passing_for(torch.cuda.Stream)):  # type: ignore[metaclass]
    """The replacement of ``torch.cuda.Stream`` where there is no GPU."""

    __module__ = "torch.cuda"

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


def class_patches() -> Iterator[Patch]:
    """Yield patches that replace whole classes, whose compiled methods cannot be patched one by one."""
    yield Patch(torch, "Generator", lambda real: Generator, is_class=True)
    yield Patch(torch, "Stream", lambda real: AnyStream, is_class=True)
    yield Patch(torch, "Event", lambda real: AnyEvent, is_class=True)
    yield Patch(torch.cuda, "default_generators", _DefaultGenerators, is_class=True)
