"""CUDA's half precision on the CPU: the CPU's autocast does the work, and tables bring it nearer to CUDA's."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpaudit.core.torch_private import virtual as private
from dpaudit.core.torch_private.common import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.virtual.machine import Entry, Machine
from dpaudit.virtual.placement import function_name, named, run
from dpaudit.virtual.tags import set_tag, tag_carrier

# Most CPUs lack half-precision kernels for these, or take ten times as long. Rounding the operands, computing in
# float32 and rounding the result is also what tensor cores do.
_HALF_PRECISION = (
    named("linear matmul __matmul__ mm bmm addmm baddbmm addbmm mv addmv addr einsum scaled_dot_product_attention")
    | named("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d multi_head_attention_forward")
    | named("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
)
# CUDA runs these in float32, lest they overflow. The CPU leaves them in half precision.
_SINGLE_PRECISION = (
    named("softmax log_softmax softmin softplus layer_norm group_norm normalize norm cosine_similarity dist renorm")
    | named("sum cumsum cumprod logsumexp exp expm1 log log2 log10 log1p pow __pow__ __rpow__ reciprocal rsqrt")
    | {F.interpolate}
)
# CUDA widens these ones' operands to a common dtype.
_PROMOTED = named("dot vdot tensordot bilinear cross scatter_add index_put") | {torch.linalg.multi_dot}
_NO_HALF_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'")
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def _cast(machine: Machine, values: Any, *dtypes: torch.dtype) -> Any:
    def cast(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in _CASTABLE:
            return value
        result = value
        with no_function_modes():
            for dtype in dtypes:
                result = result.to(dtype)
        if result is not value:
            set_tag(tag_carrier(result), machine.tag_of(value))
        return result

    return private.tree_map(cast, values)


def _in_float32(rounded: bool) -> Callable[..., Any]:
    def handler(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not (torch.is_autocast_enabled("cuda") and machine.on_cpu) or _is_left_alone(args, kwargs):
            return run(machine, func, args, kwargs)
        rounding = [torch.get_autocast_dtype("cuda")] if rounded else []
        args, kwargs = _cast(machine, (tuple(args), kwargs), *rounding, torch.float32)
        with torch.autocast("cpu", enabled=False):
            return _cast(machine, run(machine, func, args, kwargs), *rounding)

    return handler


def _is_left_alone(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    told_dtype = kwargs.get("out") is not None or kwargs.get("dtype") is not None
    return told_dtype or any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in tensors_in(args))


HANDLERS = dict.fromkeys(_HALF_PRECISION, _in_float32(True)) | dict.fromkeys(_SINGLE_PRECISION, _in_float32(False))


def other_way(func: Any, kwargs: dict[str, Any], error: Exception) -> Callable[..., Any] | None:
    """A handler for an operation that failed only because the CPU lacks one of CUDA's kernels."""
    if func is F.scaled_dot_product_attention and not torch.backends.cuda.math_sdp_enabled():
        return sdpa_kernel(SDPBackend.MATH)(HANDLERS[func])
    if func in _PROMOTED and torch.is_autocast_enabled("cuda"):
        return _in_float32(rounded=False)
    missing = _NO_HALF_KERNEL.search(str(error))
    if not missing or function_name(func).endswith("_") or kwargs.get("out") is not None:
        return None

    def widened(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = run(machine, func, *_cast(machine, (tuple(args), kwargs), torch.float32))
        return _cast(machine, result, getattr(torch, missing[1].lower()))

    return widened


def _enter(machine: Machine, original: Any, self: Any) -> Any:
    """CUDA's flags are set as usual, so questions about them get true answers."""
    result = original(self)
    if self.device == "cuda" and machine.on_cpu:
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        twin = torch.autocast("cpu", dtype if enabled else None, enabled)
        machine.autocasts.append((self, twin))
        original(twin)
    return result


def _exit(machine: Machine, original: Any, self: Any, *exception: object) -> Any:
    if machine.autocasts and machine.autocasts[-1][0] is self:
        original(machine.autocasts.pop()[1], *exception)
    return original(self, *exception)


def entries() -> Iterator[Entry]:
    yield torch.autocast, "__enter__", _enter
    yield torch.autocast, "__exit__", _exit
