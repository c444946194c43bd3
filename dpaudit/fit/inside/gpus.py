"""The script's virtual GPUs, with the dispatch mode under them and gradients that cross devices as real ones do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.fit.cuda.autocast import HalfPrecision
from dpaudit.fit.inside.process import Process
from dpaudit.fit.inside.skipping import Skipping, is_for_communication
from dpaudit.virtual.machine import Machine, active
from dpaudit.virtual.script_gpus import ScriptGpus

__tracebackhide__ = True

_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as}
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


@dataclass(slots=True)
class _Call:
    """The torch function that is running."""

    args: Sequence[Any]
    names_device: bool = False
    gpu: int | None = None  # the one that it names


class ForecastGpus(ScriptGpus):
    """Virtual GPUs whose large operations are skipped. Each thread has a shallow copy."""

    computes_values = False

    def __init__(self, process: Process, inherited: str | None) -> None:
        super().__init__(process.settings.gpus, process.session, inherited)
        self.backing, self.on_cpu = torch.device("cpu"), True  # also where there is a real GPU
        self.recording = process
        self.half_precision: HalfPrecision = HalfPrecision(process.ledger)

    def start_thread(self) -> None:
        super().start_thread()
        self._call: _Call | None = None
        self._latest_gpu: int | None = None

    @contextmanager
    def serving_this_thread(self) -> Iterator[None]:
        with super().serving_this_thread(), Skipping(self.recording, self):
            yield

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer, self._call = self._call, None if func in _BACKWARDS else _Call(args)
        try:
            result = super().dispatch(func, args, kwargs)
        finally:
            self._call = outer
        if func in _MOVES:
            self._send_gradient_back(args[0], result)
        return result

    def note_compiled(self) -> None:
        super().note_compiled()
        self.recording.ledger.trace.is_compiled = True

    def index_of(self, device: Any) -> int | None:
        index = super().index_of(device)
        if self._call is not None:
            self._call.names_device, self._call.gpu = True, index
        return index

    def gpu_for(self, operand_gpu: int | None, has_operands: bool) -> int | None:
        """Return the GPU of an operator's results, or None for the host. A tag may later say otherwise."""
        call = self._call
        if call is not None and call.names_device:
            gpu = call.gpu
        elif has_operands:
            gpu = operand_gpu
        elif call is not None:  # a factory inside a function, which takes the device from the function's operands
            indices = (self.tag_of(operand).index for operand in tensors_in(call.args))
            gpu = next((index for index in indices if index is not None), None)
        elif private_autograd.in_backward() or is_for_communication():  # C++ makes it, as DDP's buckets
            gpu = self.current if self._latest_gpu is None else self._latest_gpu
        else:
            gpu = self.current if self.default_type_is_cuda else None
        if gpu is not None:
            self._latest_gpu = gpu
        return gpu

    @contextmanager
    def placing_on(self, gpu: int | None) -> Iterator[None]:
        """Put the results of this block's operators on a GPU, or with None on the host, whatever their operands."""
        outer, self._call = self._call, _Call((), True, gpu)
        try:
            with no_function_modes():
                yield
        finally:
            self._call = outer

    def copy_to(self, tensor: Tensor, gpu: int | None) -> Tensor:
        """Return a tensor on a device, which is the tensor itself if it is there already."""
        with self.placing_on(gpu):
            return Machine.move(self, tensor, gpu)

    def move(self, tensor: Tensor, index: int | None) -> Tensor:
        moved = self.copy_to(tensor, index)
        self._send_gradient_back(tensor, moved)
        return moved

    def _send_gradient_back(self, source: Tensor, moved: Tensor) -> None:
        """Make backward copy a moved tensor's gradient to the source's device. Autograd sees only one device."""
        with no_function_modes():
            node = moved.grad_fn if moved is not source and type(moved) is Tensor else None
        if node is not None and (home := self.tag_of(source).index) != self.tag_of(moved).index:
            node.register_hook(lambda grads, _: (gradient_on(grads[0], home),))

    def replica_source(self, tensor: Tensor) -> Tensor:
        return tensor

    def replica_copy(self, tensor: Tensor, index: int) -> Tensor:
        return self.copy_to(tensor.detach(), index)


def gradient_on(grad: Tensor | None, gpu: int | None) -> Tensor | None:
    """Return a copy of a gradient on a device."""
    if grad is None or not isinstance(machine := active(), ForecastGpus):
        return grad
    with machine.placing_on(gpu):
        return grad.clone()
