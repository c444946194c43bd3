"""Runs a model where it lives, and hands each operation with its outcome to an observer."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from dpaudit import wording
from dpaudit.records import NotChecked
from dpaudit.rules.devices.evidence import Place
from dpaudit.run import frames
from dpaudit.run.ops import steps, table
from dpaudit.run.ops.checks import OpChecks
from dpaudit.run.ops.steps import Observer, Outcome, Side, Step
from dpaudit.run.ops.undo import Undo
from dpaudit.run.torch_private import common, ops
from dpaudit.run.trees import tensors_in

logger = logging.getLogger("dpaudit")

_NOT_ARITHMETIC = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "_pin_memory", "record_stream", "set_", "resize_", "_cudnn_rnn_flatten_weight"),
}
_NEVER_REPEATED = ("c10d", "_c10d_functional", "c10d_functional", "profiler")
_TRANSFERS = ("_to_copy", "copy_")

# An operation that is compared whole runs without its randomness, and with dense gradients.
_WHOLE_SETTINGS = {"dropout": 0.0, "dropout_p": 0.0, "train": True, "sparse": False}


class Replay(OpChecks):
    """The operation checks, and an observer of every operation. Leaving the block undoes writes to older tensors."""

    def __init__(self, model: object, observe: Observer) -> None:
        super().__init__(model)
        self._undo = Undo()
        self.skipped: dict[NotChecked, None] = {}
        self._uses_gpu = False
        self._observe = observe
        self.launched: str | None = None  # the checked operation that is running
        self._forward_places: dict[int, Place | None] = {}  # by autograd node; None: compared with its forward

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._undo.restore)
            stack.enter_context(self)
            stack.enter_context(_EveryOperation(self))
            yield

    def launch(self, op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Backward may repeat forward's operations, for checkpointing.
        whole = ops.name_of(op) in table.COMPARED_WHOLE and not ops.in_backward()
        if whole:
            self._compare_whole(op, ops.named_arguments(op, args, kwargs))
        first_node, self.launched = ops.next_node_number(), ops.name_of(op)
        try:
            return op(*args, **kwargs)
        finally:
            self.launched = None
            if whole:
                self._forward_places |= dict.fromkeys(range(first_node, ops.next_node_number()))

    def _compare_whole(self, op: ops.Op, arguments: dict[str, Any]) -> None:
        arguments |= {name: value for name, value in _WHOLE_SETTINGS.items() if name in arguments}
        with_gradients = torch.is_grad_enabled()
        own_graph = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        place = self.place(op)
        with common.no_dispatch_modes(), torch.inference_mode(False), own_graph, self._shielded(place):
            if step := self._step(op, arguments, place):
                step = replace(step, with_gradients=with_gradients)
                self._observe(step, step.run(Side(step.gpu) if step.gpu else steps.CPU))

    def dispatch(self, op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = ops.named_arguments(op, args, kwargs)
        read = tensors_in(arguments.values())
        self._undo.before(steps.written_tensors(op, arguments))
        step = None
        if (place := self._place_to_compare(op)) is not None:
            with self._shielded(place):
                if step := self._step(op, arguments, place):
                    step = replace(step, arguments=steps.preserved(op, arguments))
        try:
            returned = op(*args, **kwargs)
        except Exception as error:
            if step:
                self._show(step, error)
            raise
        self._undo.after(read, tensors_in([returned]))
        if step and not ops.in_backward() and step.name not in table.INTERCEPTED:
            self.check_size(op, (*args, returned))
        if step and self._are_plain(tensors_in([returned]), step.place):
            self._show(step, steps.results_of(op, arguments, returned))
        return returned

    def _show(self, step: Step, outcome: Outcome) -> None:
        with self._shielded(step.place), ops.unobserved():
            self._observe(step, outcome)

    def _place_to_compare(self, op: ops.Op) -> Place | None:
        if self.launched in table.COMPARED_WHOLE or op.namespace in _NEVER_REPEATED:
            return None
        place = self.place(op)
        if not place.backward:
            self._forward_places.setdefault(ops.next_node_number() - 1, place)
        elif (node := ops.running_node_number()) in self._forward_places:
            if (forward := self._forward_places[node]) is None:
                return None
            if not _in_own_backward():
                place = replace(place, location=forward.location, module=forward.module)
        return place if ops.computes_tensors(op) and ops.name_of(op) not in _NOT_ARITHMETIC else None

    def _step(self, op: ops.Op, arguments: dict[str, Any], place: Place) -> Step | None:
        tensors = tensors_in(arguments.values())
        devices = {tensor.device for tensor in tensors} | set(filter(None, [arguments.get("device")]))
        gpu = next((device for device in devices if device.type == "cuda"), None)
        self._uses_gpu |= gpu is not None
        if (self._uses_gpu and gpu is None) or (len(devices) > 1 and ops.name_of(op) in _TRANSFERS):
            return None  # what a model on the GPU does on the host, it always does there
        return Step(op, arguments, place, gpu) if self._are_plain(tensors, place) else None

    def _are_plain(self, tensors: list[torch.Tensor], place: Place) -> bool:
        plain = all(ops.is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda) for tensor in tensors)
        if not plain:
            self.skipped[NotChecked(place.op, "only plain dense tensors on a CPU or a CUDA GPU are compared")] = None
        return plain

    @contextmanager
    def _shielded(self, place: Place) -> Iterator[None]:
        """Failing to compare one operation, say for lack of memory, must not end the run."""
        try:
            yield
        except Exception as error:
            logger.debug("could not compare %s", place.op, exc_info=True)
            self.skipped[NotChecked(place.op, f"the comparison failed with {wording.error(error)}")] = None


def _in_own_backward() -> bool:
    """Whether the user's code is running this part of backward, as in a custom Function."""
    frame = frames.user_frame(sys._getframe(), stop=ops.backward_caller())
    return frames.standing(frame.f_code.co_filename) < frames.TORCH


class _EveryOperation(common.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self.replay = replay

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ops.is_higher_order(op):
            self.replay.skipped[NotChecked(op.name(), "operations that take functions are not compared")] = None
            return op(*args, **(kwargs or {}))
        with common.no_function_modes(), ops.lazy_flags_honoured():
            if ops.is_composite(op) and all(map(ops.is_dense, tensors_in(args))):
                with self:
                    return ops.run_composite(op, args, kwargs or {}, intercepted=self.replay.launched is None)
            return self.replay.dispatch(op, args, kwargs or {})
