"""Calls the ``Callbacks`` for the script's tensor operations and backward passes, and notes edits of the gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpaudit.compare.events import shards, summaries, weights
from dpaudit.compare.events.batch_data import data_among
from dpaudit.compare.events.callbacks import MODEL, Callbacks
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.races import Races
from dpaudit.compare.events.writes import written_by
from dpaudit.compare.evidence import Origin
from dpaudit.core import trees
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors

__tracebackhide__ = True

_METADATA_READS = frozenset(["__get__", "size", "dim", "numel", "stride", "__len__", "__hash__", "is_floating_point"])
_MOVES = ("_has_compatible_shallow_copy_type", "__set_data__", "__set_grad__")  # what a weight meets here is no batch
_DIVISIONS = ("div", "div_", "__truediv__", "__idiv__", "__itruediv__", "_foreach_div_")
_PRODUCTS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__", "_foreach_mul_")
_PAIRINGS = ("flip", "flipud", "roll")  # by which mixup gives each sample a partner on the same rank
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm", "square", "pow", "__pow__")


def divisor_of(operation: str, args: Any) -> float | None:
    """Return the Python number that this call divides a tensor by, also as a product with its inverse, or None."""
    if len(args) != 2 or type(args[1]) not in (int, float) or not args[1]:
        return None
    if operation in _PRODUCTS:
        return 1 / args[1]
    return args[1] if operation in _DIVISIONS else None


def _is_view(result: Any, operands: list[Tensor]) -> bool:
    storages = set(map(id, map(tag_carrier, operands)))
    return all(id(tag_carrier(tensor)) in storages for tensor in trees.tensors_in([result]))


class Operations(TorchFunctionMode):
    """A torch function mode that sees every operation outside an optimizer's step."""

    def __init__(self, callbacks: Callbacks) -> None:
        super().__init__()
        self._callbacks = callbacks
        self.scale = 1.0  # of the next loss, by a GradScaler
        self._count = 0  # in this step
        self._running_scale: float | None = None  # of the script's running backward, and not torch.autograd.grad
        self._gradients: dict[int, Any] = {}  # their storages, by id
        self._races = Races()

    def stepped(self) -> None:
        """Forget the last step's gradients, and start counting operations anew."""
        self._count, self._gradients, self._races = 0, {}, Races()

    @property
    def _is_traced(self) -> bool:
        return self._callbacks.is_traced and self._count < summaries.MOST_OPERATIONS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        callbacks, operation, kwargs = self._callbacks, getattr(func, "__name__", ""), kwargs or {}
        is_wanted = callbacks.started or callbacks.watches_setup
        if operation in _METADATA_READS or not is_wanted or callbacks.thread.is_stepping or callbacks.is_idle:
            return func(*args, **kwargs)
        if operation == "__set__":
            operation = f"__set_{func.__self__.__name__}__"
        operands = trees.tensors_in((*args, *kwargs.values()))
        written = written_by(operation, operands, kwargs)
        if not callbacks.started:
            result = func(*args, **kwargs)
            with callbacks.working():
                callbacks.on_operation(operation, operands, written, result)
            return result
        if operation == "backward" and operands and not private_autograd.in_backward():
            return self._backward(func, args, kwargs, operands[0])
        if len(operands) > 1 and not callbacks.in_model and torch.is_grad_enabled() and operation not in _MOVES:
            with callbacks.working():
                self._report_data_use(operation, operands, written)
        racing = self._races.writer_of(operands) if self._races else None
        is_pairing = operation in _PAIRINGS and args and not callbacks.in_model and torch.is_grad_enabled()
        result = self._paired(operation, func, args, kwargs) if is_pairing else func(*args, **kwargs)
        with callbacks.working():
            if racing and (written or not _is_view(result, operands)):
                callbacks.facts.race = callbacks.facts.race or racing
            if written and kwargs.get("async_op"):
                self._races.started(operation, written[0], result)
            if divisor := divisor_of(operation, args):
                callbacks.on_division(operation, result, divisor)
            if self._is_traced:
                self._summarise(operation, operands, written, result)
            callbacks.on_operation(operation, operands, written, result)
        return result

    def _paired(self, operation: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Return the result of a ``flip`` or ``roll`` that moves no sample out of its rank's rows."""
        values, chunks = args[0], []
        with self._callbacks.working():
            if (
                private_tensors.has_readable_values(values)
                and values.ndim
                and values.numel()
                and not values.is_complex()
            ):
                chunks = [chunk for chunk in self._callbacks.on_pairing(operation, values) if chunk is not None]
        if len(chunks) < 2:
            return func(*args, **kwargs)
        return torch.cat([func(values[chunk], *args[1:], **kwargs) for chunk in chunks])[torch.cat(chunks).argsort()]

    def _report_data_use(self, operation: str, operands: list[Tensor], written: list[Tensor]) -> None:
        """Call ``on_data_used`` if the operation combines data with a tensor that needs a gradient."""
        with private_modes.no_function_modes():
            learning = next((operand for operand in operands if operand.requires_grad), None)
            is_weight = learning is not None and learning.is_leaf
        read = [operand for operand in operands if not (written and operand is written[0])]
        if learning is not None and (data := data_among(read)):
            self._callbacks.on_data_used(operation, data, None if is_weight else learning)

    def _summarise(self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any) -> None:
        """Note an operation that edits a gradient or takes its norm; of any other, pass on a summary of the result."""
        callbacks = self._callbacks
        if written and self._has_gradient([*written, *operands[:2]]):
            callbacks.facts.edits.append(Origin("edit", here(), operation))
        elif operation == "__set_grad__" and operands[1:] and self._gradients:  # a flat shard's, as in ZeRO
            self._gradients |= {id(storage): storage for storage in map(tag_carrier, operands[1:])}
        elif operation in _NORMS and self._has_gradient(operands[:1]):
            callbacks.facts.norm_at = callbacks.facts.norm_at or here()
        elif isinstance(result, Tensor) and torch.is_grad_enabled():
            self._count += 1
            if summary := summaries.summary(result, operands):
                callbacks.note_dtypes(result.dtype)
                summaries.follow_gradient(result, summary.gradient, lambda: self._running_scale)
                callbacks.on_traced_result(operation, summary, operands, result)

    def model_returned(self, outputs: list[Tensor]) -> None:
        """Pass on summaries of a model's outputs. Under DataParallel they are all that is seen of its forward."""
        for output in outputs if self._is_traced and torch.is_grad_enabled() else ():
            if (summary := summaries.summary(output, ())) and summary.size > 1:
                self._callbacks.on_traced_result(MODEL, summary, [], output)

    def _has_gradient(self, tensors: list[Tensor]) -> bool:
        return any(id(tag_carrier(tensor)) in self._gradients for tensor in tensors)

    def _backward(self, func: Any, args: Any, kwargs: Any, loss: Tensor) -> Any:
        """Run backward. Note the loss before it, and a sketch of the gradients after it."""
        callbacks, facts, scale = self._callbacks, self._callbacks.facts, self.scale
        with callbacks.working(), private_dispatcher.unobserved():
            if callbacks.has_overflowed:  # those gradients were dropped, so this backward does not add to them
                facts.loss, facts.edits, facts.earlier_edits, callbacks.has_overflowed = 0.0, [], [], False
            facts.loss += float(private_dtensor.local_part(loss).detach().real.sum()) / self.scale
            facts.backward_at, self.scale = here(), 1.0
        if self._is_traced:
            with callbacks.working():
                callbacks.before_traced_backward(loss)
        self._running_scale = scale
        try:
            result = func(*args, **kwargs)
        finally:
            self._running_scale = None
        with callbacks.working():
            callbacks.after_backward()
            if self._is_traced:
                facts.earlier_edits += facts.edits
                named = weights.gradients(callbacks.models.tensors())
                gradients = list(named.values())
                facts.sketch, facts.squares, facts.edits = summaries.sketch(gradients), shards.squares(named), []
                self._gradients = {id(storage): storage for storage in map(tag_carrier, gradients)}
        return result
