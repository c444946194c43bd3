"""The state of a set of virtual GPUs, and the moves between them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar

import torch

from dpaudit.core import frames
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.report.records import Finding
from dpaudit.virtual import operators
from dpaudit.virtual.rng import RandomStream
from dpaudit.virtual.tags import HOST, DeviceTag, set_tag, tag_carrier, tag_on

__tracebackhide__ = True

REFUSAL = "dpaudit_refusal"  # on an exception that the virtual GPUs raised: its finding, or what was not checked

# A row of a table of emulated calls: owner, attribute name, and a function of the machine, the original and its
# arguments.
Entry = tuple[Any, str, Callable[..., Any]]
# Runs a torch function: it is given the machine, the function, and the call's arguments and keywords.
Handler = Callable[["Machine", Any, Sequence[Any], dict[str, Any]], Any]


class CannotEmulate(NotImplementedError):
    """Only a real GPU can do this. The script is not at fault."""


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
    # Whether what one real GPU would refuse is refused. An audit compares several with one, and lets it pass.
    is_strict = False
    default_type_is_cuda: ClassVar[bool] = False  # unlike the default device, it holds in every thread

    def __init__(self, count: int, backing: torch.device | str = "cpu") -> None:
        self.count = count
        self.backing = torch.device(backing)  # where the numbers really are
        self.on_cpu = self.backing.type == "cpu"
        self.random = RandomStream()
        self.is_chosen = False  # a GPU has been made the current one, or a tensor moved to one
        self.converted: dict[torch.Size, DeviceTag] = {}  # arrays that a legacy constructor may have cast out of sight
        self.start_thread()

    def start_thread(self) -> None:
        """The state that each thread has for itself."""
        self.current = 0
        self.streams: dict[int, Any] = {}  # each GPU's current one, unless that is its default
        self.in_backward = False
        self.unchecked = False  # in backward, but for hooks and custom functions, devices are only guessed
        self.gradient_tag = HOST  # the best guess for the tensors that autograd makes out of sight
        self.opened: list[Any] = []  # the Python functions whose bodies are being run, outermost first
        self.is_alone = False  # a lone replica runs in the caller's thread

    def default_tag(self, tensor: torch.Tensor) -> DeviceTag:
        with no_function_modes():
            if self.on_cpu:
                return self.gradient_tag if self.in_backward else HOST
            return DeviceTag(self.gradient_tag.index or 0, certain=False) if tensor.device == self.backing else HOST

    def misplaced(self, operation: str, problem: str, tags: Sequence[DeviceTag]) -> None:
        """Called where CUDA would refuse an operation for its operands' devices. Returning lets it go on."""
        raise RuntimeError(problem)

    def needs_host(self, operation: str, error: Exception, tag: DeviceTag) -> None:
        """The same for an operand that must be on the host."""
        raise error

    def reject(self, error: Exception, finding: Finding) -> None:
        """Called where CUDA would refuse something for another reason. Only strict GPUs raise."""

    def refuse(self, what: str) -> Exception:
        """The error for something that only a real GPU can do."""
        return CannotEmulate(f"dpaudit's virtual GPUs cannot emulate {what}")

    def mode(self, inner: bool = False) -> AbstractContextManager[Any]:
        """The function mode. An inner one sees the parts of an operation, which subclasses do not observe."""
        raise NotImplementedError

    def is_mode_on(self) -> bool:
        return any(getattr(mode, "gpus", None) is self for mode in private_modes.function_modes())

    def can_open(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        is_unknown = operators.is_composite(func) and func not in operators.FACTS and func not in self.opened
        return is_unknown and all(map(private_tensors.is_plain, tensors_in((*args, *kwargs.values()))))

    def open(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one of torch's Python functions so that each of its parts is an operation on these GPUs."""
        self.opened.append(func)
        try:
            with self.mode(inner=True):
                return operators.body_of(func)(*args, **kwargs)
        finally:
            self.opened.pop()

    def name_of(self, func: Any) -> str:
        """The name of the function that the user called."""
        return operators.function_name(self.opened[0] if self.opened else func).removeprefix("linalg_")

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
            if not self.is_alone:
                stack.enter_context(private_modes.no_default_device())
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

    def apply_replicas(self, original: Any, modules: Sequence[Any], inputs: Any, kwargs_tup: Any, devices: Any) -> Any:
        """``parallel_apply`` in this thread, one replica after another."""
        outputs, errors, none = [], [], [None] * len(modules)
        before, self.is_alone = self.is_alone, len(modules) == 1
        try:
            for module, args, kwargs, device in zip(modules, inputs, kwargs_tup or none, devices or none, strict=True):
                index, args = self.index_of(device) or 0, args if isinstance(args, tuple | list) else (args,)
                try:
                    outputs.append(self.run_replica(index, module, args, kwargs or {}))
                except Exception as error:  # on real GPUs the other threads run to their end
                    errors.append(error)
        finally:
            self.is_alone = before
        if errors:
            raise errors[0]
        return outputs
