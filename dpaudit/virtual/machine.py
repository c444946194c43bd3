"""The state of a set of virtual GPUs, and the moves between them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from dpaudit.core import frames, taps
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.report.records import Finding, NotChecked
from dpaudit.virtual import operators
from dpaudit.virtual.rng import GpuRng
from dpaudit.virtual.tags import HOST, DeviceTag, set_tag, tag_on

__tracebackhide__ = True

REFUSAL = "dpaudit_refusal"  # on an exception that the virtual GPUs raised: its finding, or what was not checked

# A row of a table of emulated calls: owner, attribute name, and a function of the machine, the original and its
# arguments.
EmulatedCall = tuple[Any, str, Callable[..., Any]]
# Runs a torch function: it is given the machine, the function, and the call's arguments and keywords.
Handler = Callable[["Machine", Any, Sequence[Any], dict[str, Any]], Any]


# What chose a tensor's GPU: the call, a checkpoint or a pickle.
Arrival = Literal["named", "loaded", "unpickled"]


class FirstUse(NamedTuple):
    """The line that first put data on a GPU, and how."""

    site: frames.Site
    arrival: Arrival
    was_current: bool  # the GPU was the current device


class CannotEmulate(NotImplementedError):
    """The error for something that only a real GPU can do. The script is not at fault."""


class _ThreadState(threading.local):
    machine: "Machine | None" = None


this_thread = _ThreadState()


def active() -> "Machine | None":
    """Return the virtual GPUs that this thread sees, or None."""
    return this_thread.machine


def cannot_emulate(what: str) -> Exception:
    """Return the error to raise for something that only a real GPU can do, from code that has no machine at hand."""
    return (active() or Machine(0)).refuse(what)


@contextmanager
def seen_by_this_thread(machine: "Machine | None") -> Iterator[None]:
    """Make ``active`` return this machine in the block. With None, the patched calls run torch's originals."""
    before, this_thread.machine = this_thread.machine, machine
    try:
        yield
    finally:
        this_thread.machine = before


class Machine:
    """A set of virtual GPUs: their number, the current device, the RNG state, and what happens on a fault.

    Subclasses decide the last by overriding ``misplaced``, ``needs_host``, ``reject`` and ``refuse``.
    """

    # Whether to raise for what even one real GPU would refuse. An audit only compares several GPUs with one.
    is_strict = False
    computes_values = True  # a forecast of memory does not, and its large tensors have no data for a kernel to read
    default_type_is_cuda: ClassVar[bool] = False  # unlike the default device, it holds in every thread
    # If set, it runs each function under autocast with real casts. It is also given the dtype, or None for float32.
    half_precision: Callable[..., Any] | None = None

    def __init__(self, count: int, backing: torch.device | str = "cpu") -> None:
        self.count = count
        self.backing = torch.device(backing)  # where the numbers really are
        self.on_cpu = self.backing.type == "cpu"
        self.random = GpuRng()
        self.has_chosen_gpu = False  # a GPU has been made the current one, or a tensor moved to one
        self.has_set_device = False  # by torch.cuda.set_device
        self.converted: dict[torch.Size, DeviceTag] = {}  # arrays that a legacy constructor may have cast out of sight
        self.first_uses: dict[int, FirstUse] = {}  # by GPU
        self.on_first_use: list[Callable[[], None]] = []
        self.start_thread()

    def start_thread(self) -> None:
        """Reset the state that is separate in each thread, such as the current device."""
        self.current = 0
        self.streams: dict[int, Any] = {}  # each GPU's current one, unless that is its default
        self.in_backward = False
        self.unchecked = False  # in backward, but for hooks and custom functions, devices are only guessed
        self.gradient_tag = HOST  # the best guess for the tensors that autograd makes out of sight
        self.opened: list[Any] = []  # the Python functions whose bodies are being run, outermost first
        self.is_alone = False  # a lone replica runs in the caller's thread

    def default_tag(self, tensor: torch.Tensor) -> DeviceTag:
        """Return the device to assume for a tensor that has no tag."""
        with no_function_modes():
            if self.on_cpu:
                return self.gradient_tag if self.in_backward else HOST
            return DeviceTag(self.gradient_tag.index or 0, certain=False) if tensor.device == self.backing else HOST

    def misplaced(self, operation: str, problem: str, tags: Sequence[DeviceTag]) -> None:
        """Handle operands that CUDA would refuse for being on different devices. If this returns, the call goes on."""
        raise RuntimeError(problem)

    def needs_host(self, operation: str, error: Exception, tag: DeviceTag) -> None:
        """Handle a GPU operand that must be on the host. If this returns, the operand is moved there."""
        raise error

    def reject(self, error: Exception, finding: Finding) -> None:
        """Handle anything else that CUDA would refuse. Only strict GPUs raise ``error``."""

    def refuse(self, what: str) -> Exception:
        """Return the error to raise for something that only a real GPU can do."""
        return CannotEmulate(f"dpaudit's virtual GPUs cannot emulate {what}")

    def note(self, skip: NotChecked) -> None:
        """Add an entry to the report's ``not_checked``, if these GPUs have a report."""

    def record(self, finding: Finding) -> None:
        """Add a finding that raises nothing to the report, if these GPUs have one."""

    def withdraw(self, finding: Finding) -> None:
        """Take back a finding of ``record``."""

    def mode(self, inner: bool = False) -> AbstractContextManager[Any]:
        """Return the function mode. An ``inner`` one is for an operation's parts, which subclasses do not observe."""
        raise NotImplementedError

    def is_mode_on(self) -> bool:
        """Return whether these GPUs' function mode is on this thread's stack. It is off inside an operation."""
        return any(getattr(mode, "gpus", None) is self for mode in private_modes.function_modes())

    def can_decompose(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Return whether a call is to one of torch's Python functions that must be run part by part."""
        is_unknown = operators.is_composite(func) and func not in operators.FACTS and func not in self.opened
        return is_unknown and all(map(private_tensors.is_plain, tensors_in((*args, *kwargs.values()))))

    def decompose(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one of torch's Python functions with each part as an operation on these GPUs, and return its result."""
        self.opened.append(func)
        try:
            with self.mode(inner=True):
                return operators.body_of(func)(*args, **kwargs)
        finally:
            self.opened.pop()

    def name_of(self, func: Any) -> str:
        """Return the name of the function that the user called, of which ``func`` may be a part."""
        return operators.function_name(self.opened[0] if self.opened else func).removeprefix("linalg_")

    def tag_of(self, tensor: torch.Tensor) -> DeviceTag:
        """Return a tensor's virtual device: its tag, or the default if it has none."""
        with no_function_modes():
            carrier = tag_carrier(tensor)
            if tag := tag_on(carrier):
                return tag
            if self.converted and not (self.in_backward or tensor.is_nested) and tensor.shape in self.converted:
                set_tag(carrier, tag := self.converted[tensor.shape])
            return tag or self.default_tag(tensor)

    def index_of(self, device: Any) -> int | None:
        """Return the index of the virtual GPU that a device argument names, or None for another type of device."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != "cuda":
                return None
            device = device.index
        if device is None:
            return self.current
        return int(device) if device >= 0 else None

    def move(self, tensor: torch.Tensor, index: int | None) -> torch.Tensor:
        """Return the tensor on a GPU, or on the host for None: a differentiable copy unless it is there already."""
        tag = self.tag_of(tensor)
        if tag.index == index and tag.certain:
            return tensor
        with no_function_modes():
            moved = tensor.to("cpu" if index is None else self.backing, copy=True)
        self.place(tag_carrier(moved), index)
        return moved

    def place(self, carrier: Any, index: int | None, arrival: Arrival = "named") -> DeviceTag:
        """Tag the storage of data that the script has sent to a GPU, or for None to the host. Returns the tag."""
        site = frames.current_site()
        set_tag(carrier, tag := DeviceTag(index, site))
        if index is None or index in self.first_uses or taps.is_paused():
            return tag
        if not isinstance(carrier, torch.UntypedStorage) or carrier.nbytes():
            self.first_uses[index] = FirstUse(site, arrival, index == self.current)
            for listener in self.on_first_use:
                listener()
        return tag

    def from_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Tag a tensor that the function mode did not see being made as the host's, and return it."""
        set_tag(tag_carrier(tensor), DeviceTag(None, frames.current_site()))
        return tensor

    def replica_source(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor from which the replicas' copies of a parameter or buffer are made."""
        return tensor

    def replica_copy(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """Return a parameter or buffer for one replica. As on real GPUs, the first shares the original's memory."""
        return self.move(tensor.detach(), index)

    @contextmanager
    def on(self, index: int) -> Iterator[None]:
        """Make a GPU the current device in the block."""
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def replica(self, index: int) -> Iterator[None]:
        """Set the state of a replica's new thread in the block: it inherits only grad mode and the autocast flag."""
        grad, dtype = torch.is_grad_enabled(), self.replica_autocast_dtype()
        autocast_devices = [
            device_type for device_type in ("cuda", self.backing.type) if torch.is_autocast_enabled(device_type)
        ]
        with ExitStack() as stack:
            stack.enter_context(self.on(index))
            if not self.is_alone:
                stack.enter_context(private_modes.no_default_device())
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.set_grad_enabled(grad))
                if autocast_devices:
                    stack.enter_context(torch.autocast(autocast_devices[0], dtype=dtype))
            yield

    def replica_autocast_dtype(self) -> torch.dtype:
        """Return autocast's dtype in a replica. A new thread does not inherit the caller's."""
        return torch.float16

    def run_replica(self, index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one replica's forward, and return its output."""
        with self.replica(index):
            return module(*args, **kwargs)

    def apply_replicas(self, original: Any, modules: Sequence[Any], inputs: Any, kwargs_tup: Any, devices: Any) -> Any:
        """Emulate ``parallel_apply`` in this thread, one replica after another, and return their outputs."""
        outputs, errors = [], []
        kwargs_tup = kwargs_tup or [None] * len(modules)
        devices = devices or [None] * len(modules)
        before, self.is_alone = self.is_alone, len(modules) == 1
        try:
            for module, args, kwargs, device in zip(modules, inputs, kwargs_tup, devices, strict=True):
                index = self.index_of(device) or 0
                args = args if isinstance(args, tuple | list) else (args,)
                try:
                    outputs.append(self.run_replica(index, module, args, kwargs or {}))
                except Exception as error:  # on real GPUs the other threads run to their end
                    errors.append(error)
        finally:
            self.is_alone = before
        if errors:
            raise errors[0]
        return outputs
