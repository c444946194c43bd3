"""Enforces the limits of cuDNN's recurrent layers, which the CPU's kernels do not have."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.trees import tensors_in
from dpaudit.report.records import Finding
from dpaudit.virtual import kernels, rules
from dpaudit.virtual.machine import Machine, active
from dpaudit.virtual.operators import function_name
from dpaudit.virtual.placement import RECURRENT

__tracebackhide__ = True

_NOT_IN_EVAL = "cudnn RNN backward can only be called in training mode"
_NO_DOUBLE_BACKWARD = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN RNNs"
)


class _NoSecondDerivative(torch.autograd.Function):
    """An identity whose backward refuses a double backward.

    It is put before the layer's backward, with the layer's inputs, so that each second derivative passes through it.
    """

    @staticmethod
    def forward(ctx: Any, refuse: Callable[[], None], grad: Tensor, *inputs: Tensor) -> Tensor:
        ctx.refuse = refuse
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.refuse()
        return None, grad, *(None for _ in ctx.needs_input_grad[2:])


def _recurrent(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an RNN, LSTM or GRU and return its outputs.

    It refuses a hidden state that is not contiguous, a backward in eval mode, and a double backward.
    """
    emulated = machine.is_strict and machine.on_cpu and torch.backends.cudnn.enabled and not kwargs
    if not emulated or machine.tag_of(args[0]).index is None:
        return kernels.run_by_table(machine, func, args, kwargs)
    is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    initial_state, training = (args[2], args[7]) if is_packed else (args[1], args[6])
    layer, site = function_name(func), frames.current_site()
    for name, state in zip(("hx", "cx"), tensors_in([initial_state]), strict=False):
        if not state.is_contiguous():
            machine.reject(RuntimeError(f"rnn: {name} is not contiguous"), rules.strided_state(layer))
    outputs = kernels.run_by_table(machine, func, args, kwargs)
    inputs = [tensor for tensor in tensors_in(args) if tensor.requires_grad]

    def reject(error: Exception, finding: Finding) -> None:
        if (current_machine := active()) is not None:
            is_known = frames.code_owner(site[0].co_filename) < frames.TORCH
            current_machine.reject(error, replace(finding, location=frames.location(site)) if is_known else finding)

    def refuse() -> None:
        reject(NotImplementedError(_NO_DOUBLE_BACKWARD), rules.double_backward(layer))

    def before_backward(grads: tuple[Tensor | None, ...]) -> Any:
        if not training:
            reject(RuntimeError(_NOT_IN_EVAL), rules.backward_in_eval(layer))
        if torch.is_grad_enabled():
            return tuple(None if grad is None else _NoSecondDerivative.apply(refuse, grad, *inputs) for grad in grads)
        return None

    for node in {output.grad_fn for output in outputs} - {None}:
        node.register_prehook(before_backward)
    return outputs


HANDLERS = dict.fromkeys(RECURRENT, _recurrent)
