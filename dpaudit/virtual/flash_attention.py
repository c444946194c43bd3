"""Computes the functions of the ``flash_attn`` package with torch's ``scaled_dot_product_attention``.

Their tensors are ``(batch, position, head, feature)``. The ``varlen`` forms join all sequences along the first axis,
and ``cu_seqlens`` says where each begins. The names of the arguments are FlashAttention 2's.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.core import widening
from dpaudit.core.imports import Row
from dpaudit.virtual import rules
from dpaudit.virtual.machine import active, cannot_emulate
from dpaudit.virtual.stand_ins import StandIn, without_gpu

__tracebackhide__ = True

_STAND_IN = StandIn("FlashAttention", "torch's scaled_dot_product_attention")
_NO_WINDOW = (-1, -1)
_TRANSFORMERS = "transformers.modeling_flash_attention_utils"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """Return the attention of ``q`` to ``k`` and ``v``, which may have fewer heads."""
    if return_attn_probs:
        raise cannot_emulate("FlashAttention's return_attn_probs")
    is_half = q.dtype in (torch.float16, torch.bfloat16) or widening.is_on()
    if (machine := active()) and not (q.dtype == k.dtype == v.dtype and is_half):
        error = RuntimeError("FlashAttention only support fp16 and bf16 data type")
        machine.reject(error, rules.flash_attention_dtypes([str(tensor.dtype) for tensor in (q, k, v)]))
    _STAND_IN.note()
    query, key, value = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if (group := q.size(2) // k.size(2)) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scale = q.size(3) ** -0.5 if softmax_scale is None else softmax_scale
    is_plain = tuple(window_size) == _NO_WINDOW and not softcap and alibi_slopes is None
    with torch.autocast("cuda", enabled=False):
        if is_plain and (q.size(1) == k.size(1) or not causal):
            result = F.scaled_dot_product_attention(query, key, value, None, dropout_p, causal, scale=scale)
        else:
            query, key, value = query.float(), key.float(), value.float()
            window = window_size[0], 0 if causal else window_size[1]
            bias, sees_any = _bias(query, key, scale, window, softcap, alibi_slopes)
            result = F.scaled_dot_product_attention(query, key, value, bias, dropout_p, scale=scale) * sees_any
    return result.to(q.dtype).transpose(1, 2).contiguous()


def _bias(
    query: Tensor, key: Tensor, scale: float, window: tuple[int, int], softcap: float, slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return what to add to the scores, and whether each query sees a key. The last query and key are level."""
    queries, keys = (torch.arange(-tensor.size(2), 0, device=query.device) for tensor in (query, key))
    ahead = keys - queries[:, None]
    is_seen = ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
    sees_any = is_seen.any(1, keepdim=True)
    bias = query.new_zeros(ahead.shape).masked_fill(sees_any & ~is_seen, -torch.inf)
    if slopes is not None:
        bias = bias - slopes.view(-1, query.size(1), 1, 1) * ahead.abs()
    if softcap:
        scores = query @ key.mT * scale
        bias = bias + (softcap * (scores / softcap).tanh() - scores)
    return bias, sees_any


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """Return the attention within each of the joined sequences."""
    if block_table is not None:
        raise cannot_emulate("FlashAttention's paged cache")

    def sequences(tensor: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        """Split it. The last part is what lies past the last sequence."""
        return tensor[None].split(
            [end - start for start, end in itertools.pairwise([*starts.tolist(), len(tensor)])], 1
        )

    *queries, rest = sequences(q, cu_seqlens_q)
    keys, values, results = sequences(k, cu_seqlens_k), sequences(v, cu_seqlens_k), []
    for number, query in enumerate(queries):
        slopes = alibi_slopes[number] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        options = dropout_p, softmax_scale, causal, window_size, softcap, slopes, deterministic, return_attn_probs
        is_empty = not (query.numel() and keys[number].numel())
        results.append(query * 0 if is_empty else flash_attn_func(query, keys[number], values[number], *options))
    return torch.cat([*results, torch.zeros_like(rest)], 1)[0]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the attention for queries, keys and values that are stacked before the heads."""
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the attention for keys and values that are stacked before the heads."""
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    """Return the attention within joined sequences, for stacked queries, keys and values."""
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the attention within joined sequences, for stacked keys and values."""
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Tensor:
    """Refuse the kernel for decoding. Scripts that only train import it too."""
    raise cannot_emulate("flash_attn_with_kvcache")


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    """Return these rows."""
    return values[indices]


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Return the joined sequences, their tokens' flat positions, ``cu_seqlens``, the longest length and all lengths."""
    lengths = attention_mask.sum(1, dtype=torch.int32)
    positions = attention_mask.flatten().nonzero()[:, 0]
    starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[positions], positions, starts, int(lengths.max()), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Return joined sequences as a batch that is padded with zeros."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


_KERNELS = {name: function for name, function in list(globals().items()) if name.startswith("flash_attn_")}
MODULES: dict[str, dict[str, Any]] = {
    "flash_attn": {**_KERNELS, "__version__": "2.8.3"},
    "flash_attn.flash_attn_interface": _KERNELS,
    "flash_attn.bert_padding": {function.__name__: function for function in (index_first_axis, unpad_input, pad_input)},
}


def _transformers_choice(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the attention that a model of transformers is to use, without looking for a package or a Hub kernel."""
    if "flash" in str(attn_implementation) and getattr(model, "_supports_flash_attn", False):
        return "flash_attention_2"
    return original(model, attn_implementation, *args, **kwargs)


def _transformers_kernels(original: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Return the functions that transformers would import from ``flash_attn``."""
    for_decoding = [None] if hasattr(sys.modules[_TRANSFORMERS], "_flash_with_kvcache_fn") else []
    return flash_attn_func, flash_attn_varlen_func, *for_decoding, pad_input, unpad_input


def rows() -> Iterator[Row]:
    """Yield the patches for an installed ``flash_attn``, and for transformers, which needs none."""
    for name, function in _KERNELS.items():
        replace = without_gpu(lambda original, *args, function=function, **kwargs: function(*args, **kwargs))
        yield "flash_attn.flash_attn_interface", name, replace
    choice = "PreTrainedModel._check_and_adjust_attn_implementation"
    yield "transformers.modeling_utils", choice, without_gpu(_transformers_choice)
    yield _TRANSFORMERS, "_lazy_imports", without_gpu(_transformers_kernels)
