"""Makes Triton's interpreter compute as a GPU does, where it would fail or give other numbers.

It keeps bfloat16 as 16-bit integers, and would add and multiply those. It leaves a kernel's float arguments as Python
floats, and it has no libdevice. A *handle* is its pair of a NumPy array and a Triton dtype.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from dpaudit.core.imports import Row
from dpaudit.core.patches import Patch
from dpaudit.virtual.stand_ins import without_gpu

__tracebackhide__ = True

# The functions of libdevice, each with the name of the same function in torch.
_SAME_NAMES = "abs floor ceil trunc sqrt rsqrt exp exp2 expm1 log log2 log10 log1p pow hypot fmod copysign nextafter"
_SAME_NAMES += " sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma isnan isinf"
_LIBDEVICE = {
    **{name: name for name in _SAME_NAMES.split()},
    **{f"fast_{name}f": name for name in ("sin", "cos", "tan", "tanh", "exp", "log", "log2", "log10", "pow")},
    **{"fast_dividef": "div", "div_rn": "div", "sqrt_rn": "sqrt", "rint": "round", "nearbyint": "round"},
}


@functools.cache
def interpreter() -> Any:
    """Return the module of Triton's interpreter."""
    return importlib.import_module("triton.runtime.interpreter")


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, interpreter().TensorHandle) and value.dtype.scalar.is_bf16()


def _widened(value: Any) -> Any:
    """Return a bfloat16 handle as float32, and anything else as it is."""
    if not _is_bfloat16(value):
        return value
    return type(value)((value.data.astype(np.uint32) << 16).view(np.float32), interpreter().tl.float32)


def _narrowed(handle: Any) -> Any:
    """Return a float32 handle rounded to the nearest bfloat16, and any other, such as a comparison's, as it is."""
    if handle.data.dtype != np.float32:
        return handle
    bits = handle.data.view(np.uint32)
    rounded = np.where(np.isnan(handle.data), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return type(handle)(rounded.astype(np.uint16), interpreter().tl.bfloat16)


def _in_float32(operation: Any) -> Any:
    """Return an elementwise operation of the interpreter that computes on bfloat16 in float32, and rounds."""

    def compute(*args: Any) -> Any:
        return _narrowed(operation(*map(_widened, args))) if any(map(_is_bfloat16, args)) else operation(*args)

    return compute


def _cast(cast: Any) -> Any:
    def convert(builder: Any, source: Any, target: Any) -> Any:
        if target.scalar.is_bf16():
            return _narrowed(cast(builder, _widened(source), interpreter().tl.float32))
        return cast(builder, _widened(source), target)

    return convert


def _reduction(apply: Any) -> Any:
    """Return the interpreter's reductions and scans, made to accumulate bfloat16 in float32."""

    def compute(operation: Any, inputs: Any) -> Any:
        if not isinstance(inputs, tuple):
            return apply(operation, inputs)  # it comes back here with a tuple
        language, dtypes = interpreter().tl, [tensor.dtype for tensor in inputs]
        results = apply(operation, tuple(x.to(language.float32) if x.dtype.is_bf16() else x for x in inputs))
        return tuple(x.to(dtype) if dtype.is_bf16() else x for x, dtype in zip(results, dtypes, strict=True))

    return compute


def _argument(convert: Any) -> Any:
    """Return the interpreter's conversion of a kernel's argument, in which a float becomes a float32 scalar."""

    def converted(value: Any) -> Any:
        module = interpreter()
        if not isinstance(value, float):
            return convert(value)
        return module.tl.tensor(module.interpreter_builder.get_fp32(value), module.tl.float32)

    return converted


def _bfloat16_constant(builder: Any, value: float) -> Any:
    return _narrowed(builder.get_fp32(value))


def patches() -> Iterator[Patch]:
    """Yield the patches of the interpreter."""
    module = interpreter()
    builder = module.InterpreterBuilder
    yield from (Patch(builder, name, _in_float32) for name in ("unary_op", "binary_op", "ternary_op", "create_fma"))
    yield Patch(builder, "create_dot", lambda dot: lambda *args: dot(*map(_widened, args)))
    yield Patch(builder, "cast_impl", _cast)
    yield Patch(builder, "get_bf16", lambda _: _bfloat16_constant, is_class=True, is_new=True)
    yield Patch(module.ReduceScanOpInterface, "apply", _reduction)
    yield Patch(module, "_implicit_cvt", _argument)


def _by_torch(function: Callable[..., torch.Tensor], original: Any, *operands: Any) -> Any:
    """Compute a function of libdevice on Triton's tensors or on numbers, and return Triton's tensor."""
    module, language = interpreter(), interpreter().tl
    tensors = [module.interpreter_semantic.to_tensor(operand) for operand in operands]
    dtype = language.float64 if any(tensor.dtype.is_fp64() for tensor in tensors) else language.float32
    result = function(*(torch.from_numpy(np.array(tensor.to(dtype).handle.data)) for tensor in tensors)).numpy()
    dtype = language.int1 if result.dtype == bool else dtype
    is_block = any(tensor.type.is_block() for tensor in tensors)
    kind = language.block_type(dtype, list(result.shape)) if is_block else dtype
    computed = language.tensor(module.TensorHandle(result, dtype), kind)
    return computed.to(tensors[0].dtype) if function is torch.abs else computed  # only that one takes integers


def libdevice_rows() -> Iterator[Row]:
    """Yield the patches of libdevice's functions, for both modules that have them."""
    for name, torchs_name in _LIBDEVICE.items():
        replace = without_gpu(functools.partial(_by_torch, getattr(torch, torchs_name)))
        yield from ((f"triton.language.extra{backend}.libdevice", name, replace) for backend in ("", ".cuda"))
