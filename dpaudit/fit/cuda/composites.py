"""The parts that composite operators have on CUDA, where those differ from the CPU's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.operators import Op, is_composite
from dpaudit.fit.cards import Card
from dpaudit.fit.cuda import recurrent
from dpaudit.fit.inside.ledger import Ledger, gpu_of

__tracebackhide__ = True

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_AMPERE, _HOPPER = (8, 0), (9, 0)
_WIDEST_HEAD = 256  # that FlashAttention takes


class _Fused(torch.autograd.Function):
    """A kernel that keeps some tensors for backward, which makes the inputs' gradients in a workspace of some bytes."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]], workspace: int, *inputs: Any
    ) -> Any:
        outputs, kept = run()
        ctx.workspace = workspace
        ctx.save_for_backward(*kept)
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in inputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _ = ctx.saved_tensors  # an activation checkpoint recomputes them now
        with no_function_modes():
            wanted = zip(ctx.shapes, ctx.needs_input_grad[2:], strict=True)
            results = [grads[0].new_empty(shape) if is_needed else None for shape, is_needed in wanted]
            grads[0].new_empty(ctx.workspace, dtype=torch.uint8)
        return None, None, *results


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    return torch.native_dropout(x, p, True)[0] if train and 0 < p < 1 and x.numel() else NotImplemented


def _softmax(widening: Op, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    return widening(x, dim, True) if x.dtype is torch.float16 and dtype is torch.float32 else NotImplemented


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if not private_tensors.is_plain(x) or (weight is not None and weight.dtype != x.dtype):
        return NotImplemented

    def run() -> tuple[list[Tensor], list[Tensor]]:
        return [x.clone()], [x, x.new_empty(x.shape[: -len(shape)], dtype=torch.float32)]

    return _Fused.apply(run, 0, x, weight)[0]


def _cell(kept_gates: int, x: Tensor, state: Any, input_weight: Tensor, state_weight: Tensor, *biases: Any) -> Any:
    """Run an LSTMCell or GRUCell, whose gates CUDA computes in one kernel."""
    states = list(state) if isinstance(state, list | tuple) else [state]
    gates = x @ input_weight.t(), states[0] @ state_weight.t()

    def run() -> tuple[list[Tensor], list[Tensor]]:
        outputs = [gates[0].narrow(1, 0, states[0].shape[1]).clone() for _ in states]
        workspace = gates[0].new_empty(len(x), kept_gates * states[0].shape[1])
        return outputs, [workspace, *gates, states[-1], *outputs[1:]]

    outputs = _Fused.apply(run, 0, *gates, states[-1], *biases)
    return outputs if len(states) > 1 else outputs[0]


def _padded(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return F.pad(tensor, (0, missing)) if missing else tensor


def _require(ledger: Ledger, capability: tuple[int, int]) -> None:
    ledger.trace.least_capability = max(ledger.trace.least_capability, capability)


def _attention(
    ledger: Ledger,
    card: Card,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **grouping: bool,
) -> Tensor:
    """Run ``scaled_dot_product_attention`` with the kernel that the card would choose, and return its result."""
    enabled, mask, width = torch.backends.cuda, attn_mask, query.shape[-1]
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), float("-inf")))
    operands = query, key, value
    is_fusable = all(operand.dim() == 4 and operand.stride(-1) == 1 and operand.numel() for operand in operands)
    is_fusable = is_fusable and len(query) == len(key) == len(value)
    is_half = query.dtype is torch.float16 or (query.dtype is torch.bfloat16 and card.capability >= _AMPERE)
    is_grouped = is_fusable and query.shape[1] != key.shape[1]
    if is_fusable and is_half and width <= _WIDEST_HEAD and card.capability >= _AMPERE:
        is_square = not is_causal or query.shape[2] == key.shape[2]
        if enabled.flash_sdp_enabled() and mask is None and value.shape[-1] == width and is_square:
            _require(ledger, _AMPERE)
            if not private_memory.has_meta_kernel(private_memory.flash_attention):
                return _fused_attention(query, key, value, None)
            padded = [_padded(operand, 8) for operand in operands]
            result = private_memory.flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
            return result[..., :width] if width % 8 else result
        has_cudnn = card.capability >= _HOPPER and enabled.cudnn_sdp_enabled() and torch.__version__ >= "2.9"
        if has_cudnn and is_grouped and not width % 8 and mask is not None and not mask.requires_grad:
            _require(ledger, _HOPPER)
            return _fused_attention(query, key, value, mask)  # only cuDNN's takes a mask and grouped queries
    is_aligned = not (width % (8 if is_half else 4) or value.shape[-1] % (8 if is_half else 4))
    is_efficient = is_fusable and is_aligned and not is_grouped and (is_half or query.dtype is torch.float32)
    if is_efficient and enabled.mem_efficient_sdp_enabled():
        if query.dtype is torch.bfloat16:
            _require(ledger, _AMPERE)
        if mask is not None:
            mask = _padded(mask, 8)[..., : mask.shape[-1]].expand(*query.shape[:3], key.shape[2])
        if not private_memory.has_meta_kernel(private_memory.efficient_attention):
            return _fused_attention(query, key, value, mask)
        needs_grad = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        return private_memory.efficient_attention(*operands, mask, needs_grad, dropout_p, is_causal, scale=scale)[0]
    return private_memory.math_attention(*operands, mask, dropout_p, is_causal, scale=scale, **grouping)[0]


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Allocate what a fused attention kernel does, without calling one, and return the result."""

    def run() -> tuple[list[Tensor], list[Tensor]]:
        is_square = query.shape[-1] == value.shape[-1]
        result = query.clone() if is_square else query[..., :1].repeat(1, 1, 1, value.shape[-1])
        sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        return [result], [query, key, value, result, sums, *([] if mask is None else [mask])]

    return _Fused.apply(run, 4 * query.numel(), query, key, value, mask)[0]


def _on_gpus_only(op: Op, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel that leaves host tensors, and the calls that ``kernel`` declines, to the CPU's parts."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            is_on_gpu = gpu_of(tag_carrier(args[0])) is not None and not args[0].is_nested
            result = kernel(*args, **kwargs) if is_on_gpu else NotImplemented
            return private_memory.decompose(op, *args, **kwargs) if result is NotImplemented else result

    return run


def kernels(ledger: Ledger, card: Card) -> dict[Op, Callable[..., Any]]:
    """Return the kernel for each composite operator that has other parts on CUDA."""
    by_operator: dict[Op, Callable[..., Any]] = {
        aten.dropout.default: _dropout,
        aten.softmax.int: partial(_softmax, private_memory.widening_softmax),
        aten.log_softmax.int: partial(_softmax, private_memory.widening_log_softmax),
        aten.scaled_dot_product_attention.default: partial(_attention, ledger, card),
        aten.lstm_cell.default: partial(_cell, 4),
        aten.gru_cell.default: partial(_cell, 5),
        **recurrent.kernels(ledger),
    }
    if private_memory.HAS_FUSED_RMS_NORM:
        by_operator[aten.rms_norm.default] = _rms_norm
    return {op: _on_gpus_only(op, kernel) for op, kernel in by_operator.items() if is_composite(op)}
