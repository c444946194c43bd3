"""The state of a set of virtual GPUs, and the moves between them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dpaudit.core import frames
from dpaudit.core.torch_private.common import no_function_modes
from dpaudit.virtual.random_stream import RandomStream
from dpaudit.virtual.tags import HOST, DeviceTag, set_tag, tag_carrier, tag_on

# A row of a table of emulated calls: owner, attribute name, and a function of the machine, the original and its
# arguments.
Entry = tuple[Any, str, Callable[..., Any]]


class _ThreadState(threading.local):
    machine: "Machine | None" = None


this_thread = _ThreadState()


def active() -> "Machine | None":
    """The virtual GPUs that this thread sees, if any."""
    return this_thread.machine


@contextmanager
def seen_by_this_thread(machine: "Machine | None") -> Iterator[None]:
    before, this_thread.machine = this_thread.machine, machine
    try:
        yield
    finally:
        this_thread.machine = before


class Machine:
    def __init__(self, count: int, backing: torch.device | str = "cpu") -> None:
        self.count = count
        self.backing = torch.device(backing)  # where the numbers really are
        self.on_cpu = self.backing.type == "cpu"
        self.current = 0
        self.in_backward = False  # autograd makes its tensors out of sight, so devices are not checked there
        self.gradient_tag = HOST  # the best guess for those tensors
        self.random = RandomStream()
        self.converted: dict[torch.Size, DeviceTag] = {}  # arrays that a legacy constructor may have cast out of sight
        self.autocasts: list[tuple[Any, Any]] = []  # the open CUDA autocasts, each with the CPU one that stands in

    def default_tag(self, tensor: torch.Tensor) -> DeviceTag:
        with no_function_modes():
            if self.in_backward and self.on_cpu:
                return self.gradient_tag
            return HOST if self.on_cpu or tensor.device != self.backing else DeviceTag(0, certain=False)

    def misplaced(self, operation: str, problem: str, tags: Sequence[DeviceTag]) -> None:
        """Called where CUDA would refuse an operation for its operands' devices. Returning lets it go on."""
        raise (TypeError if operation in ("numpy", "__array__") else RuntimeError)(problem)

    def refuse(self, what: str) -> Exception:
        """The error for something that only a real GPU can do."""
        return NotImplementedError(f"dpaudit's virtual GPUs cannot emulate {what}")

    def tag_of(self, tensor: torch.Tensor) -> DeviceTag:
        with no_function_modes():
            carrier = tag_carrier(tensor)
            if tag := tag_on(carrier):
                return tag
            if self.converted and not (self.in_backward or tensor.is_nested) and tensor.shape in self.converted:
                set_tag(carrier, tag := self.converted[tensor.shape])
            return tag or self.default_tag(tensor)

    def index_of(self, device: Any) -> int | None:
        """The virtual GPU that a device argument names, or None for any other kind of device."""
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
        """The tensor on a virtual GPU, or on the host for None: a differentiable copy unless it is there already."""
        tag = self.tag_of(tensor)
        if tag.index == index and tag.certain:
            return tensor
        with no_function_modes():
            moved = tensor.to("cpu" if index is None else self.backing, copy=True)
        set_tag(tag_carrier(moved), DeviceTag(index, frames.current_site()))
        return moved

    def from_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Mark a tensor that was made out of the function mode's sight as the host's."""
        set_tag(tag_carrier(tensor), DeviceTag(None, frames.current_site()))
        return tensor

    def replica_source(self, tensor: torch.Tensor) -> torch.Tensor:
        """What all the replicas' copies of a parameter or buffer are made from."""
        return tensor

    def replica_copy(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """A parameter or buffer for one replica. As on real GPUs, the first replica shares the original's memory."""
        return self.move(tensor.detach(), index)

    @contextmanager
    def on(self, index: int) -> Iterator[None]:
        """Make a GPU the current one."""
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def replica(self, index: int) -> Iterator[None]:
        """The state of a replica's new thread: it inherits grad mode and whether autocast is on, and no more."""
        grad, dtype = torch.is_grad_enabled(), self.replica_autocast_dtype()
        kinds = [kind for kind in ("cuda", self.backing.type) if torch.is_autocast_enabled(kind)]
        with ExitStack() as stack:
            stack.enter_context(self.on(index))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
            if kinds:
                stack.enter_context(torch.autocast(kinds[0], dtype=dtype))
            yield

    def replica_autocast_dtype(self) -> torch.dtype:
        return torch.float16

    def run_replica(self, index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self.replica(index):
            return module(*args, **kwargs)
