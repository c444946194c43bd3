"""One call of an operation, kept so that it can be run again on either device."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from dpaudit.core import trees
from dpaudit.core.numerics import is_inexact, wide
from dpaudit.core.paths import root
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import operator_tables
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.core.trees import tensors_in
from dpaudit.ops.evidence import Operand, OpSite
from dpaudit.ops.replay.copies import Copier

NamedTensors = dict[str, torch.Tensor]  # by the name that a finding uses
Outcome = NamedTensors | Exception


def _launch(op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


@dataclass(frozen=True)
class Side:
    """A device, and how an operation is started there."""

    device: torch.device
    launch: private_dispatcher.Handler = _launch


CPU = Side(torch.device("cpu"))


def cotangent(result: torch.Tensor) -> torch.Tensor:
    """Return a fixed, varied gradient to start backward from. Ones would vanish behind a softmax or a norm."""
    noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return noise.to(result.device, result.dtype)


def results_of(op: private_operators.Op, arguments: dict[str, Any], returned: Any) -> NamedTensors:
    """Return by name what a call returned, and what it wrote into its arguments."""
    items = list(returned) if isinstance(returned, tuple | list) else [returned]
    results = {
        f"output {index}" if len(items) > 1 else "output": item
        for index, item in enumerate(items)
        if isinstance(item, torch.Tensor)
    }
    for name in private_operators.written_names(op):
        for path, tensor in trees.tensors(arguments[name], root(name)).items():
            if not any(tensor is item for item in items):
                results[str(path)] = tensor
    return results


@dataclass(frozen=True)
class OpCall:
    """An operator with its arguments, which can be run again on either device."""

    op: private_operators.Op
    arguments: dict[str, Any]  # as they were before the call
    op_site: OpSite
    gpu: torch.device | None  # the one that the model ran it on, if any
    with_gradients: bool = False

    @property
    def name(self) -> str:
        return private_operators.op_name(self.op).removesuffix("_")

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return _by_path(self.arguments)

    def needs_host(self, name: str, tensor: torch.Tensor) -> bool:
        """Return whether an argument stays on the CPU when the operation runs on a GPU."""
        if self.gpu:
            return tensor.is_cpu
        return name == "batch_sizes" or (self.name, name) == (operator_tables.PACK_PADDED_SEQUENCE, "lengths")

    def operands(self) -> tuple[Operand, ...]:
        """Return the layout and dtype of each tensor argument."""
        return tuple(
            Operand(path, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), trees.dtype_name(tensor))
            for path, tensor in self.tensors.items()
        )

    def frozen(self) -> "OpCall":
        """Return the call with its own copies of the arguments, which later operations cannot overwrite."""
        copier = Copier()

        def keep(value: Any) -> Any:
            return copier(value, value.device).requires_grad_(value.requires_grad) if torch.is_tensor(value) else value

        return replace(self, arguments=private_pytree.tree_map(keep, self.arguments))

    def run(self, side: Side, widened: bool = False, noise: float = 0.0, seed: int = 0) -> Outcome:
        """Run on copies of the arguments, and return the results on the CPU, or the exception.

        The copies keep their layout. If ``widened``, they are in double precision instead, with relative ``noise`` on
        each value.
        """
        copier, generator = Copier(), torch.Generator().manual_seed(seed)

        def moved(name: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return wide(value) if widened else value
            if isinstance(value, list | tuple):
                return [moved(name, item) for item in value]
            if not isinstance(value, torch.Tensor):
                return value
            device = CPU.device if self.needs_host(name, value) else side.device
            if widened and is_inexact(value):
                copy = value.detach().to(device, wide(value.dtype), copy=True)
                if noise:
                    copy *= 1 + noise * torch.randn(copy.shape, generator=generator, dtype=torch.float64, device="cpu")
            else:
                copy = copier(value, device)
            return copy.requires_grad_(self.with_gradients and value.requires_grad)

        arguments = {name: moved(name, value) for name, value in self.arguments.items()}
        settings = {"device": side.device, "pin_memory": False}
        if side.device.type == "cpu":
            settings["half_to_float"] = False  # a shortcut that only GPUs have
        arguments |= {name: value for name, value in settings.items() if name in arguments}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._results(side, arguments)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            return error

    def _results(self, side: Side, arguments: dict[str, Any]) -> NamedTensors:
        with torch.set_grad_enabled(self.with_gradients):
            results = results_of(
                self.op, arguments, side.launch(self.op, *private_operators.as_call(self.op, arguments))
            )
        outputs = [result for result in results.values() if result.requires_grad]
        inputs = {path: tensor for path, tensor in _by_path(arguments).items() if tensor.requires_grad}
        if outputs and inputs:
            starts = list(map(cotangent, outputs))
            gradients = torch.autograd.grad(outputs, list(inputs.values()), starts, allow_unused=True)
            results |= {
                f"gradient of {path}": grad for path, grad in zip(inputs, gradients, strict=True) if grad is not None
            }
        return on_cpu(results)


def _by_path(arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {
        str(path): tensor
        for name, value in arguments.items()
        if tensors_in([value])
        for path, tensor in trees.tensors(value, root(name)).items()
    }


def on_cpu(results: NamedTensors) -> NamedTensors:
    """Return the results detached and on the CPU."""
    return {name: result.detach().cpu() for name, result in results.items()}


def preserved(op: private_operators.Op, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments, with copies in place of those whose memory the operation will overwrite."""
    written = {tensor.untyped_storage().data_ptr() for tensor in private_operators.written_tensors(op, (), arguments)}
    if not written:
        return arguments
    copier = Copier()

    def keep(value: Any) -> Any:
        at_risk = isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() in written
        return copier(value, value.device) if at_risk else value

    return private_pytree.tree_map(keep, arguments)


Observer = Callable[[OpCall, Outcome], None]  # gets the model's own outcome, whose tensors it may overwrite
