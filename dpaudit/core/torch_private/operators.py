"""Private names of aten operators: their schemas, and the groups of them that dpaudit treats alike."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private.tensors import set_data
from dpaudit.core.trees import tensors_in

_C: Any = torch._C


foreach_norm: Callable[[list[Tensor]], Any] = torch._foreach_norm

# What torch.nn.functional's losses call, with the name users know and the position of the reduction.
LOSS_KERNELS = [
    (torch._C._nn, "cross_entropy_loss", "cross_entropy", 3),
    (torch._C._nn, "nll_loss_nd", "nll_loss", 3),
    (torch._C._nn, "mse_loss", "mse_loss", 2),
    (torch._C._nn, "l1_loss", "l1_loss", 2),
    (torch._C._nn, "smooth_l1_loss", "smooth_l1_loss", 2),
    (torch._C._nn, "huber_loss", "huber_loss", 2),
    (torch._C._nn, "binary_cross_entropy", "binary_cross_entropy", 3),
    (torch, "binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", 4),
    (torch, "kl_div", "kl_div", 2),
]
REDUCTIONS = ("none", "mean", "sum")

# Every other draw on the CPU, the dropout inside attention and RNNs too, comes down to one of these.
DRAWS = [
    "uniform_",
    "normal_",
    "random_",
    "random_.from",
    "random_.to",
    "bernoulli_.float",
    "bernoulli_.Tensor",
    "exponential_",
    "geometric_",
    "cauchy_",
    "log_normal_",
    "normal.Tensor_float",
    "normal.float_Tensor",
    "normal.Tensor_Tensor",
    "multinomial",
    "poisson",
    "binomial",
    "_standard_gamma",
    "_sample_dirichlet",
    "randperm.generator_out",
]
# These draw inside their kernels, when the argument of that name is not zero.
FUSED_DRAWS = {
    "native_dropout": "p",
    "rrelu_with_noise": "training",
    "_cudnn_rnn": "dropout",
    "_scaled_dot_product_flash_attention": "dropout_p",
    "_scaled_dot_product_efficient_attention": "dropout_p",
    "_scaled_dot_product_cudnn_attention": "dropout_p",
}
standard_gamma, sample_dirichlet = torch._standard_gamma, torch._sample_dirichlet

Op = Any  # one overload of an aten operator
_STATISTICS = ("running_mean", "running_var")  # batch norm's schemas do not own up to writing these

pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)

# Operations whose operands may be on different devices.
ANY_DEVICES: set[Any] = {torch._has_compatible_shallow_copy_type, torch._foreach_copy_, set_data}
ANY_DEVICES |= {getattr(torch, name) for name in dir(torch) if name.startswith("_nested_")}  # sizes stay on the host
# Operations that take lists of tensors and work through them position by position.
FOREACH = {getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")} - ANY_DEVICES
RANDOM = {torch._standard_gamma, torch._sample_dirichlet}


# Where the functions that a function mode is handed are found, by the prefix of their names in the table.
FUNCTION_OWNERS: dict[str, Any] = {
    "aten": _C._VariableFunctions,
    "nn": _C._nn,
    "linalg": _C._linalg,
    "fft": _C._fft,
    "special": _C._special,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "torch": torch,
}


@cache
def overloads_of(names: frozenset[str]) -> frozenset[str]:
    """Of these aten operators and their in-place forms, leaving out those for named tensors."""
    parts = ((full, *full.removeprefix("aten::").partition(".")) for full in _C._dispatch_get_all_op_names())
    return frozenset(
        full for full, name, _, overload in parts if name.removesuffix("_") in names and "name" not in overload
    )


@lru_cache(maxsize=4096)
def writes_only_to_out(function: Any) -> bool:
    """Whether a torch function is one operator, whose schemas let it change nothing but an ``out`` argument."""
    if not isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return False
    schemas = _C._jit_get_schemas_for_operator(f"aten::{function.__name__}")
    arguments = [argument for schema in schemas for argument in schema.arguments if not argument.kwarg_only]
    return bool(schemas) and not any(map(_is_written, arguments))


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS


def writing_operators() -> frozenset[str]:
    """Every overload whose schema says that it changes an argument. Libraries may add more at any time."""
    return _writing_among(tuple(_C._dispatch_get_all_op_names()))


@lru_cache(maxsize=1)
def _writing_among(names: tuple[str, ...]) -> frozenset[str]:
    writing = {
        f"{schema.name}.{schema.overload_name}".removesuffix(".")
        for schema in _C._jit_get_all_schemas()
        if (schema.is_mutable or _STATISTICS[0] in str(schema)) and "name" not in schema.overload_name
    }
    # Collectives are refused, and their arguments do not survive the way through Python.
    return frozenset(name for name in writing.intersection(names) if "c10d" not in name)


def is_higher_order(op: Op) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


@cache
def op_name(op: Op) -> str:
    """``scatter_`` for ``aten.scatter_.src``."""
    return op._schema.name.removeprefix("aten::")


@cache
def _parameters(op: Op) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def named_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _parameters(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def as_call(op: Op, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of ``named_arguments``."""
    by_keyword = {argument.name for argument in op._schema.arguments if argument.kwarg_only}
    args = tuple(value for name, value in arguments.items() if name not in by_keyword)
    return args, {name: value for name, value in arguments.items() if name in by_keyword}


@cache
def written_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments if _is_written(argument)]


def written_tensors(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    arguments = named_arguments(op, args, kwargs)
    return tensors_in(arguments[name] for name in written_names(op))


@cache
def computes_tensors(op: Op) -> bool:
    """False for views, and for operations that only answer a question."""
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return False
    return bool(written_names(op)) or any("Tensor" in str(result.type) for result in op._schema.returns)


@cache
def is_composite(op: Op) -> bool:
    """Whether it is made of other operations. A dispatch mode sees such a one whole only under inference mode."""
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    return _C._dispatch_has_kernel(op.name()) and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def schema_arguments(name: str) -> list[list[Any]]:
    """The arguments of each overload of an aten operator."""
    return [schema.arguments for schema in _C._jit_get_schemas_for_operator(f"aten::{name}")]
