"""The temporaries that CUDA's kernels hold while they run, by the rules of their source in ATen.

Operators are named without their leading and trailing underscores. One that is neither elementwise nor named here is
*unknown*, and gets an allowance that widens the error band. The tests hold the rules to what a GPU allocated.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.fit.allocator import rounded_up
from dpaudit.fit.inside.layouts import CHANNELS_LAST, is_channels_last

Arguments = dict[str, Any]


def _names(text: str) -> set[str]:
    return set(text.split())


def _with_backward(text: str) -> set[str]:
    return {f"{name}{suffix}" for name in text.split() for suffix in ("", "_backward")}


# They read any strides, and allocate nothing of an operand's size.
_IN_PLACE = _names(
    """to_copy copy clone cat stack fill zero zeros ones full empty empty_strided arange linspace eye scalar_tensor rand
    randn randint normal uniform bernoulli random exponential native_dropout native_dropout_backward index index_select
    gather scatter scatter_add index_add index_copy index_fill masked_fill where tril triu flip repeat constant_pad_nd
    select_backward slice_backward diagonal_backward unfold_backward as_strided_scatter slice_scatter select_scatter
    grouped_mm embedding_bag embedding_bag_forward_only embedding aminmax
    all any norm local_scalar_dense is_all_true is_any_true equal lift_fresh unsafe_view
    unsafe_split unsafe_split_with_sizes split_with_sizes_copy chunk_cat fused_adam fused_adamw fused_sgd fused_adagrad
    amp_update_scale nonzero pack_padded_sequence unsafe_index floor_divide complex polar dot mv
    addmv addr mse_loss_backward huber_loss_backward smooth_l1_loss_backward binary_cross_entropy_backward
    log_sigmoid_forward log_sigmoid_backward prelu_kernel prelu_kernel_backward repeat_interleave bucketize searchsorted
    bincount histc isin weight_norm_interface weight_norm_interface_backward scaled_dot_product_flash_attention
    scaled_dot_product_efficient_attention native_batch_norm_backward reflection_pad1d_backward"""
) | _with_backward(
    "gelu silu mish elu leaky_relu hardtanh hardswish hardsigmoid softplus glu threshold upsample_linear1d"
)
# They first make a contiguous copy of each operand that is not.
_NEED_CONTIGUOUS = _names(
    """softmax safe_softmax log_softmax softmax_backward_data log_softmax_backward_data nll_loss_forward topk cumsum
    nll_loss_backward nll_loss2d_forward nll_loss2d_backward cumprod im2col col2im embedding_dense_backward
    adaptive_avg_pool3d avg_pool3d reflection_pad1d reflection_pad2d upsample_bicubic2d_backward kthvalue logcumsumexp
    upsample_trilinear3d_backward cummax cummin"""
) | _with_backward("native_layer_norm native_group_norm ctc_loss adaptive_max_pool2d upsample_nearest3d")
# The same, but they also take the channels-last format.
_NEED_DENSE = _names("native_batch_norm") | _with_backward(
    """max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool3d upsample_nearest1d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    grid_sampler_2d grid_sampler_3d pixel_shuffle pixel_unshuffle"""
)
# They hold this many tensors of their first operand's size.
_COPIES = {
    **dict.fromkeys(("softmax_backward_data", "logsumexp", "multinomial", "im2col"), 1),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), 1),
    "binary_cross_entropy_with_logits": 2,
    "euclidean_dist": 2,
    "binary_cross_entropy": 0,
}
PRODUCTS = _names("mm addmm bmm baddbmm")

# An H100's, on which the number of blocks in a reduction depends.
_RESIDENT_THREADS = 132 * 2048
_PAIR = 16  # bytes of a value with its index, or of a mean with its variance and count


def _power_of_two_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _reduction(arguments: Arguments, results: Sequence[Tensor], accumulator: int = 0) -> Iterator[int]:
    """Yield a reduction's cast of its operand, and the partial sums of one over outer axes, such as a bias's.

    ``accumulator`` is the bytes of a partial result that is more than a number, such as a maximum with its index.
    """
    x, result, dims = arguments["self"], results[0], arguments.get("dim")
    if not accumulator and x.dtype != result.dtype and not (x.itemsize == 2 and result.dtype is torch.float32):
        yield x.numel() * result.itemsize
    axes = {axis % max(x.dim(), 1) for axis in ([dims] if isinstance(dims, int) else dims or range(x.dim()))}
    innermost = min((axis for axis in range(x.dim()) if x.shape[axis] > 1), key=x.stride, default=None)
    if innermost is None or innermost in axes or not x.numel():
        return
    # From setReduceConfig in Reduce.cuh.
    outputs, inputs, vector = result.numel(), x.numel() // result.numel(), math.gcd(x.shape[innermost], 4)
    columns, most_threads = _power_of_two_below(outputs // vector), 512 // vector
    height = min(_power_of_two_below(inputs), most_threads // min(columns, 32))
    width = min(columns, most_threads // height)
    per_thread, grid = -(-inputs // height), -(-outputs // vector // width)
    if per_thread >= 256 and grid <= (full_grid := _RESIDENT_THREADS // (width * height)):
        blocks = max(min(-(-full_grid // grid), -(-per_thread // 16)), -(-per_thread // 256))
        if blocks > 1:
            yield max(accumulator, result.itemsize, 4) * outputs * blocks * width * vector


def _extreme(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield what ``max`` and ``min`` hold: partial results along an axis, or a contiguous copy of the whole."""
    if "dim" in arguments:
        yield from _reduction(arguments, results, _PAIR)
    elif "other" not in arguments and not arguments["self"].is_contiguous():
        yield arguments["self"].nbytes


def _convolution(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield a copy of each operand that is not in the format which the input or the weight decides."""
    is_last = is_channels_last(arguments["input"]) or is_channels_last(arguments["weight"])
    for operand in (arguments[name] for name in ("input", "weight", "grad_output") if name in arguments):
        memory_format = CHANNELS_LAST[operand.dim()] if is_last else torch.contiguous_format
        if not operand.is_contiguous(memory_format=memory_format):
            yield operand.nbytes


def _upsample_3d(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield a contiguous result, which is then copied to one in the channels-last format."""
    if not results[0].is_contiguous():
        yield results[0].nbytes


def _roll(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield the result of the previous axis, or a contiguous copy."""
    if len(arguments["shifts"]) > 1 or not arguments["self"].is_contiguous():
        yield arguments["self"].nbytes


def _product(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield a copy of each matrix that cuBLAS can read neither by rows nor by columns."""
    for matrix in [value for value in arguments.values() if isinstance(value, Tensor) and value.dim() > 1][-2:]:
        (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows = (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1)
        if not (by_rows or ((row_step == 1 or rows == 1) and (column_step >= rows or columns == 1))):
            yield matrix.nbytes


def _embedding_backward(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield the sorted indices, and the sums of their runs of ten."""
    if (count := arguments["indices"].numel()) > 3072:
        rows, width = results[0].shape
        yield from [8 * count] * 3
        yield (count // 10 + min(count, rows)) * width * 4


def _index_put(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield the linear indices that an accumulating ``index_put`` sorts, and a contiguous copy of the values."""
    if arguments["accumulate"]:
        indices = [index for index in arguments["indices"] if index is not None]
        yield from [8 * max(index.numel() for index in indices)] * 5
        yield 0 if arguments["values"].is_contiguous() else arguments["values"].nbytes


def _sort(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield the buffers of the radix sort, which rows that fit in shared memory do without."""
    x = arguments["self"]
    if x.dim() and x.shape[arguments["dim"]] > 4096:
        extra = int(x.numel() > x.shape[arguments["dim"]])  # for several rows
        yield from ((1 + extra) * x.nbytes, (2 + extra) * 8 * x.numel())


def _attention_backward(arguments: Arguments, results: Sequence[Tensor]) -> Iterator[int]:
    """Yield the queries' gradient in float32, and for grouped queries the gradients of each copy of key and value."""
    query, key = arguments["query"], arguments["key"]
    batch, heads, length, width = query.shape
    yield 4 * batch * heads * rounded_up(length, 64) * (rounded_up(width, 32) + 1)
    if heads != key.shape[1]:
        yield 2 * key.nbytes * heads // key.shape[1]


_RULES: dict[str, Callable[[Arguments, Sequence[Tensor]], Iterator[int]]] = {
    **dict.fromkeys(("sum", "mean", "nansum", "linalg_vector_norm", "amax", "amin", "prod", "logsumexp"), _reduction),
    **dict.fromkeys(_names("argmax argmin var std var_mean std_mean"), partial(_reduction, accumulator=_PAIR)),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("upsample_nearest3d", "upsample_trilinear3d_backward"), _upsample_3d),
    "roll": _roll,
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("index_put", "index_put_impl"), _index_put),
    **dict.fromkeys(("embedding_dense_backward", "embedding_bag_backward"), _embedding_backward),
    "sort": _sort,
    "scaled_dot_product_flash_attention_backward": _attention_backward,
    "scaled_dot_product_efficient_attention_backward": _attention_backward,
}


def oversized() -> set[str]:
    """Return the operators whose result is cut out of a storage of their first operand's size, which stays allocated.

    That depends on the release of torch, and is the same for the CPU's kernels.
    """
    x = torch.ones(1, 9, 16, device="cpu")
    results = {loss.__name__: loss(x, x) for loss in (F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy)}
    results["col2im"] = F.fold(x, 6, 3)
    return {name for name, result in results.items() if result.untyped_storage().nbytes() > result.nbytes}


def has_none(name: str) -> bool:
    """Return whether an operator is known to allocate nothing but its results."""
    return name in _IN_PLACE or "foreach" in name or name.endswith("_like") or name.startswith("new_")


def is_known(name: str) -> bool:
    """Return whether ``sizes`` knows an operator's temporaries."""
    return any(name in names for names in (_NEED_CONTIGUOUS, _NEED_DENSE, _COPIES, _RULES))


def sizes(name: str, arguments: Arguments, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Iterator[int]:
    """Yield the bytes of each temporary of a call, apart from cuDNN's workspaces."""
    if name in _NEED_CONTIGUOUS or name in _NEED_DENSE:
        scattered = (operand for operand in operands if not operand.is_contiguous())
        yield from (tensor.nbytes for tensor in scattered if name in _NEED_CONTIGUOUS or not is_channels_last(tensor))
    if arguments.get("reduction") != 0:  # an unreduced loss returns that tensor
        yield from [operands[0].nbytes] * _COPIES.get(name, 0)
    if rule := _RULES.get(name):
        yield from rule(arguments, results)
